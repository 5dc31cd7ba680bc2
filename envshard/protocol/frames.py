"""Frames: the messages that step a block's rows, and that bring their results.

Each is a fixed header and columns. What fits no column follows them as MessagePack. A frame names
its slots and its layouts, so it means the same on a stream that has just been resumed.
"""

import struct
from typing import Any

import msgspec

from envshard.errors import ProtocolError
from envshard.formats import MALFORMED, Count, columns, layouts, values
from envshard.formats.columns import SCORE, Column, Packed
from envshard.formats.entries import Reset
from envshard.formats.layouts import EMPTY_DICT, NO_LAYOUT, Layout
from envshard.formats.packing import (
    MARK,
    Buffer,
    PackedResult,
    append_head,
    append_records,
    append_scores,
    read_head,
)
from envshard.protocol import messages as m

Message = Buffer | list[bytes]
"""A large message is a list of pieces, so that it goes to the socket without another copy."""

Shared = tuple[m.SharedMemory, list[Count]]
"""The memory to which a request's observations may be written, and each slot's row in it."""

OtherInfo = tuple[Count, bytes, bytes]
"""An info outside its frame's column: its row, and its layout and record, or else its value."""

ANNOUNCE, THEN_RESET, ALONE = 1, 2, 4  # A request's flags.
SHARED = 8  # A reply's flag: its observations are in the shared memory that its request named.
START_HEAD = struct.Struct("<IIQ")  # A new episode's row, starting state's size and checksum.

_MARK = MARK
_FLAGS, _SEQ, _STARTS, _HEADER_BYTES = 1, 8, 24, 28  # Offsets in the header, and its size.
_NUMBER_BYTES, _SCORE_BYTES, _START_BYTES = 8, SCORE.size, START_HEAD.size
_MAX_SEQ = 2**53
_LARGE_RECORD = 2**14  # From here on, joining records costs more than sending them one by one.

encode_tail = msgspec.msgpack.Encoder().encode
_request_tail = msgspec.msgpack.Decoder(
    tuple[dict[int, Reset], list[bytes] | None, Shared | None]
).decode
_reply_tail = msgspec.msgpack.Decoder(
    tuple[list[m.Event] | None, list[bytes] | None, list[OtherInfo] | None]
).decode


def is_frame(data: Buffer, at: int, stop: int) -> bool:
    return at < stop and data.read(at, 1) == _MARK


def to_messages(items: list[Any]) -> list[Message]:
    """Each frame is a message of its own. Consecutive other items share one message."""
    if len(items) == 1 and type(items[0]) is Buffer:
        return items
    messages: list[Message] = []
    others: list[m.Item] = []
    for item in items:
        if isinstance(item, m.Item):
            others.append(item)
        else:
            messages += m.to_messages(others) if others else []
            messages.append(item)
            others = []
    return [*messages, *m.to_messages(others)] if others or not messages else messages


def to_bytes(message: Message) -> bytes:
    return b"".join(message) if isinstance(message, list) else message.take(0, message.size)


def pack_flags(announce: bool, then_reset: bool = False, alone: bool = False) -> int:
    flags = ANNOUNCE if announce else 0
    if then_reset:
        flags |= THEN_RESET
    if alone:
        flags |= ALONE
    return flags


def stamp(frame: Buffer, seq: int, flags: int) -> None:
    frame.write(_FLAGS, 1, flags)
    frame.write(_SEQ, 8, seq)


def append_start(frame: Buffer, row: int, start: bytes, checksum: int) -> None:
    frame.append_number(4, row)
    frame.append_number(4, len(start))
    frame.append_number(8, checksum)
    frame.append(start)
    frame.write(_STARTS, 4, frame.read(_STARTS, 4) + _START_BYTES + len(start))


