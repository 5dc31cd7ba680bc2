"""The binary part of WebSocket framing (RFC 6455), read in place.

Written by hand because a general parser copies a large frame several times; here the socket fills
the reader's buffer and the message is decoded straight from it.
"""

import numpy as np

from envshard.errors import ProtocolError
from envshard.formats import MAX_MESSAGE_BYTES, check_size
from envshard.formats.packing import Buffer, append_websocket_header

CONTINUATION, TEXT, BINARY, CLOSE, PING, PONG = 0, 1, 2, 8, 9, 10
NORMAL_CLOSURE, POLICY_VIOLATION = (1000).to_bytes(2, "big"), (1008).to_bytes(2, "big")

KEPT_BYTES = 2**24  # A receive buffer that has grown larger than this is freed after use.

_FIRST_SIZE = 2**13
# Compiled, these are C integers.
_BINARY, _LIMIT, _KEPT_SIZE = BINARY, MAX_MESSAGE_BYTES, KEPT_BYTES


def header(opcode: int, length: int, masked: bool) -> bytes:
    append_websocket_header(target := Buffer(), opcode, length, masked)
    return target.take(0, target.size)


class FrameReader:
    """Call `make_space`, append to `input` within its capacity, then take what `next` finds."""

    def __init__(self, masked: bool) -> None:
        self.input = Buffer()
        # The message or control frame that was found. It is valid until `make_space`.
        self.opcode, self.data, self.at, self.stop = 0, self.input, 0, 0
        self._masked, self._start, self._is_final = masked, 0, True
        self._fragments: Buffer | None = None

    def make_space(self) -> int:
        if self._start == self.input.size and self.input.capacity > _KEPT_SIZE:
            self.input = self.data = Buffer()
        elif self._start == self.input.size:
            self.input.resize(0)
        elif self._start:
            self.input.drop_first(self._start)
        self._start = 0
        if self.input.size == self.input.capacity:
            # Grows with what has arrived, not with what a header claims.
            self.input.reserve(max(_FIRST_SIZE, 2 * self.input.size))
        return 0  # Compiled, an integer is the cheapest way to say that nothing was raised.

    def next(self) -> bool:
        while self._next_frame():
            if self._is_final and self.opcode == _BINARY and self._fragments is None:
                return True
            if self.opcode >= CLOSE:
                return True
            if (self.opcode == CONTINUATION) == (self._fragments is None):
                raise ProtocolError("WebSocket fragments are out of order")
            if self._fragments is None:
                self._fragments = Buffer()
            self._fragments.append_from(self.data, self.at, self.stop - self.at)
            if self._is_final:
                self.data, self._fragments = self._fragments, None
                self.opcode, self.at, self.stop = BINARY, 0, self.data.size
                return True
        return False

    def _next_frame(self) -> bool:
        input, at = self.input, self._start + 2
        if input.size < at:
            return False
        first, second = input.read(at - 2, 1), input.read(at - 1, 1)
        self._is_final, self.opcode, length = first >= 0x80, first & 0x7F, second & 0x7F
        if self.opcode != _BINARY:
            _check_rare_frame(self._is_final, self.opcode, length)
        if (second >= 0x80) != self._masked:
            raise ProtocolError("WebSocket frames are masked by the client, and only by it")
        if length >= 126:
            width = 2 if length == 126 else 8
            if input.size < at + width:
                return False
            length, at = _read_length(input, at, width), at + width
        if length > _LIMIT:
            check_size(length, "a message")
        if self._fragments is not None and self.opcode < CLOSE:
            check_size(length + self._fragments.size, "a message")
        if self._masked:
            at += 4
        if input.size < at + length:
            return False
        self.data, self.at, self.stop = input, at, at + length
        self._start = self.stop
        if self._masked and input.read(at - 4, 4):
            _unmask(input.view(at, length), input.take(at - 4, 4))
        return True


def _read_length(source: Buffer, at: int, width: int) -> int:
    number = 0
    for each in range(width):
        number = number << 8 | source.read(at + each, 1)
    return number


def _unmask(payload: memoryview, mask: bytes) -> None:
    data = np.frombuffer(payload, np.uint8)
    data ^= np.frombuffer(mask * (len(payload) // 4 + 1), np.uint8, len(payload))


def _check_rare_frame(final: bool, opcode: int, length: int) -> None:
    if opcode == TEXT:
        raise ProtocolError("the stream takes binary messages, not text")
    if opcode not in (CONTINUATION, CLOSE, PING, PONG):
        raise ProtocolError(f"unknown WebSocket opcode or extension bits: {opcode:#x}")
    if opcode >= CLOSE and (not final or length > 125):
        raise ProtocolError("a WebSocket control frame is fragmented or too long")
