"""Keeps the identity of an env's constants, so that `self.tile is GRASS` holds in a copy too.

A constant is a small object that the env's own modules or classes hold, directly or in their lists,
dicts and objects.
"""

from collections import deque
from collections.abc import Iterable, Iterator
from enum import Enum
from types import SimpleNamespace
from typing import Any

from envpod.worker.envs.libraries.base import fields_of
from envpod.worker.snapshots import unpickling
from envshard.fingerprint import objects

MAX_BYTES = 2**12  # A larger object is data, and is copied.

_CONTAINERS = list, dict, set
_MAX_SEARCHED = 2**14  # Of the objects that one module or class holds, the nearest first.
_HEAP_TYPE = 1 << 9  # The flag of a class that Python code has defined.

_constants: dict[str, Any] = {}
_names: dict[int, str] = {}  # By the constant's id.

containers: dict[int, tuple[str, Any]] = {}
"""By their ids: the lists, dicts and sets that were found, each with its name."""


def note(namespaces: dict[str, Any]) -> Iterable[int]:
    """Each namespace is a dict or a class. Returns the ids of all constants."""
    for prefix, space in namespaces.items():
        for name, value in _search(prefix, space if type(space) is dict else dict(vars(space))):
            _constants[name] = value
            if type(value) in _CONTAINERS:
                containers.setdefault(id(value), (name, value))
            else:
                _names.setdefault(id(value), name)
    return _names.keys()


def named(name: str) -> Any:
    return _constants.get(name)


def name_of(value: Any) -> str | None:
    return _names.get(id(value))


def forget(value: Any) -> None:
    _names.pop(id(value), None)


def restore(name: str, pickled: bytes) -> Any:
    return choose(named(name), unpickling.load_all(pickled)[0])


def choose(here: Any, saved: Any) -> Any:
    """This shard's constant, or the saved one if its name holds something else here."""
    return here if objects.of(saved) == objects.of(here) else saved


def _search(prefix: str, space: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    waiting = deque((f"{prefix}.{k}", v) for k, v in space.items() if not str(k).startswith("__"))
    for _ in range(_MAX_SEARCHED):
        if not waiting:
            return
        name, value = waiting.popleft()
        parts = value
        if type(value) in _CONTAINERS:
            yield name, value
        elif _may_be_constant(type(value)):
            yield name, value
            parts = fields_of(value)
        if type(parts) in (list, tuple, dict) and len(waiting) + len(parts) < _MAX_SEARCHED:
            items = parts.items() if type(parts) is dict else enumerate(parts)
            for at, (key, part) in enumerate(items):
                waiting.append((f"{name}[{key if type(key) is str else at}]", part))
                if _may_be_constant(type(key)):
                    waiting.append((f"{name}.keys[{at}]", key))


def _may_be_constant(kind: Any) -> bool:
    """A class that says how it is pickled, as a logger's does, is left to its own hooks."""
    if kind in (object, SimpleNamespace):
        return True
    if not kind.__flags__ & _HEAP_TYPE or issubclass(kind, type | Enum):
        return False
    hooks = "__reduce__", "__reduce_ex__", "__getstate__"
    return all(getattr(kind, name) is getattr(object, name) for name in hooks)
