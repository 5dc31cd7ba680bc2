"""Cuts an owner's latest rows into its slots' journals: when one is read, or the log is full.

A row's *position* orders it among all of the owner's. Episodes that no journal keeps are skipped.
"""

import struct
from collections import defaultdict
from collections.abc import Callable, Iterator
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
from envshard.protocol import frames

_BYTES, _BYTES_FOR_A_SLOT, _MAX_BYTES = 2**18, 2**14, 2**25
_ENDED, _BEGAN, _SAVED, _RESTARTED = range(4)  # In the order in which they happen to one row.
_STARTS_HEAD = struct.Struct("<QQ")

Note = tuple[int, int, Any]
"""A position, what happened there, and its details."""

_moment, _kind = itemgetter(0, 1), itemgetter(1)


class Log(Rounds):
    def __init__(self, on_overflow: Callable[[int, Journal], None]) -> None:
        super().__init__()
        self.journals: dict[int, Journal] = {}  # By the slot's index. They lack what is not cut.
        self._snapshots: dict[int, list[Note]] = {}
        self.lasting: dict[int, bytes] = {}  # The notes that came with resets, by position.
        self._on_overflow = on_overflow

    def add_snapshot(self, index: int, position: int, snapshot: journal.Taken, alone: bool) -> None:
        """A journal keeps two snapshots at most, and one if it stands `alone`."""
        earlier: list[Note] = []
        if snapshot.problem or not alone:  # If it has failed, those before it may still serve.
            earlier = [each for each in self._snapshots.get(index, ()) if not each[2][0].problem]
            earlier = earlier if snapshot.problem else earlier[-1:]
        self._snapshots[index] = [*earlier, (position, _SAVED, (snapshot, alone))]

    def add_note(self, position: int, note: bytes) -> None:
        self.lasting[position] = note
        self.size += len(note)

    def forget(self, index: int) -> None:
        del self.journals[index]
        self._snapshots.pop(index, None)

    def make_room(self) -> None:
        """The room grows with the number of slots, so it is worked out again first."""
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
        for index, notes in self._notes(indices, first).items():
            if own := self.journals.get(index):
                self._add_episodes(own, notes, is_reset, first)
        stepped = self._add_steps(indices, is_reset, first) if self.actions else []
        self.clear()
        self.lasting.clear()
        for index in stepped:
            self.trim(index)

    def trim(self, index: int) -> None:
        if self.journals[index].trim():
            self._on_overflow(index, self.journals[index])

    def _notes(self, indices: Any, first: int) -> dict[int, list[Note]]:
        notes = defaultdict(list, self._snapshots)
        self._snapshots, scores = {}, as_array(self.scores, SCORE)
        ends = np.flatnonzero(scores["terminated"] | scores["truncated"])
        for index, position in zip(indices[ends].tolist(), (ends + first).tolist(), strict=True):
            notes[index].append((position, _ENDED, None))
        for position, start in read_starts(self):
            notes[indices.item(position - first)].append((position, _BEGAN, start))
        return notes

    def _add_episodes(self, own: Journal, notes: list[Note], is_reset: Any, first: int) -> None:
        notes.sort(key=_moment)
        kinds = [*map(_kind, notes)]
        own.begun += kinds.count(_BEGAN)
        starts = [at for at, kind in enumerate(kinds) if kind == _BEGAN]
        has_snapshot = _SAVED in kinds
        may_skip = own.keeps_few_episodes and not (has_snapshot or self.lasting)
        if may_skip and len(starts) > journal.MAX_RUNS:
            own.retire_all()
            own.lacks_episodes = True
            del notes[: starts[-journal.MAX_RUNS]]
        elif starts[3:] and not (may_skip or has_snapshot):
            self._join_short_episodes(notes, starts[:-2], starts[-2])
        for position, kind, details in notes:
            if kind == _ENDED:
                own.finish()
            elif kind == _SAVED:
                own.add_snapshot(details[0], position + 1, details[1])
            elif kind == _RESTARTED:
                own.runs[-1].restarts = details
            else:  # Unless the row was a reset, it was the last episode's last step too.
                until = position if is_reset[position - first] else position + 1
                reset = self.resets.get(position, PLAIN_RESET)
                if note := self.lasting.get(position):
                    reset = replace(reset, note=note)
                own.begin(reset, details[1], details[2], until, position + 1)

    def _join_short_episodes(self, notes: list[Note], early: list[int], stop: int) -> None:
        """A run for each would cost more than their steps do. Only whole, plain ones are joined."""
        later = [notes[at][0] for at in early[1:]]
        is_plain = self.resets.keys().isdisjoint(later) and self.lasting.keys().isdisjoint(later)
        if is_plain and notes[stop - 1][1] == _ENDED:
            notes[early[0] + 1 : stop - 1] = [(0, _RESTARTED, later)]

    def _add_steps(self, indices: Any, is_reset: Any, first: int) -> list[int]:
        """Returns the indices of the slots that got some."""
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
        firsts = np.flatnonzero(np.diff(indices, prepend=-1))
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
                if run.restarts:  # Until now, they were positions.
                    steps = positions[start + low : start + high]
                    run.restarts = steps.searchsorted(run.restarts, "right").tolist()
                    run.count += len(run.restarts)
            stepped.append(index)
        return stepped


def read_starts(rounds: Rounds) -> Iterator[tuple[int, tuple[int, bytes, int]]]:
    """The position at which each episode began, and its start as a frame has it."""
    starts, at = rounds.starts.take(0, rounds.starts.size), 0
    while at < len(starts):
        base, size = _STARTS_HEAD.unpack_from(starts, at)
        at += _STARTS_HEAD.size + size
        for start in frames.read_starts(starts[at - size : at]):
            yield base + start[0], start


def as_array(buffer: Buffer, dtype: Any) -> Any:
    return np.frombuffer(buffer.view(0, buffer.size), dtype)
