"""What an env was like when it had just been made, and what has changed in it since.

Each object of that time is known by its path, which is the same in every instance. So the changes
of one instance can be made in another, and an instance can be put back.
"""

import os
import socket
import subprocess
import threading
from asyncio import AbstractEventLoop
from collections import deque
from collections.abc import Container, Iterable, Iterator
from enum import Enum
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from pathlib import Path
from types import BuiltinFunctionType, FunctionType, GeneratorType, MethodType, ModuleType
from typing import Any

import numpy as np

from envpod.worker.envs.libraries.base import fields_of, is_from, package_of
from envpod.worker.lasting.parts import (
    SCALARS,
    Changes,
    Generator,
    Large,
    Part,
    by_class,
    is_from_python,
    part_for,
)

_MAX_PARTS = 2000  # Only the parts nearest to the env are kept.
_MAX_ENTERED = 256  # The objects in a larger container are taken to be data.
_LIVE = (
    socket.socket,
    subprocess.Popen,
    threading.Thread,
    AbstractEventLoop,
    BaseProcess,
    Connection,
)

Link = tuple[str, Any, set[Any] | None]
"""A path, its object, and the keys that have changed if it is a part."""


class FirstState:
    def __init__(self) -> None:
        self.things: dict[str, Any] = {}  # By path, including objects that are no parts.
        self.paths: dict[int, str] = {}  # By id.
        self.parts: dict[str, Part] = {}
        self._is_whole = True  # Whether all of the env's state lies in the parts.
        self.is_of_new_env = True  # If False, the paths mean nothing to other instances.

    @classmethod
    def of(cls, env: Any, shared: Container[int] = ()) -> "FirstState":
        """`shared` has the ids of objects that are not this env's alone."""
        (first := cls()).walk([("env", env)], shared)
        return first

    @classmethod
    def from_links(cls, links: list[Link]) -> "FirstState":
        """For an env that was loaded from a snapshot, along with the links of its original."""
        first = cls()
        for path, thing, _ in links:
            first._name(thing, path)
        for path, thing, changed in links:
            if changed is not None and (part := part_for(thing, path)):
                # An object that `__setstate__` has made anew has no link, so it counts as changed.
                loose = {k for k, v in part.inner() if id(v) not in first.paths and part_for(v, "")}
                part.dirty, first.parts[path] = changed | loose, part
        return first

    def links(self, pickled: Container[int]) -> list[Link]:
        return [
            (path, thing, {*self.parts[path].changes()} if path in self.parts else None)
            for path, thing in self.things.items()
            if id(thing) in pickled
        ]

    def changes(self) -> Iterator[tuple[Part, Changes]]:
        return ((part, found) for part in self.parts.values() if (found := part.changes()))

    def put_back(self, seeded: Container[bytes]) -> None:
        """Puts back all changes or none, since a reset may need the env's own records to undo a
        change that cannot be seen here. A generator is put back only if it began in one of the
        `seeded` states, as a new instance's would."""
        changes = [*self.changes()]
        (new := FirstState()).walk([("", [each for _, each in changes])], self.paths)
        if self._shows_all() and new._shows_all() and all(part.is_copied for part, _ in changes):
            for part, _ in changes:
                if not isinstance(part, Generator) or part.first in seeded:
                    part.write({}, ())

    def has_unseen_mover(self) -> bool:
        """Whether the env holds an object that changes with use and fits in no note, such as a
        Python generator or an SQLite connection."""
        held = (each for _, found in self.changes() for each in found.values())
        return any(_moves_unseen(type(each)) for each in (*self.things.values(), *held))

    def walk(self, roots: Iterable[tuple[str, Any]], shared: Container[int] = ()) -> None:
        # The third field is the holder: the path of the outermost object around the thing that is
        # no env or container.
        waiting = deque((path, thing, "") for path, thing in roots)
        holders: dict[str, str] = {}
        with_resources = set()
        while waiting and len(self.parts) < _MAX_PARTS:
            path, thing, holder = waiting.popleft()
            kind: Any = type(thing)
            self._is_whole &= not _is_iterator(kind)
            if id(thing) in self.paths or _is_iterator(kind):
                continue
            self._name(thing, path)
            if id(thing) in shared:
                continue
            if part := part_for(thing, path):
                self.parts[path], inner = part, part.inner()
                holders[path] = holder = holder or ("" if _is_env_or_container(kind) else path)
                if moving := {key for key, each in inner if _is_iterator(type(each))}:
                    part.dirty = moving
                self._is_whole &= len(inner) <= _MAX_ENTERED and type(part) is not Large
                if len(inner) <= _MAX_ENTERED:
                    waiting += ((part.path_of(key), each, holder) for key, each in inner)
            else:
                self._is_whole &= _is_fixed(kind)
                if _is_live(kind):
                    with_resources.add(holder)
                waiting += ((f"{path}[{at}]", each, holder) for at, each in _fixed_members(thing))
        self._is_whole &= not waiting
        # An object that holds a connection, thread or process is left out, since its fields would
        # not fit another instance's connection.
        for path in [path for path, by in holders.items() if by and by in with_resources]:
            del self.parts[path]

    def _name(self, thing: Any, path: str) -> None:
        self.things[path], self.paths[id(thing)] = thing, path

    def _shows_all(self) -> bool:
        if not self._is_whole:
            return False
        texts = (v for p in self.parts.values() if type(p.first) is dict for v in p.first.values())
        paths = (each for each in texts if type(each) is str or isinstance(each, Path))
        return not any(os.path.isabs(each) and os.path.isdir(each) for each in paths)


def is_native(thing: Any) -> bool:
    """Whether a library other than NumPy keeps its state where Python cannot see it."""
    kind = type(thing)
    if "SwigPyObject" in (kind.__name__, type(fields_of(thing).get("this")).__name__):
        return True
    is_open = kind.__dictoffset__ or hasattr(kind, "__slots__")
    return not (is_open or package_of(kind) == "numpy" or is_from_python(kind))


def _fixed_members(thing: Any) -> list[tuple[int, Any]]:
    """The members of a tuple, or the cells of a closure."""
    members: Any = thing.__closure__ if type(thing) is FunctionType else thing
    if not issubclass(type(members), tuple) or len(members) > _MAX_ENTERED:
        return []
    return [(at, each) for at, each in enumerate(members) if type(each) not in SCALARS]


@by_class
def _is_iterator(kind: type) -> bool:
    """Whether this is one of Python's own iterators, whose position cannot be read."""
    return hasattr(kind, "__next__") and package_of(kind) in ("builtins", "itertools")


@by_class
def _is_fixed(kind: type) -> bool:
    """Whether an episode leaves nothing in such an object."""
    is_code = issubclass(kind, (type, ModuleType, FunctionType, BuiltinFunctionType, MethodType))
    is_value = issubclass(
        kind, (tuple, frozenset, range, str, int, Enum, np.generic, np.dtype, Path)
    )
    is_tool = package_of(kind) in ("_thread", "logging", "re", "gymnasium") or kind is object
    return is_value or is_tool or is_code


@by_class
def _moves_unseen(kind: type) -> bool:
    return kind is GeneratorType or is_from(kind, "sqlite3", "Connection")


@by_class
def _is_live(kind: type) -> bool:
    return issubclass(kind, _LIVE)


@by_class
def _is_env_or_container(kind: type) -> bool:
    is_container = issubclass(kind, dict | list | set | deque)
    return is_container or hasattr(kind, "reset") or is_from(kind, "envpod")
