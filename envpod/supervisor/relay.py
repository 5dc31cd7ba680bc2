"""Carries a stream between its TLS connection and the worker, which cannot take TLS over."""

import asyncio
import socket
from typing import Any

from envshard.net.stream import has_peer_vanished, keep_alive

_LOOK_SECONDS = 1.0
_BUFFER_BYTES = 2**21  # A reply of many frames then takes few turns.

_tasks: set[asyncio.Task[Any]] = set()


class _End(asyncio.Protocol):
    """Writes what arrives to the other end, and stops reading while that end's buffer is full."""

    transport: Any
    other: "_End"

    def connection_made(self, transport: Any) -> None:
        self.transport = transport

    def data_received(self, data: bytes) -> None:
        self.other.transport.write(data)

    def pause_writing(self) -> None:
        self.other.transport.pause_reading()

    def resume_writing(self) -> None:
        self.other.transport.resume_reading()

    def connection_lost(self, error: Exception | None) -> None:
        self.other.transport.close()


def relay(transport: Any) -> socket.socket:
    """Returns the worker's end."""
    ours, theirs = socket.socketpair()
    theirs.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _BUFFER_BYTES)
    transport.pause_reading()
    _tasks.add(task := asyncio.create_task(_run(transport, ours)))
    task.add_done_callback(_tasks.discard)
    return theirs


async def _run(transport: Any, ours: socket.socket) -> None:
    outer, inner = _End(), _End()
    outer.transport, outer.other, inner.other = transport, inner, outer
    await asyncio.get_running_loop().connect_accepted_socket(lambda: inner, ours)
    if not transport.is_closing() and (sock := transport.get_extra_info("socket")):
        keep_alive(sock)
        transport.set_protocol(outer)
        transport.resume_reading()
        while sock.fileno() >= 0 and not has_peer_vanished(sock):
            await asyncio.sleep(_LOOK_SECONDS)
        transport.abort()
    inner.transport.close()
