"""A *note* holds what an env has just before a reset and a new instance lacks.

Applied to another instance, a note gives that instance the env's lasting state, even if the env as
a whole cannot be pickled. A note's numbers need no signature, so a shard with another key can still
use them.
"""

import re
import tempfile
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from enum import Enum
from functools import partial
from itertools import accumulate, islice
from typing import Any

import msgspec
import numpy as np
from gymnasium.envs.registration import EnvSpec
from xxhash import xxh3_64_intdigest

from envpod.worker.failures import LacksState
from envpod.worker.lasting import generators
from envpod.worker.lasting.first_state import FirstState
from envpod.worker.lasting.parts import SCALARS, Changes, Generator, Items, Key, Part, part_for
from envpod.worker.patches import owned_resources
from envpod.worker.snapshots import pickling
from envshard.errors import ProtocolError
from envshard.formats import MALFORMED, values

_MAX_BYTES = 2**22  # Of a note's pickle. The note's numbers take as much again.
_MAX_DEPTH, _MAX_COMPARED = 6, 256
_NUMBERS = type(None), bool, int, float, complex

Change = tuple[str, Any, Any]
"""The path of a part, a key, and its value."""


class Note(msgspec.Struct, array_like=True):
    """Checkpoints store it, so fields may only be added. A *place* is a value's path."""

    places: list[tuple[str, str]]  # For each change: the path of its part, and its place.
    pickled: bytes  # The changes that can be pickled.
    # The changes that hold no text and no object, each with its part's path.
    numbers: list[tuple[str, bytes]]
    was_reset: bool = True  # Whether the env had been reset before this reset.
    # The path, place and digest of each change, just after the reset.
    after: list[tuple[str, str, int]] = []


def begin(first: FirstState, was_reset: bool) -> Note:
    """Call just before a reset."""
    changes = [(part.path, key, value) for part, key, value in _changes(first, True)]
    places = [(path, _place(first.parts[path], key)) for path, key, _ in changes]
    if (pickled := _pickle(changes, first) if changes else b"") is None:
        changes = _those_that_fit(changes, first)
        pickled = pickling.dumps_changes(changes, first.paths)
    lowered = ((path, _lower(first, path, key, value)) for path, key, value in changes)
    return Note(places, pickled, [(path, data) for path, data in lowered if data], was_reset)


def finish(note: Note, first: FirstState) -> bytes:
    """Call just after that reset."""
    note.after = [
        (part.path, _place(part, key), _digest(value, first))
        for part, key, value in _changes(first, False)
        if key is not Key.ORDER
    ]
    return msgspec.msgpack.encode(note)


class Laying:
    """Applies a note to a new instance, and checks the instance's state after the reset."""

    def __init__(self, body: bytes, is_signed: bool, first: FirstState) -> None:
        try:
            self._note = msgspec.msgpack.decode(body, type=Note)
        except MALFORMED as error:
            raise ProtocolError(f"its lasting state is malformed: {error}") from None
        self._is_signed, self._first = is_signed, first
        self._unlaid = {place for _, place in self._note.places}

    @property
    def needs_a_reset_first(self) -> bool:
        """An env may make something once, at its first reset, and keep only a flag of that."""
        return self._note.was_reset

    def lay(self) -> None:
        first, by_part = self._first, defaultdict[str, Changes](dict)
        for path, key, value in self._read():
            if part := first.parts.get(path):
                by_part[path][key] = value
                self._unlaid.discard(_place(part, key))
        lacking = {path for path, place in self._note.places if place in self._unlaid}
        for path, part in first.parts.items():
            held = part.now() if path in lacking else {}
            part.write(by_part[path], {key for key in held if _place(part, key) in self._unlaid})

    def check(self, is_strict: bool) -> None:
        """Compares the state with the note's digests. Without a valid signature the episode's
        snapshot is of no use either, so every place must agree."""
        digests: dict[str, Callable[[], int]] = {}
        for path, place, digest in self._note.after:
            if self._is_signed and not is_strict and place not in self._unlaid:
                continue
            if place not in digests and (part := self._first.parts.get(path)):
                for key, value in part.now().items():
                    digests[_place(part, key)] = partial(_digest, value, self._first)
            if place not in digests or digests[place]() != digest:
                why = _NEEDS_KEY if not self._is_signed else _CHANCE if is_strict else _UNNOTED
                raise LacksState(f"{_shown(place)} is not as it was, since {why}")

    def _read(self) -> list[Change]:
        if self._is_signed:
            pickled = self._note.pickled
            return pickling.loads_changes(pickled, self._first.things) if pickled else []
        parts = self._first.parts
        lifted = (
            _lift(self._first, parts[path], data)
            for path, data in self._note.numbers
            if path in parts
        )
        return [each for each in lifted if each]


_CHANCE = "its reset draws from something that no seed sets"
_UNNOTED = "it is too large or cannot be pickled"
_NEEDS_KEY = "a replay does not give it, and only numbers are taken over from another key"


