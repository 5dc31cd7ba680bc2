"""Uvicorn on a socket that is open already, with signals left to the caller."""

import asyncio
import logging
import socket
from collections.abc import AsyncIterator
from contextlib import AbstractContextManager, asynccontextmanager, nullcontext
from typing import Any

import uvicorn
from fastapi import FastAPI

from envpod.api.guard import MAX_BODY_BYTES

log = logging.getLogger("envpod")


class _Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config) -> None:
        super().__init__(config)
        self.done = asyncio.Event()

    async def main_loop(self) -> None:
        """Uvicorn's own wakes ten times a second, which adds up over many shards on one host."""
        await self.done.wait()

    def capture_signals(self) -> AbstractContextManager[None]:  # type: ignore[override]
        return nullcontext()


@asynccontextmanager
async def serving(
    app: FastAPI, listener: socket.socket, ws: Any = "websockets-sansio"
) -> AsyncIterator[None]:
    config = uvicorn.Config(
        app,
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
        yield
    finally:
        server.done.set()
        await task
