"""Uvicorn on a socket that is open already, with signals left to the caller."""

import asyncio
import logging
import socket
from collections.abc import AsyncIterator, Collection
from contextlib import AbstractContextManager, asynccontextmanager, nullcontext
from typing import Any

import h11
import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.h11_impl import H11Protocol

from envpod.api.guard import MAX_BODY_BYTES
from envpod.tls import Certificate, either_way

log = logging.getLogger("envpod")


REQUEST_SECONDS = 60.0
MAX_CONNECTIONS = 16384


class _Connection(H11Protocol):
    """Limits a request's time and the number of connections, which uvicorn does not."""

    _timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self._time_the_request()
        if len(self.connections) > MAX_CONNECTIONS:
            log.warning("refused a connection, at the limit of %d", MAX_CONNECTIONS)
            transport.abort()

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        self._time_the_request()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        if self._timer:
            self._timer.cancel()

    def _time_the_request(self) -> None:
        is_unfinished = self.conn.their_state in (h11.IDLE, h11.SEND_BODY)
        if is_unfinished and self.transport.get_protocol() is self:  # Not once it is a WebSocket.
            self._timer = self._timer or self.loop.call_later(REQUEST_SECONDS, self.transport.abort)
        elif self._timer:
            self._timer.cancel()
            self._timer = None


class _Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config) -> None:
        super().__init__(config)
        self.done = asyncio.Event()

    async def main_loop(self) -> None:
        """Uvicorn's loop wakes ten times a second, which adds up over many shards on a host."""
        await self.done.wait()

    def capture_signals(self) -> AbstractContextManager[None]:  # type: ignore[override]
        return nullcontext()


@asynccontextmanager
async def serving(
    app: ASGIApp,
    listener: socket.socket,
    certificate: Certificate | None = None,
    ws: Any = "websockets-sansio",
) -> AsyncIterator[Collection[object]]:
    """Gives a live view of the open connections."""
    config = uvicorn.Config(
        app,
        interface="asgi3",
        http=either_way(_Connection, certificate) if certificate else _Connection,
        proxy_headers=False,
        ws=ws,
        ws_max_size=MAX_BODY_BYTES,
        ws_ping_interval=None,  # A trainer that is busy generating does not answer pings.
        ws_per_message_deflate=False,
        lifespan="off",
        log_config=None,
        access_log=False,
        timeout_keep_alive=75,
        timeout_graceful_shutdown=1,
    )
    server = _Server(config)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    log.info("listening on %s port %d", *listener.getsockname()[:2])
    task = asyncio.create_task(server.serve([listener]))
    try:
        yield server.server_state.connections
    finally:
        server.done.set()
        await task