def _changes(first: FirstState, with_generators: bool) -> Iterator[tuple[Part, Any, Any]]:
    """A generator may have been seeded at random, so it counts even if it has not changed."""
    for part in first.parts.values():
        found = part.now() if with_generators and type(part) is Generator else part.changes()
        for key, value in found.items():
            if type(value) is not EnvSpec:  # Each wrapper caches a spec once it is asked for one.
                yield part, key, value


def _place(part: Part, key: Any) -> str:
    return values.printable(part.path_of(key)) + (f"/{key.value}" if isinstance(key, Key) else "")


def _shown(place: str) -> str:
    """The place as errors show it, without the wrappers, which are not the cause."""
    return "its " + re.sub(r"^((env|inner)\.)+|/\d$", "", place)[:200]


def _those_that_fit(changes: list[Change], first: FirstState) -> list[Change]:
    """As many changes as fit in a note, the smallest first."""
    sizes = [len(_pickle([each], first) or b"") for each in changes]
    order = sorted(filter(sizes.__getitem__, range(len(sizes))), key=sizes.__getitem__)
    totals = accumulate(sizes[at] for at in order)
    return [changes[at] for at, total in zip(order, totals, strict=True) if total <= _MAX_BYTES]


def _pickle(changes: list[Change], first: FirstState) -> bytes | None:
    """None if the changes cannot be pickled, are too large, or name a folder of the instance."""
    with suppress(Exception):
        data = pickling.dumps_changes(changes, first.paths)
        folders = owned_resources.has_any() and owned_resources.of_running_instance().folders(data)
        return data if len(data) <= _MAX_BYTES and not folders else None
    return None


def _lower(first: FirstState, path: str, key: Any, value: Any) -> bytes | None:
    form: Any = "plain"
    if id(value) in first.paths:
        form, value = "own", first.paths[id(value)]
    elif isinstance(value, Enum):
        form, value = "member", value.name
    elif type(value) in generators.KINDS:
        form, value = "generator", generators.packed(generators.state_of(value))
    elif type(value) is deque and _is_numeric(members := [*value]):
        form, value = "deque", (members, value.maxlen)
    elif not (key is Key.ORDER or type(first.parts[path]) is Generator or _is_numeric(value)):
        return None
    with suppress(values.CannotTravel):
        is_ours = isinstance(key, Key)
        return values.encode((is_ours, key.value if is_ours else key, form, value))
    return None


def _lift(first: FirstState, part: Part, data: bytes) -> Change | None:
    """Decodes an unsigned change. Text is taken only as the name of something that the env has."""
    is_ours, key, form, value = values.decode(data)
    key, held = Key(key) if is_ours else key, part.now()
    old = held.get(key)
    if form == "own":
        value = first.things.get(value) if value in first.parts else None
    elif form == "member":
        value = type(old).__members__.get(value) if isinstance(old, Enum) else None
    elif form == "generator":
        value = generators.made_from(generators.unpacked(value))
    elif form == "deque":
        value = deque(*value) if _is_numeric(value) else None
    elif not (key is Key.ORDER or type(part) is Generator or _is_numeric(value)):
        return None
    is_known = key in held or not isinstance(part, Items) or _is_numeric(key)
    is_alike = type(old) in (type(value), type(None)) or (form == "plain" and type(old) is not str)
    is_lost = value is None and form != "plain"
    return (part.path, key, value) if is_known and is_alike and not is_lost else None


def _is_numeric(value: Any, depth: int = 0) -> bool:
    kind = type(value)
    if kind in _NUMBERS:
        return True
    if kind is np.ndarray or isinstance(value, np.generic):
        return value.dtype.kind in "biufc"
    if kind not in (list, tuple, set, dict) or depth > _MAX_DEPTH:
        return False
    return all(_is_numeric(each, depth + 1) for each in (value.items() if kind is dict else value))


def _digest(value: Any, first: FirstState) -> int:
    """Floats in a numeric value are left out: many are times, and a note sets them anyway."""
    outline = _outline(value, first, not _is_numeric(value), {})
    return xxh3_64_intdigest(repr(outline).encode(errors="backslashreplace"))


def _outline(value: Any, first: FirstState, has_floats: bool, seen: dict[int, Any]) -> Any:
    """Plain values that are the same for equal objects in any process."""
    kind = type(value)
    if kind is str and value.startswith(tempfile.gettempdir()):
        return None
    if kind in SCALARS or isinstance(value, np.generic | Enum):
        return value if has_floats or not isinstance(value, float) else None
    if id(value) in first.paths or id(value) in seen or len(seen) > _MAX_COMPARED:
        return first.paths.get(id(value))
    seen[id(value)] = value
    if kind is np.ndarray and not value.dtype.hasobject:
        return xxh3_64_intdigest(value.tobytes())
    if kind in generators.KINDS:
        return xxh3_64_intdigest(generators.packed(generators.state_of(value)))
    if isinstance(value, set | frozenset):
        return sorted(repr(each) for each in value if type(each) in SCALARS)
    if isinstance(value, list | tuple | deque):
        members: Any = value
    elif isinstance(value, dict):
        members = value.items()
    elif part := part_for(value, ""):
        members = part.now().values()
    else:
        return kind.__name__
    inner = [_outline(each, first, has_floats, seen) for each in islice(members, _MAX_COMPARED)]
    return len(members), inner
