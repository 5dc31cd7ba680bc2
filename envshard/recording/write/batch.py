"""Sorts a buffer's rows into stretches. A *stretch* is consecutive rows of one episode.

All that concerns every row is done in NumPy, so that Python runs once for an episode, not a step.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
from lz4.block import decompress

from envshard.core.history.log import as_array
from envshard.core.steps.capture import CaptureBuffer, ColumnBuffer
from envshard.formats import columns, layouts, values
from envshard.formats import recordings as stored
from envshard.formats.entries import Reset
from envshard.formats.layouts import EMPTY_DICT, NO_LAYOUT
from envshard.formats.packing import SCORE
from envshard.formats.recordings import Part, Records
from envshard.formats.rewards import as_number
from envshard.protocol.frames import encoded_final

Stretch = tuple[int, int, int, int, int, bool, int, float, float, float]
"""Its slot's index; its span in `Batch.order`; its first and last positions; whether it begins with
a reset; its ending; its rewards' sum; and the times of its first and last rows."""


class Batch:
    def __init__(self, buffer: CaptureBuffer) -> None:
        self.buffer, self._rounds = buffer, buffer.rounds
        buffer.rounds.close_records(NO_LAYOUT)
        buffer.observations.close(NO_LAYOUT)
        buffer.infos.close(NO_LAYOUT)
        self._scores = as_array(buffer.rounds.scores, SCORE)
        self._checksums = as_array(buffer.rounds.checksums, "<u8")
        self.indices = as_array(buffer.rounds.indices, "<i8")
        self.is_reset = as_array(buffer.rounds.ops, "?")
        is_small = len(self.indices) and self.indices.max() < 2**16  # NumPy then sorts far faster.
        self.order = self.indices.astype(np.uint16 if is_small else np.int64).argsort(kind="stable")

    def stretches(self) -> Iterator[Stretch]:
        """Stretches in the order in which they began. A note about a slot ends its stretch."""
        if not (count := len(order := self.order)):
            return iter(())
        rewards = self._scores["reward"].copy()
        for position, odd in self.buffer.odd_scores.items():
            rewards[position] = _number_in(odd)
        truncations = np.where(self._scores["truncated"], stored.TRUNCATED, stored.RUNNING)
        endings = np.where(self._scores["terminated"], stored.TERMINATED, truncations)[order]
        indices, is_reset = self.indices[order], self.is_reset[order]
        is_first = np.append(is_reset, True)
        is_first[0] = True
        is_first[1:-1] |= (indices[1:] != indices[:-1]) | (endings[:-1] > 0)
        if noted := [index * (count + 1) + position for position, index, *_ in self.buffer.notes]:
            is_first[(indices * (count + 1) + order).searchsorted(noted)] = True
        bounds = np.flatnonzero(is_first)
        starts, stops = bounds[:-1], bounds[1:]
        with np.errstate(all="ignore"):
            sums = np.add.reduceat(rewards[order], starts)
        firsts, lasts = order[starts], order[stops - 1]
        fields = indices[starts], starts, stops, firsts, lasts, is_reset[starts], endings[stops - 1]
        in_time = firsts.argsort()
        every = *fields, sums, self.times(firsts), self.times(lasts)
        return zip(*(each[in_time].tolist() for each in every), strict=True)

    def times(self, positions: Any) -> Any:
        firsts, nanoseconds = as_array(self.buffer.times, "<i8").reshape(-1, 2).T
        return nanoseconds[firsts.searchsorted(positions, "right") - 1] / 1e9

    def start(self, position: int, reset: Reset, prologue: list[Any] | None) -> stored.Start:
        """The first entry of the episode that began with the row at `position`."""
        state, checksum = self._starts[position]
        lead = Reset(seed=reset.seed, drawn=reset.drawn, start=state)
        seen = (
            self.value(each, position) for each in (self.buffer.observations, self.buffer.infos)
        )
        return stored.Start(prologue, [lead], checksum, *seen)

    def steps(self, start: int, stop: int) -> stored.Steps:
        buffer, (order, scores, checksums, places) = self.buffer, self._in_order
        positions = order[start:stop]
        # After a same-step reset, the row has the next episode's observation and info.
        sent = buffer.finals.get(positions[-1])
        final = encoded_final(sent) if sent else None
        own = positions[:-1] if final else positions
        observations, infos = self._take(buffer.observations, own), self._take(buffer.infos, own)
        if final:
            observations.append([final[0]])
            infos.append([final[1]])
        rows = enumerate(positions) if buffer.odd_scores else ()
        odd = {at: buffer.odd_scores[each] for at, each in rows if each in buffer.odd_scores}
        actions = columns.take(self._actions, places[start:stop])
        numbers = scores[start:stop].tobytes(), checksums[start:stop].tobytes()
        return stored.Steps(actions, *numbers, observations, infos, odd)

    def value(self, column: ColumnBuffer, position: int) -> bytes:
        (part,) = self._take(column, [position])
        if isinstance(part, Records):
            return columns.encoded_record(layouts.named(part.layout), decompress(part.rows[0]))
        return values.EMPTY_DICT if _is_empty_dicts(part) else columns.encoded(part)[0]

    @cached_property
    def _starts(self) -> dict[int, tuple[bytes, int]]:
        begun = as_array(self._rounds.begun, "<i8").reshape(-1, 2).tolist()
        return {position: self._rounds.start_at(at) for position, at in begun}

    @cached_property
    def _actions(self) -> columns.Column:
        return columns.join(self._rounds.actions)

    @cached_property
    def _in_order(self) -> tuple[list[int], Any, Any, list[int]]:
        """For each row of `order`: its position, score, checksum and place in `_actions`."""
        order, has_action = self.order, np.ones(len(self.order), bool)
        for start, stop in self._rounds.gaps:
            has_action[start:stop] = False
        places = (has_action.cumsum() - 1)[order]
        return (
            order.tolist(),
            self._scores.view(f"V{SCORE.itemsize}")[order],
            self._checksums[order],
            places.tolist(),
        )

    def _take(self, column: ColumnBuffer, positions: list[int]) -> list[Any]:
        found, firsts, start = [], column.firsts, 0
        while start < len(positions):
            at = bisect_right(firsts, positions[start]) - 1
            is_last = at + 1 == len(firsts)
            stop = len(positions) if is_last else bisect_left(positions, firsts[at + 1], start)
            found.append(self._cut(column.parts[at], positions[start:stop], firsts[at]))
            start = stop
        return found

    def _cut(self, part: Part, positions: list[int], first: int) -> Part:
        if isinstance(part, list):
            return [part[each - first] for each in positions]
        if isinstance(part, Records):
            rows = [part.rows[each - first] for each in positions]
            return Records(part.layout, len(rows), part.data, rows)
        if _is_empty_dicts(part):
            return columns.Packed(part.layout, len(positions), part.data)
        return columns.take(part, [each - first for each in positions])


def _is_empty_dicts(column: columns.Column) -> bool:
    return isinstance(column, columns.Packed) and column.layout == EMPTY_DICT.name


@lru_cache(maxsize=256)
def _number_in(odd_score: bytes) -> float:
    return as_number(values.decode(odd_score)[0])
