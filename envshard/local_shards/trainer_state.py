"""What a local shard inherits from the trainer's process, much as a forked worker would."""

import importlib
import io
import logging
import multiprocessing
import os
import pickle
import random
import sys
import warnings
from collections import ChainMap
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from multiprocessing.context import set_spawning_popen
from multiprocessing.reduction import ForkingPickler
from pathlib import Path
from typing import Any, ClassVar

import cloudpickle
import numpy as np

from envshard.fingerprint import objects, sources
from envshard.local_shards import variables

_OWN_PATH = "ENVSHARD_TRAINER_PYTHONPATH"
_OUR_LOGGERS = "envshard", "envpod"

Given = tuple[Any, dict[str, Any], str | None]
"""The env and the kwargs that `envshard.local` was given, and their digest."""


class Sent:
    """What spawned workers get. Keep it while they run, since it keeps their shared objects alive.

    While pickling, it stands in for the `Popen` that `multiprocessing` asks to pass descriptors.
    """

    def __init__(self, env: Any, kwargs: dict[str, Any]) -> None:
        self.fds: list[int] = []
        with _script_by_value():
            registries, own = _dump_registries(), variables.read()
            pickler = _Pickler(file := io.BytesIO(), pickle.HIGHEST_PROTOCOL)
            set_spawning_popen(self)  # type: ignore[arg-type]
            try:
                pickler.dump((env, kwargs))
                self._shared = [*pickler.shared]
                pickler.dump(self._shared)
            finally:
                set_spawning_popen(None)
        key = bytes(multiprocessing.current_process().authkey)
        process = sys.argv, os.getcwd(), key, _log_levels(), _own_sources(env)
        self.data = pickle.dumps(
            (process, registries, own, file.getvalue(), objects.of_given(env, kwargs))
        )

    def duplicate_for_child(self, fd: int) -> int:
        self.fds.append(fd)
        return fd

    class DupFd:
        def __init__(self, fd: int) -> None:
            self._fd = fd

        def detach(self) -> int:
            return os.dup(self._fd)


class _SharingReducers(dict[type, Any]):
    def __missing__(self, kind: type) -> Any:
        if not str(kind.__module__).startswith(("multiprocessing", "ctypes")):
            raise KeyError(kind)
        share = vars(ForkingPickler)["_extra_reducers"][kind]
        if not hasattr(kind, "_b_base_"):
            return share
        # Only some objects of a C type lie in shared memory.
        return lambda value: share(value) if hasattr(value, "_wrapper") else value.__reduce__()


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    # The reducers of `multiprocessing` send a pipe or shared memory itself, and not a copy.
    dispatch_table: ClassVar[Any] = ChainMap(cloudpickle.Pickler.dispatch_table, _SharingReducers())

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.shared: list[Any] = []

    def reducer_override(self, obj: Any) -> Any:
        """`from random import randrange` must mean the shard's, not a copy of our generator."""
        if is_shared(obj):
            self.shared.append(obj)
        if callable(obj) and not isinstance(obj, type) and hasattr(type(obj), "__self__"):
            name = getattr(obj, "__name__", "")
            for module in (random, np.random):
                if getattr(module, name, None) is obj:
                    return getattr, (module, name)
        return super().reducer_override(obj)


def is_shared(value: Any) -> bool:
    """Whether it is a lock, a queue or another of the objects that processes share."""
    return str(type(value).__module__).startswith("multiprocessing")


def path_variables() -> dict[str, str]:
    """With these, a new process imports what this one can, until it calls `restore_variables`."""
    paths = os.pathsep.join(os.path.abspath(path) for path in sys.path)
    return {"PYTHONPATH": paths, _OWN_PATH: os.environ.get("PYTHONPATH", "")}


def restore_variables() -> None:
    """In a worker, restores PYTHONPATH, so a Python that the env starts keeps its own packages."""
    if own := os.environ.pop(_OWN_PATH, None):
        os.environ["PYTHONPATH"] = own
    elif own is not None:
        del os.environ["PYTHONPATH"]


def adopt(data: bytes) -> tuple[Given, list[Any], dict[str, variables.Variables]]:
    """Call in a worker. Returns the env, the kwargs' shared objects and the modules' variables."""
    (sys.argv, folder, key, levels, files), registries, own, sent, hashed = pickle.loads(data)
    sources.freeze(files)
    multiprocessing.current_process().authkey = key
    for name, level in levels.items():
        logging.getLogger(name).setLevel(level)
    if logging.lastResort:  # Unlike a handler, it leaves the env free to call `basicConfig`.
        logging.lastResort.setLevel(logging.NOTSET)
    with suppress(OSError):
        os.chdir(folder)
    # A package that registers its envs when it is imported will find them there already.
    warnings.filterwarnings("ignore", ".*Overriding environment")
    unpickler = pickle.Unpickler(io.BytesIO(sent))
    (env, kwargs), shared = unpickler.load(), unpickler.load()
    for module, specs in registries.items():
        if module.startswith("gymnasium") or module in sys.modules or _is_named(module, env):
            registry = getattr(importlib.import_module(module), objects.REGISTRIES[module])
            for key, spec in specs.items():
                with suppress(Exception):
                    registry[key] = pickle.loads(spec)
    return (env, kwargs, hashed), shared, own


def _own_sources(env: Any) -> dict[Path, bytes]:
    """The sources as they are now, since a worker that restarts must not run a later edit."""
    found = sources.read_own([*sys.modules])
    package = env.partition(":")[0].partition(".")[0] if isinstance(env, str) and ":" in env else ""
    is_unloaded = package and package not in sys.modules
    return found | sources.read_all(sources.files_to_import(package) if is_unloaded else ())


def _dump_registries() -> dict[str, dict[str, bytes]]:
    registries: dict[str, dict[str, bytes]] = {}
    for module, name in objects.REGISTRIES.items():
        for key, spec in getattr(sys.modules.get(module), name, {}).items():
            with suppress(Exception):  # It may be an env that has nothing to do with this one.
                _Pickler(file := io.BytesIO(), pickle.HIGHEST_PROTOCOL).dump(spec)
                registries.setdefault(module, {})[key] = file.getvalue()
    return registries


@contextmanager
def _script_by_value() -> Iterator[None]:
    """Pickles the script by value, as cloudpickle does only for one that is named `__main__`."""
    script = sys.modules["__main__"]
    if script.__name__ == "__main__":
        yield
        return
    cloudpickle.register_pickle_by_value(script)
    try:
        yield
    finally:
        cloudpickle.unregister_pickle_by_value(script)


def _log_levels() -> dict[str, int]:
    loggers: dict[str, Any] = {"": logging.root, **logging.root.manager.loggerDict}
    others = {k: each for k, each in loggers.items() if k.partition(".")[0] not in _OUR_LOGGERS}
    return {name: each.level for name, each in others.items() if getattr(each, "level", 0)}


def _is_named(module: str, env: Any) -> bool:
    return isinstance(env, str) and env.partition(":")[0] == module.partition(".")[0]
