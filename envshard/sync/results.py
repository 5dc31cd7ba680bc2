"""A vector's inbox: the latest result of each slot, and which of them the caller has not taken."""

import reprlib
from collections.abc import Callable, Sequence, Set
from typing import Any

import numpy as np

from envshard.core.steps.blocks import Inbox, Rows
from envshard.errors import EnvError, EpisodeLost
from envshard.formats import columns, values
from envshard.formats.batches import Plan
from envshard.formats.columns import Column, Packed
from envshard.formats.layouts import NO_LAYOUT, Layout
from envshard.formats.packing import SCORE, Buffer, copy_array, unpack_scores
from envshard.protocol.frames import Frame
from envshard.sync.infos import Infos

_SCORE_BYTES = SCORE.itemsize
_NOBODY: Set[int] = frozenset()
_ARRAY = np.ndarray

Batch = tuple[Any, Any, Any, Any, dict[str, Any]]
Receipt = tuple[list[int], tuple[dict[int, Any], ...] | None]


class Store:
    """The latest observation of each row. Those of one layout lie in one buffer, and the rest are
    kept encoded, as `loose` ones."""

    def __init__(self, count: int) -> None:
        self._all = Packed(b"", count, memoryview(b""))
        self._layout: Layout = NO_LAYOUT
        self._data = Buffer()
        self.bind: Callable[[Packed], Plan] | None = None  # Plans the batch of each new buffer.
        self._plan: Plan = None
        self._loose = dict.fromkeys(range(count), b"")  # Empty for a row that has had no value.

    def has(self, index: int) -> bool:
        return self._loose.get(index) != b""

    def has_layout(self, layout: Layout) -> bool:
        return layout is self._layout and layout is not NO_LAYOUT

    def put(
        self, rows: Rows, layout: Layout, data: Buffer, at: int, loose: list[bytes] | None
    ) -> None:
        """The values are `loose`, or else records of this layout that begin at `at`."""
        if loose is None and (layout is self._layout or self._adopt(layout)):
            rows.places.scatter(self._data, data, at, layout.width)
            if self._loose:
                for index in self._loose.keys() & rows.indices:
                    del self._loose[index]
            return
        if loose is None:
            records = data.view(at, rows.count * layout.width)
            loose = columns.encoded(Packed(layout.name, rows.count, records))
        self._loose.update(zip(rows.indices, loose, strict=True))

    def put_encoded(self, index: int, value: bytes) -> None:
        self._loose[index] = value

    def get(self, indices: list[int] | None = None) -> Column:
        """All rows by default. The column is valid until the next `put`."""
        loose = self._loose
        if not loose:
            return self._all if indices is None else columns.take(self._all, columns.where(indices))
        rows = range(self._all.count) if indices is None else indices
        packed = [index for index in rows if index not in loose]
        encoded = iter(columns.encoded(columns.take(self._all, packed)) if packed else ())
        return [loose[index] if index in loose else next(encoded) for index in rows]

    def plan(self) -> Plan:
        """What `bind` gave for the buffer, if that holds every row, and otherwise None."""
        return None if self._loose else self._plan

    def _adopt(self, layout: Layout) -> bool:
        """Change to this layout, if the buffer holds no row."""
        count = self._all.count
        if layout.name == self._layout.name:
            self._layout = layout
        elif len(self._loose) == count:
            self._layout, self._data = layout, Buffer(count * layout.width)
            self._all = Packed(layout.name, count, self._data.view(0, self._data.size))
            self._plan = self.bind and self.bind(self._all)
        return self._layout is layout