def write_reply(seq: int, numbers: bytes, results: list[PackedResult]) -> Message:
    result = results[0]
    layout, info_layout, begun, events = result.layout, _usual_info_layout(results), [], []
    others, is_shared = [], _are_all_shared(results)
    for at, result in enumerate(results):
        if is_shared or result.layout is not layout:
            layout = NO_LAYOUT
        if result.info_layout is not info_layout:
            others.append((at, result.info_layout.name, result.info_record))
        if result.start is not None:
            begun.append(at)
        if result.event is not None:
            result.event.at = at
            events.append(result.event)
    frame, has_infos = Buffer(), info_layout is not EMPTY_DICT
    row_bytes = 2 * _NUMBER_BYTES + _SCORE_BYTES + info_layout.width
    if layout.width <= _LARGE_RECORD:
        row_bytes += layout.width
    frame.reserve(512 + len(results) * row_bytes)
    append_head(frame, seq, numbers, layout.name, info_layout.name if has_infos else b"")
    frame.write(_FLAGS, 1, SHARED if is_shared else 0)
    append_scores(frame, results)
    for at in begun:
        result = results[at]
        append_start(frame, at, result.start or b"", result.start_checksum)
    tail = b""
    loose = _encoded_observations(results) if layout is NO_LAYOUT and not is_shared else None
    if events or others or loose:
        tail = encode_tail((events or None, loose, others or None))
    if has_infos and others:
        blank = bytes(info_layout.width)
        for result in results:
            frame.append(result.info_record if result.info_layout is info_layout else blank)
    elif has_infos:
        append_records(frame, results, True)
    if layout.width > _LARGE_RECORD:
        return [frame.take(0, frame.size), *[each.record for each in results], tail]
    if layout is not NO_LAYOUT:
        append_records(frame, results, False)
    if tail:
        frame.append(tail)
    return frame


class Frame:
    """Where a frame's parts lie in a buffer. Every size that the frame claims is checked here.

    One object reads many frames, and remembers their layouts, which seldom change.
    """

    def __init__(self) -> None:
        self.data = Buffer()
        self.count = self.seq = self.flags = 0
        self.layout: Layout = NO_LAYOUT  # Of the actions or the observations, if they have one.
        self.info_layout: Layout = NO_LAYOUT
        self.numbers_at = self.records_at = 0
        self.loose: list[bytes] | None = None  # The actions or observations that have no layout.
        self._at = self._stop = 0
        # Only a request has these.
        self.ops_at = 0  # A byte for each row, which is 1 if it is reset.
        self.listed: dict[int, Reset] | None = None  # The resets that are not plain ones.
        self.shared: Shared | None = None
        # Only a reply has these.
        self.scores_at = self.checksums_at = self.starts_at = self.starts_size = self.infos_at = 0
        self.other_infos: list[OtherInfo] | None = None
        self.events: list[m.Event] | None = None
        self.batch: Any = None  # With the flag SHARED, the batch that the client's request named.

    def read_request(self, data: Buffer, at: int, stop: int) -> None:
        self._read_head(data, at, stop)
        self.ops_at = self._skip(self.count * (1 + self.layout.width))
        self.records_at = self.ops_at + self.count
        self.listed = self.loose = self.shared = None
        if self._at < stop:
            self.listed, self.loose, self.shared = self._decode_tail(_request_tail)
            if self.shared is not None and len(self.shared[1]) != self.count:
                raise ProtocolError("malformed message: the columns differ in length")
            if self.listed and not 0 <= min(self.listed) <= max(self.listed) < self.count:
                raise ProtocolError("malformed message: a reset is for no slot")
            self._check_loose(self.loose, self.layout)
        lacks_actions = self.layout is NO_LAYOUT and self.loose is None
        if lacks_actions and data.take(self.ops_at, self.count).count(1) < self.count:
            raise ProtocolError("malformed message: a slot has neither an action nor a reset")

    def read_reply(self, data: Buffer, at: int, stop: int) -> None:
        self._read_head(data, at, stop)
        self.scores_at = self._skip(self.count * (_SCORE_BYTES + _NUMBER_BYTES))
        self.checksums_at = self.scores_at + self.count * _SCORE_BYTES
        self.starts_at = self._at
        while self._at < self.starts_at + self.starts_size:
            start = self._skip(_START_BYTES)
            self._skip(data.read(start + 4, 4))
            if data.read(start, 4) >= self.count or self._at > self.starts_at + self.starts_size:
                raise ProtocolError("malformed message: a start is for no slot, or is truncated")
        self.infos_at = self._skip(self.count * (self.info_layout.width + self.layout.width))
        self.records_at = self.infos_at + self.count * self.info_layout.width
        self.events = self.loose = self.other_infos = self.batch = None
        if self._at < stop:
            self.events, self.loose, self.other_infos = self._decode_tail(_reply_tail)
            for event in self.events or ():
                if event.at >= self.count:
                    raise ProtocolError("malformed message: an event is for no slot")
            self._check_loose(self.loose, self.layout)
            for other in self.other_infos or ():
                if other[0] >= self.count:
                    raise ProtocolError("malformed message: an info is for no slot")
        if (self.layout is NO_LAYOUT and self.loose is None) != (self.flags == SHARED):
            raise ProtocolError("malformed message: a reply has no observations, or has them twice")

    def numbers(self) -> bytes:
        return self.data.take(self.numbers_at, self.count * _NUMBER_BYTES)

    def begun(self) -> list[int]:
        """The rows in which an episode began."""
        rows, at = [], self.starts_at
        while at < self.starts_at + self.starts_size:
            rows.append(self.data.read(at, 4))
            at += _START_BYTES + self.data.read(at + 4, 4)
        return rows

    def values(self) -> Column | None:
        """The actions or the observations. Records are valid as long as the buffer's bytes."""
        return self._column(self.layout, self.records_at, self.loose)

    def infos(self) -> Column | None:
        """None if all the infos are empty."""
        column = self._column(self.info_layout, self.infos_at, None)
        if not self.other_infos:
            return column
        found = [values.EMPTY_DICT] * self.count if column is None else columns.encoded(column)
        for row, name, record in self.other_infos:
            found[row] = columns.encoded_record(other_layout(name, record), record)
        return found

    def scores(self) -> bytes:
        return self.data.take(self.scores_at, self.count * _SCORE_BYTES)

    def _read_head(self, data: Buffer, at: int, stop: int) -> None:
        self.data, self._at, self._stop = data, at, stop
        self._skip(_HEADER_BYTES)
        _, self.flags, self.count, seq, size, info_size, self.starts_size = read_head(data, at)
        if not self.count or seq > _MAX_SEQ:
            raise ProtocolError("malformed message: a frame has no rows, or too high a seq")
        self.seq = seq
        self.layout = self._read_layout(size, self.layout) if size else NO_LAYOUT
        self.info_layout = (
            self._read_layout(info_size, self.info_layout) if info_size else NO_LAYOUT
        )
        self.numbers_at = self._skip(self.count * _NUMBER_BYTES)

    def _read_layout(self, size: int, last: Layout) -> Layout:
        at = self._skip(size)
        if size == len(last.name) and self.data.matches(at, last.name):
            return last
        return layouts.named(self.data.take(at, size))

    def _skip(self, size: int) -> int:
        """Returns where these bytes begin."""
        if size > self._stop - self._at:
            raise ProtocolError("malformed message: a frame is truncated")
        self._at += size
        return self._at - size

    def _decode_tail(self, decode: Any) -> Any:
        try:
            return decode(self.data.view(self._at, self._stop - self._at))
        except MALFORMED as error:
            raise ProtocolError(f"malformed message: {error}") from None

    def _check_loose(self, loose: list[bytes] | None, layout: Layout) -> None:
        if loose is not None and (len(loose) != self.count or layout is not NO_LAYOUT):
            raise ProtocolError("malformed message: the columns differ in length")

    def _column(self, layout: Layout, at: int, loose: list[bytes] | None) -> Column | None:
        if layout is NO_LAYOUT:
            return loose
        return Packed(layout.name, self.count, self.data.view(at, self.count * layout.width))


