"""An env whose observation is what it sees of its pod."""

import os
import shutil
import tempfile
import time
from pathlib import Path

from envshard import compiled


class Witness:
    def __init__(self, start_seconds=0, step_seconds=0, **kwargs):
        time.sleep(start_seconds)
        self.kwargs, self.step_seconds = kwargs, step_seconds

    def reset(self, *, seed=None, options=None):
        places = (tempfile.gettempdir(), Path.home(), "/usr")
        seen = {
            "kwargs": self.kwargs,
            "data_plane": compiled.STATE,
            "compilers": [*filter(shutil.which, ["cc", "gcc", "clang"])],
            "uid": os.getuid(),
            "writable": [os.access(place, os.W_OK) for place in places],
            "has_account_token": Path("/var/run/secrets/kubernetes.io").exists(),
            "threads": [os.environ[f"{name}_NUM_THREADS"] for name in ("OMP", "OPENBLAS", "MKL")],
        }
        return seen, {}

    def step(self, action):
        time.sleep(self.step_seconds)
        return {}, 0.0, True, False, {}
