"""Passes a client's WebSocket on to another gateway."""

import asyncio
from contextlib import suppress

from starlette.websockets import WebSocket, WebSocketDisconnect
from websockets.asyncio import client
from websockets.exceptions import WebSocketException

from envpod.api import relay
from envshard.net.trust import Trust
from envshard.protocol import TOKEN_HEADER

_CONNECT_SECONDS = 3.0


async def connect(
    url: str, target: str, token: str | None, headers: relay.Headers, trust: Trust | None
) -> client.ClientConnection | None:
    """None if it is refused."""
    own = {name.decode(): value.decode() for name, value in headers}
    with suppress(OSError, WebSocketException):
        return await client.connect(
            f"{'wss' if trust else 'ws'}://{url.partition('://')[2]}{target}",
            additional_headers=own | ({TOKEN_HEADER: token} if token else {}),
            proxy=None,
            open_timeout=_CONNECT_SECONDS,
            ping_interval=None,
            max_size=None,
            **relay.tls_arguments(trust),
        )
    return None


async def join(near: WebSocket, far: client.ClientConnection) -> None:
    """Until either side leaves."""

    async def pass_requests() -> None:
        with suppress(WebSocketException):
            while (received := await near.receive())["type"] == "websocket.receive":
                await far.send(received.get("bytes") or received.get("text") or "")
        await far.close()

    async with far:
        await near.accept()
        passing = asyncio.create_task(pass_requests())
        with suppress(WebSocketException, WebSocketDisconnect, RuntimeError):
            async for reply in far:
                await near.send_text(str(reply))
        passing.cancel()
        with suppress(WebSocketDisconnect, RuntimeError):  # The client has left already.
            await near.close()
