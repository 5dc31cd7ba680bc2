"""Copies an owner's results as they come, for a recording. Another thread takes them in batches."""

from time import time_ns
from typing import Any

import lz4.block

from envshard.core.steps.rounds import Rounds
from envshard.formats import columns
from envshard.formats.columns import Packed
from envshard.formats.layouts import EMPTY_DICT, LARGE_BYTES, NO_LAYOUT, Layout
from envshard.formats.packing import Buffer, Places
from envshard.formats.recordings import Part, Records
from envshard.protocol.frames import Frame
from envshard.protocol.messages import Final
from envshard.protocol.request_frames import RequestFrame


class ColumnBuffer:
    """One value for each row. A new part begins whenever the values' layout changes."""

    def __init__(self) -> None:
        self.parts: list[Part] = []
        self.firsts: list[int] = []  # The row at which each part begins.
        self.size = self._rows = self._first = 0
        self._layout: Layout = NO_LAYOUT
        self._records = Buffer()
        self._loose: list[bytes] = []

    def add_records(self, layout: Layout, data: Buffer, at: int, count: int, shrink: bool) -> None:
        width = layout.width
        if shrink and width >= LARGE_BYTES:
            self.add_large(layout, [data.view(at + row * width, width) for row in range(count)])
            return
        if layout is not self._layout:
            self.close(layout)
        self._records.append_from(data, at, count * width)
        self.size += count * width
        self._rows += count

    def add_large(self, layout: Layout, records: list[Any]) -> None:
        """Each record is compressed at once, which costs no more than copying it."""
        if layout is not self._layout:
            self.close(layout)
        self._add_each([*map(lz4.block.compress, records)])

    def add_loose(self, loose: list[bytes]) -> None:
        if self._layout is not NO_LAYOUT:
            self.close(NO_LAYOUT)
        self._add_each(loose)

    def _add_each(self, each: list[bytes]) -> None:
        self._loose += each
        self._rows += len(each)
        self.size += sum(map(len, each))

    def close(self, next_layout: Layout) -> None:
        if count := self._rows - self._first:
            records, layout = self._records, self._layout
            if layout is NO_LAYOUT:
                self.parts.append(self._loose)
            elif self._loose:
                self.parts.append(Records(layout.name, count, memoryview(b""), self._loose))
            else:
                self.parts.append(Packed(layout.name, count, records.view(0, records.size)))
            self.firsts.append(self._first)
            self._records, self._loose, self._first = Buffer(), [], self._rows
        self._layout = next_layout


class CaptureBuffer:
    """One batch of results. A row's *position* is the number of rows before it in the batch."""

    def __init__(self) -> None:
        self.rounds, self.observations, self.infos = Rounds(), ColumnBuffer(), ColumnBuffer()
        self.times = Buffer()  # For each reply, its first position and the time in nanoseconds.
        self.finals: dict[int, Final] = {}  # As an event has them, by position.
        self.odd_scores: dict[int, bytes] = {}
        self.notes: list[tuple[int, int, float, Any]] = []  # A position, a slot, a time and a note.


class Capture:
    def __init__(self, lock: Any, in_use: dict["Capture", None], is_native: bool) -> None:
        """Each note adds this capture to `in_use`. The lock guards `in_use` and `buffer`."""
        self.buffer: CaptureBuffer | None = CaptureBuffer()  # None once the recording has stopped.
        self.is_native = is_native
        self._lock, self._in_use = lock, in_use

    def append(
        self, request: RequestFrame, indices: Buffer, places: Places, rows: list[int], reply: Frame
    ) -> None:
        with self._lock:
            if (buffer := self.buffer) is not None:
                self._append(buffer, indices, rows, reply)
                buffer.rounds.append(request, indices, places, rows, reply)

    def note(self, index: int, note: Any) -> None:
        """Records an event of a slot that is no result. `notes.py` has the kinds."""
        with self._lock:
            if (buffer := self.buffer) is not None:
                buffer.notes.append((buffer.rounds.position, index, time_ns() / 1e9, note))
                self._in_use[self] = None

    def _append(
        self, buffer: CaptureBuffer, indices: Buffer, rows: list[int], reply: Frame
    ) -> None:
        first, data, count = buffer.rounds.position, reply.data, reply.count
        shrink = not self.is_native  # A native vector env's results are read, and never stored.
        buffer.times.append_number(8, first)
        buffer.times.append_number(8, time_ns())
        if reply.batch is not None:
            cells = [reply.batch.cell(indices.read(8 * row, 8)) for row in rows]
            buffer.observations.add_large(reply.batch.layout, [cell.view() for cell in cells])
        elif reply.loose is None:
            buffer.observations.add_records(reply.layout, data, reply.records_at, count, shrink)
        else:
            buffer.observations.add_loose(reply.loose)
        if reply.other_infos is None:
            layout = EMPTY_DICT if reply.info_layout is NO_LAYOUT else reply.info_layout
            buffer.infos.add_records(layout, data, reply.infos_at, count, shrink)
        else:
            buffer.infos.add_loose(columns.encoded(reply.infos() or []))
        for event in reply.events or ():
            if event.final:
                buffer.finals[first + event.at] = event.final
            if event.score:
                buffer.odd_scores[first + event.at] = event.score
