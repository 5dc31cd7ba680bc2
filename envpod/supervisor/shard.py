"""A whole shard: the supervisor, its port, and the signals that end it."""

import asyncio
import os
import signal
import socket
from contextlib import AsyncExitStack
from functools import cache

from starlette.routing import Router
from starlette.types import ASGIApp, Receive, Scope, Send

from envpod.api.episodes import Episodes
from envpod.api.guard import Guard
from envpod.api.siblings import Siblings
from envpod.auth import Tokens
from envpod.server import serving
from envpod.settings import Settings
from envpod.supervisor.handoff import websocket_protocol
from envpod.supervisor.probes import probe_routes
from envpod.supervisor.supervisor import Supervisor
from envpod.tls import Certificate
from envshard.protocol import HTTP_NAME
from envshard.targets.source import http_url


async def run_shard(
    settings: Settings,
    listener: socket.socket,
    tokens: Tokens,
    parent: socket.socket | None,
    siblings: list[str],
    certificate: Certificate | None,
) -> None:
    supervisor = Supervisor(settings)
    loop = asyncio.get_running_loop()
    loop.add_signal_handler(signal.SIGTERM, supervisor.drain)
    loop.add_signal_handler(signal.SIGINT, supervisor.stop)
    if parent:

        def hear_parent() -> None:
            """The parent sends nothing but sockets, one for each of its streams."""
            try:
                order, fds, _, _ = socket.recv_fds(parent, 1, 1)
            except ConnectionError:
                order, fds = b"", []
            if not order:
                loop.remove_reader(parent)
                supervisor.stop()
            elif fds and supervisor.serving:
                os.set_inheritable(fds[0], False)
                supervisor.hand_over(socket.socket(fileno=fds[0]))
            elif fds:
                os.close(fds[0])

        loop.add_reader(parent, hear_parent)

    # The JSON routes are one more client of this shard's own worker. That client stays in the pod
    # and needs no TLS, so where TLS is demanded the client gets a plain listener of its own.
    is_demanded = certificate and certificate.is_demanded
    inner = socket.create_server(("127.0.0.1", 0)) if is_demanded else listener
    url, token = http_url(*inner.getsockname()[:2]), tokens[0] if tokens else None
    episodes = Episodes(url, token, settings.idle, HTTP_NAME)
    others = Siblings([each for each in siblings if each != url], token)
    json_routes = _json_routes(episodes, others)
    listeners = [(listener, certificate)]
    if inner is not listener:
        listeners.insert(0, (inner, None))
    async with AsyncExitStack() as stack:
        for sock, own in listeners:
            needs_tls = own is not None and own.is_demanded
            routes = Router(probe_routes(supervisor, own), default=json_routes)
            app = Guard(routes, tokens, needs_tls)
            upgrade = websocket_protocol(supervisor, tokens, needs_tls)
            await stack.enter_async_context(serving(app, sock, own, upgrade))
        stack.push_async_callback(episodes.close)
        await supervisor.run()


def _json_routes(episodes: Episodes, siblings: Siblings) -> ASGIApp:
    """Loads the routes at their first request: FastAPI would be a third of a shard's start."""

    @cache
    def load() -> ASGIApp:
        from envpod.api.app import create_app

        return create_app(episodes, siblings)

    async def app(scope: Scope, receive: Receive, send: Send) -> None:
        await load()(scope, receive, send)

    return app
