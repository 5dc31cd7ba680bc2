"""Compresses a shard's large messages for as long as that is seen to pay."""

import ipaddress
import socket
import struct
from contextlib import suppress
from time import thread_time_ns

from lz4.block import LZ4BlockError, compress, decompress

from envshard.errors import ProtocolError
from envshard.formats import check_size
from envshard.formats.packing import Buffer

MARK = 0xC2  # No other message begins with it.

_PIECE = struct.Struct("<II")  # A piece's size, and its compressed size.
# What a byte costs on the way: through the kernel's buffers, or over a link of 2 Gbit/s.
_NEAR_NS, _FAR_NS = 0.2, 4.0
_MAX_BACKOFF = 1024


class Compressor:
    def __init__(self, sock: socket.socket, is_relayed: bool = False) -> None:
        self._byte_ns = _FAR_NS if is_relayed else _NEAR_NS
        with suppress(OSError, ValueError, IndexError):  # Not an IP socket, or no longer connected.
            peer = sock.getpeername()[0]
            if not ipaddress.ip_address(peer).is_loopback:
                self._byte_ns = _FAR_NS
        self._backoff = self._to_skip = 0  # In messages, after a try that did not pay.

    def shrink(self, pieces: list[bytes]) -> list[bytes]:
        if self._to_skip:
            self._to_skip -= 1
            return pieces
        began, packed = thread_time_ns(), [bytes([MARK])]
        for piece in filter(len, pieces):
            small = compress(piece, store_size=False)
            packed += _PIECE.pack(len(piece), len(small)), small
        whole = b"".join(packed)
        saved = sum(map(len, pieces)) - len(whole)
        if saved * self._byte_ns > thread_time_ns() - began:
            self._backoff //= 2
        else:
            self._to_skip, self._backoff = self._backoff, min(2 * self._backoff + 1, _MAX_BACKOFF)
        return [whole] if saved > 0 else pieces


def expand(source: Buffer, at: int, stop: int, target: Buffer) -> None:
    target.resize(0)
    at += 1
    while at < stop:
        if at + _PIECE.size > stop:
            raise ProtocolError("malformed message: a compressed one is truncated")
        size, length = _PIECE.unpack(source.view(at, _PIECE.size))
        check_size(target.size + size, "a message")
        at += _PIECE.size + length
        try:
            piece = decompress(source.view(at - length, length), size) if at <= stop else b""
        except (LZ4BlockError, ValueError):
            piece = b""
        if len(piece) != size or not size:
            raise ProtocolError("malformed message: a compressed one is damaged")
        target.append(piece)
