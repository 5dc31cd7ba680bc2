"""A gateway's life: it connects, serves, and on SIGTERM stays until it is not needed."""

import asyncio
import logging
import signal
import socket
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from time import monotonic

from envpod.api.app import create_app
from envpod.api.episodes import Episodes
from envpod.api.guard import Guard
from envpod.auth import Tokens
from envpod.gateway import successor
from envpod.gateway.episodes import GatewayEpisodes
from envpod.gateway.probes import probe_routes
from envpod.gateway.traffic import Traffic
from envpod.server import serving
from envpod.tls import Certificate
from envshard.errors import Unavailable
from envshard.protocol import GATEWAY_NAME
from envshard.targets.parsing import parse_target

log = logging.getLogger("envpod")

_ROUTING_SECONDS = 5.0  # How long a Service may take to route to a gateway that has become ready.
_QUIET_SECONDS = 2.0


@dataclass(frozen=True)
class GatewaySettings:
    target: str
    idle: float
    drain: float
    peers: str | None
    wait_for_shards: float
    ca: Path | None = None


async def run_gateway(
    settings: GatewaySettings,
    listener: socket.socket,
    tokens: Tokens,
    certificate: Certificate | None,
) -> None:
    token = tokens[-1] if tokens else None  # In a rotation, the second token is the new one.
    name = GATEWAY_NAME + socket.gethostname()
    episodes = GatewayEpisodes(
        settings.target, token, settings.idle, name, settings.wait_for_shards, settings.ca
    )
    if settings.peers:
        parse_target(settings.peers)  # A bad --peers should fail now, and not at the drain.

    def is_ready() -> bool:
        return episodes.connected or settings.wait_for_shards > 0

    routes = create_app(episodes)
    traffic = Traffic(routes)
    routes.include_router(probe_routes(episodes, traffic, is_ready))
    app = Guard(traffic, tokens, needs_tls=bool(certificate and certificate.is_demanded))

    terminated = asyncio.Event()
    connecting = asyncio.create_task(
        _keep_connected(episodes, quietly=settings.wait_for_shards > 0)
    )
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, terminated.set)
    asyncio.get_running_loop().add_signal_handler(signal.SIGINT, connecting.cancel)
    async with serving(app, listener, certificate) as connections:

        async def drain() -> None:
            await terminated.wait()
            log.info("draining: %d episodes are under way", episodes.live_count)
            traffic.is_draining, episodes.takes_orphans = True, False
            with suppress(TimeoutError):
                async with asyncio.timeout(settings.drain):
                    await _until_unneeded(episodes, settings.peers, traffic, connections)
            connecting.cancel()

        draining = asyncio.create_task(drain())
        await asyncio.wait([connecting])
        draining.cancel()
        await episodes.close()
    if not connecting.cancelled():
        connecting.result()


async def _until_unneeded(
    episodes: Episodes, peers: str | None, traffic: Traffic, connections: Collection[object]
) -> None:
    """With no `peers`, the gateway knows of no successor, so it also waits for its episodes."""
    if peers and await successor.wait_for(peers):
        await asyncio.sleep(_ROUTING_SECONDS)
    began = monotonic()
    while True:
        is_quiet = monotonic() > max(began, traffic.last_from_a_client) + _QUIET_SECONDS
        if is_quiet and not (connections or (episodes.live_count and not peers)):
            return
        await asyncio.sleep(0.1)


async def _keep_connected(episodes: Episodes, quietly: bool) -> None:
    """A set may have no ready shard for a long time. A wrong target or token ends the gateway."""
    while True:
        try:
            await episodes.connect()
        except Unavailable as error:
            log.log(logging.DEBUG if quietly else logging.WARNING, "%s", error)
        await asyncio.sleep(1)
