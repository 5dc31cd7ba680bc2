"""Blocking HTTP to a shard or an API server: short requests, and the upgrade to a stream."""

import base64
import hashlib
import http.client
import os
import socket
import ssl
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from functools import cache
from urllib.parse import urlsplit

from envshard.net.proxies import Proxy
from envshard.net.stream import close_in_forks
from envshard.protocol import STREAM_PATH, TOKEN_HEADER

TIMEOUT = 5.0
_MAX_BODY_BYTES = 2**26
_WEBSOCKET_GUID = "258EAFA5-E914-47DA-95CA-C5AB0DC85B11"  # From RFC 6455.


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
    proxy: Proxy | None = None

    def get(self, path: str, timeout: float = TIMEOUT) -> bytes:
        return self.send("GET", path, {}, None, timeout)

    def send(
        self,
        method: str,
        path: str,
        headers: Mapping[str, str],
        body: bytes | None = None,
        timeout: float = TIMEOUT,
    ) -> bytes:
        with self._request(method, path, headers, body, timeout) as (_, response):
            content = response.read(_MAX_BODY_BYTES)
            # http.client says nothing of a connection that ends within the headers or the body.
            if response.length or (response.length is None and not content):
                raise ConnectionError("the response was cut off")
            return content

    @contextmanager
    def open(self, path: str, timeout: float | None) -> Iterator[http.client.HTTPResponse]:
        with self._request("GET", path, {}, None, timeout) as (_, response):
            yield response

    def open_stream(self, token: str | None) -> socket.socket:
        key = base64.b64encode(os.urandom(16)).decode()
        headers = {
            "Connection": "Upgrade",
            "Upgrade": "websocket",
            "Sec-WebSocket-Version": "13",
            "Sec-WebSocket-Key": key,
        }
        if token:
            headers[TOKEN_HEADER] = token
        digest = hashlib.sha1((key + _WEBSOCKET_GUID).encode(), usedforsecurity=False).digest()
        # A shard is silent until it is greeted, so the response's buffer holds nothing more.
        with self._request("GET", STREAM_PATH, headers, None, TIMEOUT) as (connection, response):
            if response.getheader("Sec-WebSocket-Accept") != base64.b64encode(digest).decode():
                raise ConnectionError("its answer has a wrong Sec-WebSocket-Accept")
            sock: socket.socket = connection.sock
            connection.sock = None
            return sock

    @contextmanager
    def _request(
        self,
        method: str,
        path: str,
        headers: Mapping[str, str],
        body: bytes | None,
        timeout: float | None,
    ) -> Iterator[tuple[http.client.HTTPConnection, http.client.HTTPResponse]]:
        url = urlsplit(self.url)
        host, port = url.hostname or "", url.port or (443 if url.scheme == "https" else 80)
        if self.proxy:
            connection = http.client.HTTPConnection(self.proxy.host, self.proxy.port, timeout)
            connection.set_tunnel(host, port, self.proxy.headers)
        else:
            connection = http.client.HTTPConnection(host, port, timeout)
        successes = (101,) if "Upgrade" in headers else range(200, 300)
        try:
            with closing(connection):
                connection.connect()
                if url.scheme == "https":
                    connection.sock = (self.tls or _default_tls()).wrap_socket(
                        connection.sock, server_hostname=self.server_name or host
                    )
                close_in_forks(connection.sock)
                all_headers = {"Host": url.netloc, **self.headers, **headers}
                connection.request(method, url.path + path, body, all_headers)
                with connection.getresponse() as response:
                    if response.status not in successes:
                        raise StatusError(response.status, response.read(4096))
                    yield connection, response
        except http.client.HTTPException as error:
            raise ConnectionError(f"broken HTTP response: {error!r}") from error


@cache
def _default_tls() -> ssl.SSLContext:
    return ssl.create_default_context()
