"""A whole shard: the supervisor, its port, and the signals that end it."""

import asyncio
import signal
import socket

from envpod.api.app import create_app
from envpod.api.episodes import Episodes
from envpod.server import serving
from envpod.settings import Settings
from envpod.supervisor.handoff import websocket_protocol
from envpod.supervisor.probes import probe_routes
from envpod.supervisor.supervisor import Supervisor
from envshard.discovery.source import http_url


async def run_shard(
    settings: Settings,
    name: str,
    listener: socket.socket,
    token: str | None,
    parent: socket.socket | None,
) -> None:
    supervisor = Supervisor(settings, name)
    loop = asyncio.get_running_loop()
    loop.add_signal_handler(signal.SIGTERM, supervisor.drain)
    loop.add_signal_handler(signal.SIGINT, supervisor.stop)
    if parent:

        def orphaned() -> None:
            loop.remove_reader(parent)
            supervisor.stop()

        loop.add_reader(parent, orphaned)

    # The JSON routes are one more client of this shard's own worker.
    episodes = Episodes(http_url(*listener.getsockname()[:2]), token, settings.idle)
    app = create_app(episodes, probe_routes(supervisor), token)
    async with serving(app, listener, websocket_protocol(supervisor, token)):
        try:
            await supervisor.run()
        finally:
            await episodes.close()
