"""Loads the pickle of any release. It names our classes and functions where they were then."""

import io
import pickle
from typing import Any

# Each former module or package whose contents an env can hold, and where that is now.
_MOVED = {
    "envpod.worker.pickling": "envpod.worker.snapshots.pickling",
    "envpod.worker.keeping": "envpod.worker.snapshots.reducers",
    "envpod.worker.libraries": "envpod.worker.envs.libraries",
    "envpod.worker.native": "envpod.worker.envs.native_vectors",
    "envpod.worker.global_random": "envpod.worker.patches.global_random",
    "envshard.steps": "envshard.formats.rewards",
    "envshard.wire": "envshard.formats",
}


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        for former, present in _MOVED.items():
            if f"{module}.".startswith(f"{former}."):
                return super().find_class(present + module.removeprefix(former), name)
        return super().find_class(module, name)


def loads(data: bytes) -> Any:
    return _Unpickler(io.BytesIO(data)).load()
