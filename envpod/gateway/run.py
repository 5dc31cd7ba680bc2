"""A gateway's life: it connects, serves, and on SIGTERM hands over to its successor."""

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
from envpod.gateway.forwarding import Forwarding, Traffic
from envpod.gateway.peers import Peers
from envpod.gateway.probes import probe_routes
from envpod.server import serving
from envpod.tls import Certificate
from envshard.errors import Unavailable
from envshard.protocol import GATEWAY_NAME
from envshard.targets.parsing import parse_target

log = logging.getLogger("envpod")

_ROUTING_SECONDS = 5.0  # From a gateway's being ready until its Service has surely turned to it.
_QUIET_SECONDS = 2.0
_RETRY_SECONDS = 30.0  # For this long, it stays to answer an episode's last step again.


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
    token = tokens[-1] if tokens else None  # During a rotation, the second is the one that stays.
    name = GATEWAY_NAME + socket.gethostname()
    episodes = Episodes(
        settings.target, token, settings.idle, name, settings.wait_for_shards, settings.ca
    )
    traffic = Traffic()

    def is_ready() -> bool:
        return peers.has_greeted and (episodes.connected or settings.wait_for_shards > 0)

    port = listener.getsockname()[1]
    # Gateways with TLS have their shards' certificate, so they know each other by it.
    trust = parse_target(settings.target, token, settings.ca).trust if certificate else None
    if certificate and settings.peers and not trust:
        raise ValueError("with --tls and --peers, pass --ca and a dns:// or https:// target")
    peers = Peers(
        settings.peers, tokens, port, lambda: is_ready() and not traffic.is_draining, trust
    )
    routes = create_app(episodes)
    routes.include_router(probe_routes(episodes, traffic, is_ready))
    routes.include_router(peers.routes())
    app = Guard(Forwarding(routes, episodes, peers, traffic), tokens, needs_tls=bool(certificate))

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
            traffic.is_draining = True
            with suppress(TimeoutError):
                async with asyncio.timeout(settings.drain):
                    await _until_unneeded(episodes, peers, traffic, connections)
            connecting.cancel()

        others = [asyncio.create_task(each) for each in (peers.run(), drain())]
        await asyncio.wait([connecting])
        for task in others:
            task.cancel()
        await episodes.close()
    if not connecting.cancelled():
        connecting.result()


async def _until_unneeded(
    episodes: Episodes, peers: Peers, traffic: Traffic, connections: Collection[object]
) -> None:
    began = monotonic()
    while True:
        is_quiet = monotonic() > max(began, traffic.last_from_a_client) + _QUIET_SECONDS
        is_replaced = peers.successor_seconds > _ROUTING_SECONDS or not peers.may_be_replaced
        is_needed = episodes.live_count or connections or episodes.may_be_retried(_RETRY_SECONDS)
        if is_quiet and is_replaced and not is_needed:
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
