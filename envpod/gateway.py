"""The JSON routes over a whole set of shards, at one address."""

import asyncio
import logging
import signal
import socket

from fastapi import APIRouter, Response

from envpod.api.app import create_app
from envpod.api.episodes import Episodes
from envpod.server import serving
from envshard.errors import Unavailable

log = logging.getLogger("envpod")


async def run_gateway(target: str, listener: socket.socket, token: str | None, idle: float) -> None:
    episodes = Episodes(target, token, idle)
    running = asyncio.create_task(_keep_connected(episodes))
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, running.cancel)
    async with serving(create_app(episodes, _probe_routes(episodes), token), listener):
        await asyncio.wait([running])
        await episodes.close()
    if not running.cancelled():
        running.result()


async def _keep_connected(episodes: Episodes) -> None:
    """A set may have no ready shard for a long time. A wrong target or token ends the gateway."""
    while True:
        try:
            await episodes.pool()
        except Unavailable as error:
            log.warning("%s", error)
        await asyncio.sleep(1)


def _probe_routes(episodes: Episodes) -> APIRouter:
    router = APIRouter(include_in_schema=False)

    @router.get("/healthz")
    async def healthz() -> dict[str, str]:
        return {"status": "ok"}

    @router.get("/readyz")
    async def readyz() -> Response:
        return Response("ready\n") if episodes.connected else Response("no shard yet\n", 503)

    return router