class Results(Inbox):
    def __init__(self, count: int) -> None:
        self.count = count
        self.merges_infos = False  # If so, each slot is also one row.
        self.owed = _NOBODY  # Sent, and not yet handed to the caller.
        self._everyone = frozenset(range(count))
        self.ready: list[int] = []  # Of those, the ones that have ended, in the order of arrival.
        self.errors: dict[int, Exception] = {}
        self.losses: dict[int, EpisodeLost] = {}  # Reported by a truncation or with a reset.
        self.finals: dict[int, tuple[bytes, bytes]] = {}  # Before a same-step reset.
        self.observations, self.infos = Store(count), Infos(count)
        self._scores = Buffer(count * _SCORE_BYTES)
        self.score_rows = np.frombuffer(self._scores.view(0, self._scores.size), SCORE)

    def expect(self, indices: list[int]) -> None:
        if len(indices) == self.count:
            self.owed = self._everyone
        else:
            self._owed_set().update(indices)

    def put(self, rows: Rows, reply: Frame) -> None:
        self.put_ending(rows, reply)
        if reply.events is not None:
            self._put_events(rows, reply)
        self.ready += rows.indices

    def takes_in_place(self, reply: Frame) -> bool:
        return self.observations.has_layout(reply.layout) and self.infos.knows(reply)

    def put_ending(self, rows: Rows, reply: Frame) -> None:
        """The result is not ready until `put_restart` has added the reset that follows it."""
        self.observations.put(rows, reply.layout, reply.data, reply.records_at, reply.loose)
        self.infos.put(rows, reply)
        rows.places.scatter(self._scores, reply.data, reply.scores_at, _SCORE_BYTES)

    def put_restart(self, rows: Rows, reply: Frame) -> None:
        (observation,) = columns.encoded(self.observations.get(rows.indices))
        (info,) = self.infos.encoded(rows.indices)
        self.finals[rows.indices[0]] = observation, info
        self.observations.put(rows, reply.layout, reply.data, reply.records_at, reply.loose)
        self.infos.put(rows, reply)
        self.ready += rows.indices

    def put_saved(
        self, index: int, observation: bytes, score: tuple[float, bool, bool], info: bytes
    ) -> None:
        self.observations.put_encoded(index, observation)
        self.infos.put_encoded(index, info)
        self.score_rows[index] = score

    def truncate(self, index: int, restart_follows: bool) -> None:
        """The observation stays the last one."""
        self.score_rows[index] = 0.0, False, True
        self.infos.put_encoded(index, values.EMPTY_DICT)
        if not restart_follows:
            self.ready.append(index)

    def note_loss(self, index: int, loss: EpisodeLost) -> None:
        self.losses[index] = loss

    def fail(self, index: int, error: Exception) -> None:
        self.errors[index] = error
        self.ready.append(index)

    def are_all_ready(self) -> bool:
        return len(self.ready) == len(self.owed)

    def scores(self, indices: list[int] | None) -> tuple[Any, Any, Any]:
        """Rewards, terminated and truncated, as new arrays. None stands for all rows."""
        if indices is None:
            return unpack_scores(self._scores)
        some = Buffer()
        some.append(self.score_rows[indices].tobytes())
        return unpack_scores(some)

    def whole_batch(self) -> Batch | None:
        """All rows' results, with merged infos, if they lie in columns and need no other care."""
        if not self.merges_infos or len(self.ready) < self.count:
            return None
        observe = self.observations.plan()
        if observe is None or self.finals or self.losses or self.errors:
            return None
        if (info := self.infos.merged(None)) is None:
            return None
        rewards, terminated, truncated = unpack_scores(self._scores)
        return follow(observe), rewards, terminated, truncated, info

    def take_whole(self, indices: list[int], receipts: list[Receipt]) -> Batch | None:
        """Hands the `whole_batch` over, if there is one."""
        if (batch := self.whole_batch()) is None or not self.owed:
            return None
        receipts.append((indices, None))
        self.hand_over(indices)
        return batch

    def receipt(self, indices: list[int]) -> Receipt:
        """What `take_back` needs, if these are handed over next."""
        if not (self.errors or self.losses or self.finals):
            return indices, None
        return indices, (self.errors.copy(), self.losses.copy(), self.finals.copy())

    def take_back(self, receipt: Receipt) -> None:
        """Undo `hand_over`, for results that never reached the caller."""
        indices, notes = receipt
        self._owed_set().update(indices)
        self.ready = [*dict.fromkeys(indices + self.ready)]
        if notes:
            self.errors.update(notes[0])
            self.losses.update(notes[1])
            self.finals.update(notes[2])

    def hand_over(self, indices: Sequence[int]) -> None:
        if len(indices) == len(self.owed):
            self.owed, self.ready = _NOBODY, []
        else:
            self._owed_set().difference_update(indices)
            self.ready = [*filter(self.owed.__contains__, self.ready)]
        if self.errors or self.losses or self.finals:
            for notes in (self.errors, self.losses, self.finals):
                for index in notes.keys() - self.owed:
                    del notes[index]

    def _owed_set(self) -> set[int]:
        if not isinstance(self.owed, set):
            self.owed = set(self.owed)
        return self.owed

    def _put_events(self, rows: Rows, reply: Frame) -> None:
        for event in reply.events or ():
            index = rows.indices[event.at]
            if event.final:
                self.finals[index] = event.final
            if event.score:
                reward = reprlib.repr(values.decode(event.score)[0])
                self.errors[index] = EnvError(
                    f"{rows.slots[event.at]} gave the reward {reward}, and a vector can batch only "
                    "numbers; use pool.env() or episodes, which take any reward",
                    env_id=index,
                )


def follow(plan: Plan) -> Any:
    """Makes the batch."""
    if type(plan) is _ARRAY:
        return copy_array(plan)
    if type(plan) is not list:
        return tuple([follow(part) for part in plan]) if type(plan) is tuple else plan()
    merged = {}
    for pair in plan:
        merged[pair[0]] = follow(pair[1])
    return merged
