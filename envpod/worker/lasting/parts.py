"""The mutable objects of which an env is made. Each remembers what it held at first."""

import sys
from collections import deque
from collections.abc import Callable, Container
from contextlib import suppress
from enum import Enum
from functools import lru_cache
from operator import is_
from queue import Queue
from types import CellType, MemberDescriptorType, SimpleNamespace
from typing import Any, TypeVar

import numpy as np
from xxhash import xxh3_64_intdigest

from envpod.worker.envs.libraries.base import fields_of, is_from, package_of
from envpod.worker.lasting import generators

SCALARS = frozenset({type(None), bool, int, float, complex, str, bytes})

_MAX_ITEMS = 10_000  # Of a larger container, only the length is watched.
_MAX_COPIED_BYTES, _MAX_HASHED_BYTES = 2**18, 2**24
# The state of these classes is kept in other ways, or is no part of an episode.
_LEFT_ALONE = (
    ("gymnasium", "Space"),
    ("gymnasium", "EnvSpec"),
    ("gym", "Space"),
    ("envshard", "Sandbox"),
    ("ale_py", "ALEInterface"),
    ("pandas", None),
)
_MISSING = object()

T = TypeVar("T")


def by_class(function: Callable[[Any], T]) -> Callable[[Any], T]:
    return lru_cache(maxsize=4096)(function)


class Key(Enum):
    """The keys of changes that are no attribute's name or dict's key."""

    WHOLE = 0  # All the content of a part that has no keys.
    ORDER = 1  # The list of a part's keys.


Changes = dict[Any, Any]


class Part:
    """An object with attributes. The other kinds of part derive from it."""

    __slots__ = ("dirty", "first", "path", "thing")

    def __init__(self, thing: Any, path: str) -> None:
        self.thing, self.path = thing, path
        self.dirty: Container[Any] = ()  # Keys that count as changed, whatever they hold.
        self.first = self.read()

    @property
    def is_copied(self) -> bool:
        """Whether `first` is a copy, from which the part can be put back."""
        return True

    def read(self) -> Any:
        return dict(fields_of(self.thing))

    def view(self) -> Any:
        """A live view of the part's values, or None if there is no such view."""
        return fields_of(self.thing).values()

    def now(self) -> Changes:
        """All that the part holds, in the form of `changes`."""
        held: Changes = self.read()
        return held | {Key.ORDER: [*held]}

    def changes(self) -> Changes:
        now, first, dirty = self.read(), self.first, self.dirty
        has_keys = [*now] == [*first] and Key.ORDER not in dirty
        if has_keys and not dirty and all(map(is_, now.values(), first.values())):
            return {}
        found = {k: v for k, v in now.items() if first.get(k, _MISSING) is not v or k in dirty}
        return found if has_keys else found | {Key.ORDER: [*now]}

    def write(self, changes: Changes, kept: Container[Any]) -> None:
        """Sets the part to its first content plus `changes`. The `kept` keys stay as they are."""
        staying = {key: value for key, value in self.read().items() if key in kept}
        wanted = self.first | changes | staying
        order = wanted.pop(Key.ORDER, wanted)
        self._fill({key: wanted[key] for key in order if key in wanted})

    def inner(self) -> list[tuple[Any, Any]]:
        """The keys and values of the part's first content, without the scalars."""
        return [(key, each) for key, each in self.first.items() if type(each) not in SCALARS]

    def path_of(self, key: Any) -> str:
        return self.path if isinstance(key, Key) else f"{self.path}.{key}"

    def _fill(self, held: Any) -> None:
        fields = fields_of(self.thing)
        for key in fields.keys() - held.keys():
            del fields[key]
        fields.update(held)


class Slotted(Part):
    __slots__ = ()

    def view(self) -> Any:
        return None

    def read(self) -> Any:
        held = dict(fields_of(self.thing))
        for name, slot in _slots_of(type(self.thing)).items():
            with suppress(AttributeError, ValueError):  # The latter is from an empty cell.
                held[name] = slot.__get__(self.thing)
        return held

    def _fill(self, held: Any) -> None:
        for name, slot in _slots_of(type(self.thing)).items():
            if name in held:
                slot.__set__(self.thing, held.pop(name))
            else:
                with suppress(AttributeError):
                    slot.__delete__(self.thing)
        super()._fill(held)


class Items(Part):
    __slots__ = ()

    def read(self) -> Any:
        return dict(self.thing.items())

    def view(self) -> Any:
        return self.thing.values()

    def path_of(self, key: Any) -> str:
        if isinstance(key, Key):
            return self.path
        if _is_name(key):
            return f"{self.path}[{key!r}]"
        places = (at for at, each in enumerate(self.thing) if each is key)
        return f"{self.path}[#{next(places, None)}]"

    def _fill(self, held: Any) -> None:
        self.thing.clear()
        self.thing.update(held)


