"""One HTTP request to another `envpod`, without blocking the loop."""

import asyncio
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

import h11

from envshard.net.trust import Trust
from envshard.protocol import TOKEN_HEADER

Headers = Sequence[tuple[bytes, bytes]]

_CONNECT_SECONDS, _CONNECT_SLICES = 2.0, 10
_PASSED_ON = b"content-type", b"idempotency-key", b"retry-after"


class NotThere(OSError):
    """Nothing was sent, since nobody took the connection."""


@dataclass(frozen=True)
class Message:
    """A request, whose `start` is its method and target, or a response, with its status there."""

    start: tuple[bytes, bytes] | int
    headers: Headers = ()
    body: bytes = b""


def end_to_end(headers: Headers) -> Headers:
    return [(name, value) for name, value in headers if name in _PASSED_ON]


def tls_arguments(trust: Trust | None) -> dict[str, Any]:
    """For asyncio's and websockets' connections."""
    if trust is None:
        return {}
    return {"ssl": trust.context()} | (
        {"server_hostname": trust.server_name} if trust.server_name else {}
    )


async def exchange(
    url: str, token: str | None, request: Message, trust: Trust | None = None
) -> Message:
    """Raises OSError if the connection breaks."""
    assert isinstance(request.start, tuple)
    address, (method, target) = urlsplit(url), request.start
    try:
        reader, writer = await _connect(address.hostname, address.port, trust)
    except OSError as error:
        raise NotThere(f"{url}: {error!r}") from None

    own = {"Host": address.netloc, "Content-Length": str(len(request.body)), "Connection": "close"}
    own |= {TOKEN_HEADER: token} if token else {}
    headers = [*request.headers, *((name.encode(), value.encode()) for name, value in own.items())]
    connection = h11.Connection(h11.CLIENT)
    with closing(writer):
        head = h11.Request(method=method, target=target, headers=headers)
        for event in (head, h11.Data(request.body), h11.EndOfMessage()):
            writer.write(connection.send(event) or b"")
        try:
            return await _read_response(connection, reader)
        except h11.ProtocolError as error:
            raise ConnectionError(f"{url} broke off its response: {error}") from None


async def _connect(
    host: str | None, port: int | None, trust: Trust | None
) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
    """It waits in slices, so that a stall of this process does not pass for the peer's silence."""
    connecting = asyncio.create_task(asyncio.open_connection(host, port, **tls_arguments(trust)))
    try:
        for _ in range(_CONNECT_SLICES):
            if (await asyncio.wait([connecting], timeout=_CONNECT_SECONDS / _CONNECT_SLICES))[0]:
                return connecting.result()
        raise TimeoutError
    finally:
        connecting.cancel()


async def _read_response(connection: h11.Connection, reader: asyncio.StreamReader) -> Message:
    status, body = 0, bytearray()
    headers: Headers = ()
    while not isinstance(event := connection.next_event(), h11.EndOfMessage):
        if event is h11.NEED_DATA:
            connection.receive_data(await reader.read(2**16))
        elif isinstance(event, h11.Response):
            status, headers = event.status_code, end_to_end(event.headers)
        elif isinstance(event, h11.Data):
            body += event.data
    return Message(status, headers, bytes(body))
