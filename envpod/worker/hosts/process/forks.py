"""Whether a fork of the worker is as good as a process that has imported the env itself."""

import os
import random
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from envshard.fingerprint import sources

_GPU_DEVICES = "/dev/nvidia", "/dev/kfd", "/dev/dri/"
_GENERATORS = random.Random, np.random.Generator, np.random.RandomState


def are_sound() -> bool:
    """Whether forks are safe. A fork lacks the import's threads and GPU context, shares the
    position of each open file, and draws the same numbers as its siblings from each generator."""
    # A fork makes fork-safe libraries, such as OpenBLAS, stop their threads.
    if not (pid := os.fork()):
        os._exit(0)
    os.waitpid(pid, 0)
    worker = psutil.Process()
    has_file = any(f.fd > 2 and "a" not in getattr(f, "mode", "") for f in worker.open_files())
    has_generator = any(type(value) in _GENERATORS for value in _own_variables())
    return worker.num_threads() == 1 and not (has_file or has_generator or _has_gpu())


def _own_variables() -> Iterator[Any]:
    for name in sources.not_installed([*sys.modules]):
        for value in vars(sys.modules[name]).values():
            yield from vars(value).values() if issubclass(type(value), type) else (value,)


def _has_gpu() -> bool:
    opened = []
    for link in Path("/proc/self/fd").glob("*"):
        with suppress(OSError):
            opened.append(os.readlink(link))
    return any(path.startswith(_GPU_DEVICES) for path in opened)