class Members(Part):
    """A list, a deque or a set."""

    __slots__ = ()

    def read(self) -> Any:
        return [*self.thing]

    def view(self) -> Any:
        return self.thing

    def now(self) -> Changes:
        return {Key.WHOLE: self.read()}

    def changes(self) -> Changes:
        return self.now() if self.dirty or not self._is_as_at_first() else {}

    def write(self, changes: Changes, kept: Container[Any]) -> None:
        if Key.WHOLE in changes:
            self._fill(changes[Key.WHOLE])
        elif not (Key.WHOLE in kept or self._is_as_at_first()):
            self._put_back()

    def inner(self) -> list[tuple[Any, Any]]:
        return [(at, each) for at, each in enumerate(self.first) if type(each) not in SCALARS]

    def path_of(self, key: Any) -> str:
        return self.path if isinstance(key, Key) else f"{self.path}[{key}]"

    def _is_as_at_first(self) -> bool:
        return len(self.thing) == len(self.first) and all(map(is_, self.thing, self.first))

    def _put_back(self) -> None:
        self._fill(self.first)

    def _fill(self, held: Any) -> None:
        self.thing.clear()
        (self.thing.update if isinstance(self.thing, set | dict) else self.thing.extend)(held)


class Large(Members):
    """A large container. Most are datasets, which would take too long to copy for each instance."""

    __slots__ = ()

    @property
    def is_copied(self) -> bool:
        return type(self.first) is bytes

    def read(self) -> Any:
        return len(self.thing)

    def view(self) -> Any:
        return None

    def now(self) -> Changes:
        return {Key.WHOLE: dict(self.thing) if isinstance(self.thing, dict) else [*self.thing]}

    def inner(self) -> list[tuple[Any, Any]]:
        return []

    def _is_as_at_first(self) -> bool:
        return bool(self.read() == self.first)

    def _put_back(self) -> None:
        pass


class Array(Large):
    __slots__ = ()

    @property
    def array(self) -> Any:
        return self.thing

    def read(self) -> Any:
        if (size := self.array.nbytes) <= _MAX_COPIED_BYTES:
            return self.array.tobytes()
        is_hashed = size <= _MAX_HASHED_BYTES
        return xxh3_64_intdigest(np.ravel(self.array).view(np.uint8).data) if is_hashed else None

    def now(self) -> Changes:
        return {Key.WHOLE: self.array.copy()}

    def _put_back(self) -> None:
        if self.is_copied:
            self._fill(np.frombuffer(self.first, self.array.dtype).reshape(self.array.shape))

    def _fill(self, held: Any) -> None:
        self.array[...] = held


class Tensor(Array):
    __slots__ = ()

    @property
    def array(self) -> Any:
        return self.thing.detach().numpy()


class Generator(Large):
    __slots__ = ()

    def read(self) -> Any:
        return generators.packed(generators.state_of(self.thing))

    def now(self) -> Changes:
        return {Key.WHOLE: self.read()}

    def _put_back(self) -> None:
        self._fill(self.first)

    def _fill(self, held: Any) -> None:
        generators.set_state(self.thing, generators.unpacked(held))


def part_for(thing: Any, path: str) -> Part | None:
    """None if the object cannot change, or if its content cannot be seen."""
    kind: Any = type(thing)
    made = _kind_of_part(kind)
    if made is Array and (thing.dtype.hasobject or not thing.flags.writeable):
        return None
    with suppress(Exception):  # Reading a subclass of a container may raise anything.
        if made in (Items, Members) and len(thing) > _MAX_ITEMS:
            made = Large
        return made(thing, path) if made else None
    return None


def _is_name(key: Any) -> bool:
    """Whether the key's `repr` is the same in every process."""
    if type(key) is tuple:
        return all(map(_is_name, key))
    return type(key) in SCALARS or issubclass(type(key), Enum | np.generic)


def is_from_python(kind: type) -> bool:
    return package_of(kind) in sys.stdlib_module_names


@by_class
def _kind_of_part(kind: Any) -> type[Part] | None:
    if kind in generators.KINDS:
        return Generator
    if issubclass(kind, np.ndarray):
        return Array if kind is np.ndarray else None
    if is_from(kind, "torch", "Tensor"):
        return Tensor
    if issubclass(kind, dict):
        return Items
    if issubclass(kind, list | deque | set | bytearray):
        return Members
    is_fixed = issubclass(kind, (type, Enum, tuple, str, int, float, *generators.KINDS))
    if kind not in (SimpleNamespace, CellType, Queue) and (is_fixed or is_from_python(kind)):
        return None
    if any(is_from(kind, *each) for each in _LEFT_ALONE):
        return None
    return Slotted if _slots_of(kind) else Part if kind.__dictoffset__ else None


@by_class
def _slots_of(kind: Any) -> dict[str, Any]:
    if kind is CellType:
        return {"cell_contents": vars(kind)["cell_contents"]}
    declaring = (vars(base) for base in kind.__mro__ if "__slots__" in vars(base))
    return {
        k: v for space in declaring for k, v in space.items() if type(v) is MemberDescriptorType
    }
