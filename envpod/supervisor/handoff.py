"""Passes each stream's socket to the worker, which is twice as fast as relaying its bytes."""

import asyncio
from http import HTTPStatus
from typing import Any

from uvicorn.protocols.websockets.websockets_sansio_impl import WebSocketsSansIOProtocol
from websockets.http11 import Request, Response
from websockets.server import ServerProtocol

from envpod import auth
from envpod.supervisor.relay import relay
from envpod.supervisor.supervisor import Supervisor
from envshard.protocol import STREAM_PATH

MAX_CONNECTIONS = 8192


def websocket_protocol(
    supervisor: Supervisor, tokens: auth.Tokens, needs_tls: bool
) -> type[asyncio.Protocol]:
    """The class for uvicorn's `ws=`. Uvicorn gives it each upgrade request in one piece."""

    class Upgrade(asyncio.Protocol):
        def __init__(self, **uvicorn_arguments: Any) -> None:
            self._arguments = uvicorn_arguments

        def connection_made(self, transport: Any) -> None:
            self._transport = transport

        def data_received(self, data: bytes) -> None:
            transport = self._transport
            handshake = ServerProtocol()
            handshake.receive_data(data)
            request = next(iter(handshake.events_received()), None)
            if not isinstance(request, Request) or request.path.partition("?")[0] != STREAM_PATH:
                ordinary = WebSocketsSansIOProtocol(**self._arguments)
                ordinary.connection_made(transport)
                transport.set_protocol(ordinary)
                ordinary.data_received(data)
                return
            has_tls = transport.get_extra_info("ssl_object") is not None
            peer = transport.get_extra_info("peername")
            if needs_tls and not has_tls:
                response = handshake.reject(HTTPStatus.FORBIDDEN, auth.NEEDS_TLS)
            else:
                response = _answer(handshake, request, supervisor, tokens, peer)
            transport.write(response.serialize())
            if response.status_code != HTTPStatus.SWITCHING_PROTOCOLS:
                transport.close()
            elif has_tls:
                supervisor.hand_over(relay(transport), is_relayed=True)
            else:
                supervisor.hand_over(transport.get_extra_info("socket").dup())
                transport.close()

    return Upgrade


def _answer(
    handshake: ServerProtocol,
    request: Request,
    supervisor: Supervisor,
    tokens: auth.Tokens,
    peer: Any,
) -> Response:
    if not auth.is_authorized(request.headers.raw_items(), tokens, peer and peer[0]):
        return handshake.reject(HTTPStatus.UNAUTHORIZED, auth.REFUSAL)
    if not supervisor.serving:
        return handshake.reject(HTTPStatus.SERVICE_UNAVAILABLE, "the worker is starting")
    if supervisor.connections >= MAX_CONNECTIONS:
        message = f"the shard is at its limit of {MAX_CONNECTIONS} connections"
        return handshake.reject(HTTPStatus.TOO_MANY_REQUESTS, message)
    return handshake.accept(request)