def encoded_final(final: m.Final) -> tuple[bytes, bytes]:
    return (
        columns.encoded_record(other_layout(final[0], final[1]), final[1]),
        columns.encoded_record(other_layout(final[2], final[3]), final[3]),
    )


def decoded_record(name: bytes, record: bytes, on_repr: values.OnRepr | None) -> Any:
    layout = other_layout(name, record)
    if layout is NO_LAYOUT:
        return values.decode(record, on_repr)
    data = Buffer()
    data.append(record)
    return layout.unpack(data, 0, 1)[0]


def other_layout(name: bytes, record: bytes) -> Layout:
    layout = layouts.named(name) if name else NO_LAYOUT
    if name and len(record) != layout.width:
        raise ProtocolError("malformed message: a value does not fit its layout")
    return layout


def _are_all_shared(results: list[PackedResult]) -> bool:
    """If only some results are in shared memory, their records are copied out of it."""
    for result in results:
        if result.cell is None:
            break
    else:
        return True
    for result in results:
        result.unshare()
    return False


def _usual_info_layout(results: list[PackedResult]) -> Layout:
    """The layout of most infos, if there is one. Every row gets room for such a record."""
    usual, lead = NO_LAYOUT, 0
    for result in results:
        if not lead:
            usual = result.info_layout
        lead += 1 if result.info_layout is usual else -1
    lead = 0
    for result in results:
        lead += 1 if result.info_layout is usual else -1
    return usual if lead >= 0 and usual is not NO_LAYOUT else EMPTY_DICT


def _encoded_observations(results: list[PackedResult]) -> list[bytes]:
    return [columns.encoded_record(each.layout, each.record) for each in results]
