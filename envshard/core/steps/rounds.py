"""Results and their actions, copied row after row as they come, with no look at any one slot."""

from envshard.formats.columns import SCORE, Column, Packed
from envshard.formats.entries import Reset
from envshard.formats.layouts import NO_LAYOUT, Layout
from envshard.formats.packing import Buffer, Places
from envshard.protocol.frames import START_HEAD, Frame
from envshard.protocol.request_frames import RequestFrame

_NUMBER_BYTES, _SCORE_BYTES, _START_BYTES = 8, SCORE.size, START_HEAD.size
_ROW_BYTES = 2 * _NUMBER_BYTES + _SCORE_BYTES + 1  # What is held of a row beside its action.


class Rounds:
    """An owner's latest results and their actions, row after row as they came. `Log` empties it."""

    def __init__(self) -> None:
        self.position = 0  # How many rows there have ever been.
        self.most_bytes = self.most_rounds = 0
        self.clear()

    def clear(self) -> None:
        self.size = self.rounds = 0
        self.indices, self.ops, self.scores = Buffer(), Buffer(), Buffer()
        self.checksums = Buffer()
        self.starts = Buffer()  # As the replies have them.
        self.begun = Buffer()  # For each start, its row's position and its offset in `starts`.
        self.resets: dict[int, Reset] = {}  # The resets that are not plain, by position.
        self.gaps: list[tuple[int, int]] = []  # The positions of the rows that had no action.
        self.actions: list[Column] = []  # The latest are still in `records`.
        self.layout: Layout = NO_LAYOUT
        self.records, self.record_count = Buffer(), 0

    def append(
        self, request: RequestFrame, indices: Buffer, places: Places, rows: list[int], reply: Frame
    ) -> None:
        """Adds a reply to these rows of the request. `indices` covers all the request's slots."""
        data, count, layout = reply.data, reply.count, request.layout
        places.gather(self.indices, indices, 0, _NUMBER_BYTES)
        places.gather(self.ops, request.data, request.ops_at, 1)
        self.scores.append_from(data, reply.scores_at, count * _SCORE_BYTES)
        self.checksums.append_from(data, reply.checksums_at, count * _NUMBER_BYTES)
        if reply.starts_size:
            self._append_starts(reply)
        if layout is not NO_LAYOUT:
            if layout is not self.layout:
                self.close_records(layout)
            places.gather(self.records, request.data, request.ops_at + request.count, layout.width)
            self.record_count += count
        if request.listed or layout is NO_LAYOUT:
            self._append_rest(request, rows)
        self.position += count
        self.rounds += 1
        self.size += count * (_ROW_BYTES + layout.width) + reply.starts_size

    def close_records(self, next_layout: Layout) -> None:
        if self.record_count:
            data = self.records.view(0, self.records.size)
            self.actions.append(Packed(self.layout.name, self.record_count, data))
            self.records, self.record_count = Buffer(), 0
        self.layout = next_layout

    def is_full(self) -> bool:
        return self.size > self.most_bytes or self.rounds > self.most_rounds

    def make_room(self) -> None:
        raise NotImplementedError

    def start_at(self, at: int) -> tuple[bytes, int]:
        """The starting state, and the reset's checksum."""
        starts = self.starts
        return starts.take(at + _START_BYTES, starts.read(at + 4, 4)), starts.read(at + 8, 8)

    def _append_starts(self, reply: Frame) -> None:
        starts, at = self.starts, self.starts.size
        starts.append_from(reply.data, reply.starts_at, reply.starts_size)
        while at < starts.size:
            self.begun.append_number(8, self.position + starts.read(at, 4))
            self.begun.append_number(8, at)
            at += _START_BYTES + starts.read(at + 4, 4)

    def _append_rest(self, request: RequestFrame, rows: list[int]) -> None:
        if request.listed:
            for at, row in enumerate(rows):
                if (reset := request.listed.get(row)) is not None:
                    self.resets[self.position + at] = reset
                    self.size += len(reset.options)
        if request.loose is not None:
            self.close_records(NO_LAYOUT)
            loose = [request.loose[row] for row in rows]
            self.actions.append(loose)
            self.size += sum(map(len, loose)) + 64 * len(loose)
        elif request.layout is NO_LAYOUT:
            self.gaps.append((self.position, self.position + len(rows)))
