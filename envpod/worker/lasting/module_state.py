"""Watches the variables of an env's own modules and classes, which no snapshot holds.

Random generators are the exception: each slot has its own state of each, which snapshots hold.
"""

import sys
from collections.abc import Iterable
from itertools import chain
from operator import is_
from types import FunctionType, ModuleType
from typing import Any

from xxhash import xxh3_64_intdigest

from envpod.worker.lasting import generators
from envpod.worker.lasting.first_state import FirstState
from envpod.worker.lasting.gaps import holds_state
from envpod.worker.lasting.parts import Array, Generator, Items, Key, Part
from envpod.worker.snapshots import pickling
from envshard.fingerprint import sources


class ModuleState:
    def __init__(self, modules: set[str]) -> None:
        self._modules = modules
        self.changed = ""  # The last variable that was seen to change, other than a number.
        self.changes = self.changes_of_numbers = 0
        self._survey()
        self.generators = {p.path: p for p in self._first.parts.values() if type(p) is Generator}
        self._drawing: list[Any] | None = None  # The states of the slot that has the generators.
        pickling.note_module_generators({path: p.thing for path, p in self.generators.items()})

    @property
    def shared(self) -> dict[int, str]:
        """The ids of the objects that all instances have in common."""
        return self._first.paths

    def notice_imports(self) -> None:
        """An isolated instance may be the first to import its env."""
        if self._unloaded and not self._unloaded.isdisjoint(sys.modules):
            self._survey()

    def look(self) -> None:
        """Counts the variables that have changed. A text env's every step waits for this, so one
        quick comparison of all values comes first."""
        now = chain.from_iterable(self._views)
        is_same = [*map(len, self._views)] == self._lengths and all(map(is_, now, self._held))
        if is_same and not (self._others and any(part.changes() for part in self._others)):
            return
        found = [
            (part.path_of(key), value)
            for part in self._watched
            for key, value in part.changes().items()
            if key is not Key.ORDER and not str(key).startswith("__")
        ]
        for name, value in found:
            if type(value) in (bool, int, float):
                self.changes_of_numbers += 1
            elif holds_state(value):
                self.changed, self.changes = name, self.changes + 1
        self._survey()

    def first_states(self, salt: object) -> list[Any]:
        """The generators' states for a new slot. Without a `salt`, they are as after the import."""
        firsts = [part.first for part in self.generators.values()]
        states = [*map(generators.unpacked, firsts)]
        if not salt:
            return states
        seeds = (xxh3_64_intdigest(each + repr(salt).encode()) for each in firsts)
        return [*map(generators.seeded_state, states, seeds)]

    def hand_to(self, states: list[Any]) -> None:
        """Makes the generators draw from a slot's states. The list `states` is brought up to date
        only when another slot takes the generators."""
        if states is self._drawing:
            return
        if self._drawing is not None:
            self._drawing[:] = (generators.state_of(p.thing) for p in self.generators.values())
        for part, state in zip(self.generators.values(), states, strict=True):
            generators.set_state(part.thing, state)
        self._drawing = states

    def save(self) -> dict[str, bytes]:
        return {path: part.read() for path, part in self.generators.items()}

    def restore(self, saved: dict[str, bytes]) -> None:
        for path in saved.keys() & self.generators.keys():
            self.generators[path].write({Key.WHOLE: saved[path]}, ())

    def _survey(self) -> None:
        self._unloaded = self._modules - sys.modules.keys()
        spaces = [
            _Variables(space if type(space) is dict else vars(space), name)
            for name, space in pickling.namespaces(self._modules).items()
        ]
        self._first = FirstState()
        self._first.walk(
            (space.path_of(name), value)
            for space in spaces
            for name, value in space.inner()
            if not str(name).startswith("__") and holds_state(value)
        )
        parts = self._first.parts.values()
        self._watched = [
            *spaces,
            *(p for p in parts if type(p) is not Generator and not _is_table(p)),
        ]
        views = [(part, part.view()) for part in self._watched]
        self._views = [view for _, view in views if view is not None]
        self._others = [part for part, view in views if view is None]
        self._lengths, self._held = [*map(len, self._views)], [*chain(*self._views)]


def _is_table(part: Part) -> bool:
    """Whether this is a large array, which would take too long to hash for each snapshot."""
    return isinstance(part, Array) and not part.is_copied


class _Variables(Items):
    __slots__ = ()
    path_of = Part.path_of


def worth_watching(own: set[str], env_parts: Iterable[Any]) -> set[str]:
    """The modules to watch. Of an installed package, these are only the modules of the env's
    classes, and the modules that those use."""
    direct = own & {
        vars(base).get("__module__") for each in env_parts for base in type(each).__mro__
    }
    used = {
        value.__name__ if type(value) is ModuleType else value.__module__
        for name in direct
        for value in vars(sys.modules[name]).values()
        if type(value) in (ModuleType, FunctionType)
    }
    found = {*sources.not_installed(own), *direct, *own & used}
    # Gymnasium's modules keep no env's state.
    return {name for name in found if name.partition(".")[0] != "gymnasium"}
