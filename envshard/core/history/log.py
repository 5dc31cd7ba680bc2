"""Moves an owner's latest rows into its slots' journals, which is called a *cut*.

A cut happens when a journal is read or the log is full. A row's *position* is the number of the
owner's rows that came before it.
"""

from collections import defaultdict
from collections.abc import Callable
from itertools import pairwise
from operator import itemgetter
from typing import Any

import numpy as np
from msgspec.structs import replace

from envshard.core.history import journal
from envshard.core.history.journal import Journal
from envshard.core.steps.rounds import Rounds
from envshard.formats import columns
from envshard.formats.entries import PLAIN_RESET
from envshard.formats.layouts import NO_LAYOUT
from envshard.formats.packing import SCORE, Buffer

_BYTES, _BYTES_FOR_A_SLOT, _MAX_BYTES = 2**18, 2**16, 2**25
_ENDED, _BEGAN, _SAVED, _RESTARTED = range(4)  # In the order in which they happen to one row.

Change = tuple[int, int, Any]
"""A position, what happened there, and its details."""

_moment = itemgetter(0, 1)


class Log(Rounds):
    def __init__(self, on_overflow: Callable[[int, Journal], None]) -> None:
        super().__init__()
        # By slot index. They lack the rows that are not cut yet.
        self.journals: dict[int, Journal] = {}
        self._snapshots: dict[int, list[Change]] = {}
        self._notes: dict[int, bytes] = {}  # The notes that came with resets, by position.
        self._on_overflow = on_overflow

    def add_snapshot(
        self, index: int, position: int, snapshot: journal.StoredSnapshot, alone: bool
    ) -> None:
        """A journal keeps at most two snapshots, and only this one if it stands `alone`."""
        earlier: list[Change] = []
        if snapshot.problem or not alone:  # After a failure, earlier snapshots may still serve.
            earlier = [each for each in self._snapshots.get(index, ()) if not each[2][0].problem]
            earlier = earlier if snapshot.problem else earlier[-1:]
        self._snapshots[index] = [*earlier, (position, _SAVED, (snapshot, alone))]

    def add_note(self, position: int, note: bytes) -> None:
        self._notes[position] = note
        self.size += len(note)

    def forget(self, index: int) -> None:
        del self.journals[index]
        self._snapshots.pop(index, None)

    def make_room(self) -> None:
        """The limit grows with the number of slots, so it is computed again first."""
        self.most_bytes = min(_MAX_BYTES, _BYTES + _BYTES_FOR_A_SLOT * len(self.journals))
        self.most_rounds = journal.MAX_ENTRIES // 32
        if self.size > self.most_bytes or self.rounds > self.most_rounds:
            self.cut()

    def cut(self) -> None:
        if not (self.rounds or self._snapshots):
            return
        self.close_records(NO_LAYOUT)
        indices, is_reset = as_array(self.indices, "<i8"), as_array(self.ops, "?")
        first = self.position - len(indices)
        for index, changes in self._changes(indices, first).items():
            if own := self.journals.get(index):
                self._add_episodes(own, changes, is_reset, first)
        stepped = self._add_steps(indices, is_reset, first) if self.actions else []
        self.clear()
        self._notes.clear()
        for index in stepped:
            self.trim(index)

    def trim(self, index: int) -> None:
        if self.journals[index].trim():
            self._on_overflow(index, self.journals[index])

    def _changes(self, indices: Any, first: int) -> dict[int, list[Change]]:
        def keys(positions: Any) -> Any:
            """Keys that sort rows by slot, and within a slot by position."""
            return indices[positions - first] * len(indices) + (positions - first)

        changes = defaultdict(list, self._snapshots)
        self._snapshots, scores = {}, as_array(self.scores, SCORE)
        ends = np.flatnonzero(scores["terminated"] | scores["truncated"]) + first
        starts, places = as_array(self.begun, "<i8").reshape(-1, 2).T
        order = keys(starts).argsort()
        starts, places = starts[order], places[order]
        slots, start_keys = indices[starts - first], keys(starts)
        saved_keys = [  # A snapshot may come after its row was cut.
            index * len(indices) + max(change[0] - first, -1)
            for index, own in changes.items()
            for change in own
        ]
        ended = start_keys.searchsorted(keys(ends))  # For each ending, the episode that follows it.
        is_special = np.zeros(len(indices), bool)
        is_special[[position - first for position in (*self.resets, *self._notes)]] = True
        is_joined = _find_joined(
            slots,
            is_special[starts - first],
            ended[indices[ends - first] == np.append(slots, -1)[ended]],
            start_keys.searchsorted(saved_keys, "right"),
        )
        ends = ends[~is_joined[ended]]
        for index, position in zip(indices[ends - first].tolist(), ends.tolist(), strict=True):
            changes[index].append((position, _ENDED, None))
        for at, stop in pairwise(np.flatnonzero(~is_joined).tolist()):
            own, position = changes[slots.item(at)], starts.item(at)
            own.append((position, _BEGAN, self.start_at(places.item(at))))
            if stop > at + 1:
                own.append((position, _RESTARTED, starts[at + 1 : stop]))
        return changes

    def _add_episodes(self, own: Journal, changes: list[Change], is_reset: Any, first: int) -> None:
        changes.sort(key=_moment)
        for position, kind, details in changes:
            if kind == _ENDED:
                own.finish()
            elif kind == _SAVED:
                own.add_snapshot(details[0], position + 1, details[1])
            elif kind == _RESTARTED:
                own.runs[-1].restarts = details
                own.begun += len(details)
            else:  # Unless the row was a reset, it was the last episode's last step too.
                until = position if is_reset[position - first] else position + 1
                reset = self.resets.get(position, PLAIN_RESET)
                if note := self._notes.get(position):
                    reset = replace(reset, note=note)
                own.begun += 1
                own.begin(reset, details[0], details[1], until, position + 1)

    def _add_steps(self, indices: Any, is_reset: Any, first: int) -> list[int]:
        """Returns the indices of the slots that got steps."""
        has_action = np.ones(len(indices), bool)
        for start, stop in self.gaps:
            has_action[start - first : stop - first] = False
        rows = np.flatnonzero(~is_reset)
        keys = indices[rows]
        if len(keys) and keys.max() < 2**16:
            keys = keys.astype(np.uint16)  # NumPy then sorts ten times as fast.
        rows = rows[keys.argsort(kind="stable")]  # By slot, and within a slot by position.
        indices, positions, checksums = indices[rows], rows + first, as_array(self.checksums, "<u8")
        ordinals = (has_action.cumsum() - 1)[rows] if self.gaps else rows
        actions, stepped = columns.join(self.actions), []
        firsts = np.flatnonzero(indices != np.append(-1, indices[:-1])[: len(indices)])
        spans = pairwise([*firsts.tolist(), len(indices)])
        for index, (start, stop) in zip(indices[firsts].tolist(), spans, strict=True):
            if not (own := self.journals.get(index)):
                continue
            for run in reversed(own.runs):
                if run.until <= first:
                    break
                low, high = positions[start:stop].searchsorted((run.since, run.until)).tolist()
                if low < high:
                    run.add(columns.take(actions, ordinals[start + low : start + high]))
                    run.checksum = checksums.item(rows[start + high - 1])
                # Converts the restarts from positions to counts of steps.
                if run.restarts is not None:
                    steps = positions[start + low : start + high]
                    run.restarts = steps.searchsorted(run.restarts, "right").tolist()
                    run.count += len(run.restarts)
            stepped.append(index)
        return stepped


def _find_joined(slots: Any, is_special: Any, after_ends: Any, after_snapshots: Any) -> Any:
    """A mask of the episodes that join the run before them, with an extra False at the end. A run
    for each short episode would cost more than its steps do.

    The episodes are sorted by `slots`. An ending or a snapshot is given as the number of the
    episode that follows it. Only finished episodes with plain resets are joined. A slot's last two
    episodes and its last finished one stay apart, since a replay may need them alone. So does an
    episode with a snapshot, since the snapshot's count is of that episode's steps.
    """
    is_joined = np.zeros(len(slots) + 1, bool)
    is_joined[after_ends[after_ends > 0] - 1] = True
    is_joined[1:-3] &= (slots[:-3] == slots[3:]) & ~is_special[1:-2] & is_joined[2:-2]
    is_joined[0] = is_joined[-3:] = False
    is_joined[after_snapshots] = is_joined[after_snapshots - 1] = False
    return is_joined


def as_array(buffer: Buffer, dtype: Any) -> Any:
    return np.frombuffer(buffer.view(0, buffer.size), dtype)
