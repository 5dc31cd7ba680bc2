"""What every kind of target provides."""

import os
import socket
import threading
from collections.abc import Callable
from http import HTTPStatus

import msgspec

from envshard.core.link import Endpoint
from envshard.errors import AuthError, EnvShardError
from envshard.net.http import Route, StatusError
from envshard.wire.messages import Health

Publish = Callable[[list[Endpoint]], None]
Fail = Callable[[EnvShardError], None]


class Source:
    """Lists shards and reaches them. All but `start` and `close` may block."""

    def __init__(self, name: str, token: str | None) -> None:
        if token and not (token.isascii() and token.isprintable()):
            raise ValueError("the token must be printable ASCII, with no line break at its end")
        self.token = token
        self.trouble: str | None = None  # Why the list may be wrong or empty.
        self._name = name
        self._closed = threading.Event()

    def __str__(self) -> str:
        return self._name

    def start(self, publish: Publish, fail: Fail) -> None:
        def run() -> None:
            try:
                self.watch(publish)
            except EnvShardError as error:
                fail(error)

        threading.Thread(target=run, name="envshard-discovery", daemon=True).start()

    def watch(self, publish: Publish) -> None:
        """Publish the whole list at each change, until closed. Raise if there will never be one."""
        raise NotImplementedError

    def close(self) -> None:
        self._closed.set()

    def route(self, endpoint: Endpoint) -> Route:
        return Route(endpoint.url)

    def probe(self, endpoint: Endpoint) -> Health:
        """Raises ConnectionRefusedError if the shard is certainly gone."""
        return msgspec.json.decode(self.route(endpoint).get("/healthz"), type=Health)

    def dial(self, endpoint: Endpoint) -> socket.socket:
        try:
            return self.route(endpoint).open_stream(self.token)
        except StatusError as error:
            if error.status != HTTPStatus.UNAUTHORIZED:
                raise
            raise AuthError(f"{endpoint.name} {self._token_problem()}") from None

    def _token_problem(self) -> str:
        if self.token and self.token == token_from_environment():
            return "refused the token in ENVSHARD_TOKEN; correct it, or unset it for a set's Secret"
        problem = "refused the token" if self.token else "needs a token"
        return f"{problem}; pass token= or set ENVSHARD_TOKEN"


def token_from_environment() -> str | None:
    return os.environ.get("ENVSHARD_TOKEN", "").strip() or None


def http_url(host: str, port: int) -> str:
    """Where to reach a listener. One on every address is reached by loopback."""
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
