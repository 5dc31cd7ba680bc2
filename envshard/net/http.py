"""Blocking HTTP to a shard or an API server: short requests, and the upgrade to a stream."""

import base64
import http.client
import os
import socket
import ssl
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from functools import cache
from urllib.parse import urlsplit

from envshard.net.stream import close_in_forks
from envshard.wire import STREAM_PATH, TOKEN_HEADER

TIMEOUT = 5.0
_MAX_BODY_BYTES = 2**26


class StatusError(OSError):
    def __init__(self, status: int, body: bytes) -> None:
        self.status = status
        self.body = body.decode(errors="replace")
        super().__init__(f"HTTP {status} {self.body.strip()[:300]!r}")


@dataclass(frozen=True)
class Route:
    """How to reach a server. Paths are appended to `url`."""

    url: str
    headers: Mapping[str, str] = field(default_factory=dict, repr=False)
    tls: ssl.SSLContext | None = None
    server_name: str | None = None
    proxy: str | None = None

    def get(self, path: str, timeout: float = TIMEOUT) -> bytes:
        with self.open(path, timeout) as response:
            return response.read(_MAX_BODY_BYTES)

    @contextmanager
    def open(self, path: str, timeout: float) -> Iterator[http.client.HTTPResponse]:
        with self._request(path, {}, 200, timeout) as (_, response):
            yield response

    def open_stream(self, token: str | None) -> socket.socket:
        headers = {
            "Connection": "Upgrade",
            "Upgrade": "websocket",
            "Sec-WebSocket-Version": "13",
            "Sec-WebSocket-Key": base64.b64encode(os.urandom(16)).decode(),
        }
        if token:
            headers[TOKEN_HEADER] = token
        # A shard is silent until it is greeted, so the response's buffer holds nothing more.
        with self._request(STREAM_PATH, headers, 101, TIMEOUT) as (connection, _):
            sock: socket.socket = connection.sock
            connection.sock = None
            return sock

    @contextmanager
    def _request(
        self, path: str, headers: Mapping[str, str], status: int, timeout: float
    ) -> Iterator[tuple[http.client.HTTPConnection, http.client.HTTPResponse]]:
        url = urlsplit(self.url)
        host, port = url.hostname or "", url.port or (443 if url.scheme == "https" else 80)
        if self.proxy:
            proxy = urlsplit(self.proxy)
            connection = http.client.HTTPConnection(proxy.hostname or "", proxy.port, timeout)
            connection.set_tunnel(host, port)
        else:
            connection = http.client.HTTPConnection(host, port, timeout)
        try:
            with closing(connection):
                connection.connect()
                if url.scheme == "https":
                    connection.sock = (self.tls or _default_tls()).wrap_socket(
                        connection.sock, server_hostname=self.server_name or host
                    )
                close_in_forks(connection.sock)
                all_headers = {"Host": url.netloc, **self.headers, **headers}
                connection.request("GET", url.path + path, headers=all_headers)
                with connection.getresponse() as response:
                    if response.status != status:
                        raise StatusError(response.status, response.read(4096))
                    yield connection, response
        except http.client.HTTPException as error:
            raise ConnectionError(f"broken HTTP response: {error!r}") from error


@cache
def _default_tls() -> ssl.SSLContext:
    return ssl.create_default_context()
