"""One end of an open stream: a non-blocking socket that carries whole messages."""

import os
import socket
import ssl
import weakref
from collections import deque
from contextlib import suppress
from itertools import islice
from time import monotonic

from envshard.errors import UsageError
from envshard.formats.packing import Buffer, append_websocket_header
from envshard.net import compression
from envshard.net.calls import NO_SIGNAL, WOULD_BLOCK, receive, send
from envshard.protocol import websocket
from envshard.protocol.frames import Message
from envshard.protocol.websocket import BINARY, header

IS_UNIX = hasattr(os, "register_at_fork")

_JOINED_BYTES = 2**16  # Up to here, a copy costs less than a second write.
_MAX_PIECES, _COMPRESSED = 64, compression.MARK
_TLS_RECORD_BYTES = 2**14
_KEEPALIVE = {"TCP_KEEPIDLE": 10, "TCP_KEEPALIVE": 10, "TCP_KEEPINTVL": 5, "TCP_KEEPCNT": 3}
_RETRIES_UNTIL_GONE = 7  # About 25 s of Linux's doubling retransmission timer.

_private_sockets: "weakref.WeakSet[socket.socket]" = weakref.WeakSet()


def require_unix(what: str) -> None:
    if not IS_UNIX:
        raise UsageError(
            f"{what} needs Linux or macOS; here, only envshard.connect to remote shards works"
        )


def close_in_forks(sock: socket.socket) -> socket.socket:
    """A forked child that kept the socket open would hide this process's death from its peer."""
    _private_sockets.add(sock)
    return sock


def _close_private_sockets() -> None:
    for sock in list(_private_sockets):
        with suppress(OSError):
            os.close(sock.detach())


if IS_UNIX:
    os.register_at_fork(after_in_child=_close_private_sockets)


def keep_alive(sock: socket.socket) -> None:
    with suppress(OSError):  # The peer may be gone already; the first read will tell.
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for name, value in _KEEPALIVE.items():
            if hasattr(socket, name):
                sock.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)


def has_peer_vanished(sock: socket.socket) -> bool:
    """Keepalive pauses while data is unacknowledged, and TCP would then try for 15 minutes.

    TCP_USER_TIMEOUT is no cure, because it also ends a live peer that has only stopped reading.
    """
    if not hasattr(socket, "TCP_INFO") or sock.family == socket.AF_UNIX:
        return False
    _, _, retransmits, probes = sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 4)
    return max(retransmits, probes) >= _RETRIES_UNTIL_GONE


class Stream:
    def __init__(self, sock: socket.socket, *, client: bool, is_relayed: bool = False) -> None:
        self.socket = close_in_forks(sock)
        self.unsent = 0
        self.said_goodbye = False
        self._client = client
        self._tls = sock if isinstance(sock, ssl.SSLSocket) else None
        self.fd = -1 if self._tls else sock.fileno()
        self.reader = websocket.FrameReader(masked=not client)
        self._joined, self._expanded = Buffer(), Buffer()
        self._compressor = None if client else compression.Compressor(sock, is_relayed)
        self._output: deque[bytes | memoryview] = deque()
        sock.setblocking(False)
        keep_alive(sock)

    def send(self, messages: list[Message]) -> int:
        """Small messages share one write."""
        joined = self._joined
        joined.resize(0)
        for message in messages:
            if isinstance(message, Buffer):
                frame = message
                if frame.size <= _JOINED_BYTES:
                    append_websocket_header(joined, BINARY, frame.size, self._client)
                    joined.append_from(frame, 0, frame.size)
                    continue
                message = [frame.take(0, frame.size)]
            if self._compressor is not None and sum(map(len, message)) > _JOINED_BYTES:
                message = self._compressor.shrink(message)
            append_websocket_header(joined, BINARY, sum(map(len, message)), self._client)
            self._queue([joined.take(0, joined.size), *message])
            joined.resize(0)
        sent = send(self.socket, self.fd, joined) if joined.size and not self.unsent else 0
        if sent < joined.size:
            self._queue([joined.take(sent, joined.size - sent)])
        if self.unsent:
            self.flush()
        return 0  # Compiled, an integer is the cheapest way to say that nothing was raised.

    def send_control(self, opcode: int, payload: bytes) -> None:
        self._queue([header(opcode, len(payload), self._client) + payload])
        self.flush()

    def flush(self) -> None:
        """Write what the socket takes now. A broken socket is for `fill` to report."""
        output = self._output
        try:
            while output:
                if self._tls or not IS_UNIX:  # Neither has `sendmsg`.
                    sent = self.socket.send(output[0])
                else:
                    sent = self.socket.sendmsg(islice(output, _MAX_PIECES), (), NO_SIGNAL)
                self.unsent -= sent
                while output and sent >= len(output[0]):
                    sent -= len(output.popleft())
                if sent:
                    output[0] = memoryview(output[0])[sent:]
        except WOULD_BLOCK:
            pass
        except OSError:
            output.clear()
            self.unsent = 0

    def fill(self) -> bool:
        """Reads what has arrived. Returns whether there may be more that no poller would report.

        Raises OSError at the end of the stream.
        """
        self.reader.make_space()
        if not (count := receive(self.socket, self.fd, self.reader.input)):
            raise ConnectionResetError("the connection was closed")
        # TLS gives one record at a time, and a full one is seldom a message's last.
        return self._tls is not None and (count == _TLS_RECORD_BYTES or self._tls.pending() > 0)

    def next(self) -> bool:
        """Returns whether the `reader` now has another message."""
        while self.reader.next():
            if self.reader.opcode == BINARY:
                if self._client:
                    self._expand(self.reader)
                return True
            self._on_control()
        return False

    def close(self) -> None:
        self.fd = -1  # Another socket may get the number.
        self.socket.close()

    def await_goodbye(self, deadline: float) -> None:
        """Closing with unread data would reset the connection, and might lose our own goodbye."""
        self.fd = -1
        with suppress(OSError), self.socket:
            while (left := deadline - monotonic()) > 0:
                self.socket.settimeout(left)
                self.flush()
                if not self.socket.recv(2**16):
                    break

    def _expand(self, reader: websocket.FrameReader) -> None:
        if reader.at < reader.stop and reader.data.read(reader.at, 1) == _COMPRESSED:
            compression.expand(reader.data, reader.at, reader.stop, expanded := self._expanded)
            reader.data, reader.at, reader.stop = expanded, 0, expanded.size
            if expanded.size > websocket.KEPT_BYTES:
                self._expanded = Buffer()

    def _on_control(self) -> None:
        reader = self.reader
        payload = reader.data.take(reader.at, reader.stop - reader.at)
        if reader.opcode == websocket.PING:
            self.send_control(websocket.PONG, payload)
        elif reader.opcode == websocket.CLOSE:
            self.said_goodbye = payload[:2] == websocket.NORMAL_CLOSURE
            self.send_control(websocket.CLOSE, payload[:2])
            raise ConnectionResetError("the stream was closed")

    def _queue(self, pieces: list[bytes]) -> None:
        self._output += filter(len, pieces)
        self.unsent += sum(map(len, pieces))
