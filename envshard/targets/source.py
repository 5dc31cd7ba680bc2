"""What every kind of target provides."""

import os
import socket
import ssl
import threading
from collections.abc import Callable
from http import HTTPStatus

import msgspec

from envshard.core.shards.link import Endpoint
from envshard.errors import AuthError, EnvShardError, ProtocolError
from envshard.net.http import Route, StatusError
from envshard.net.trust import Trust
from envshard.protocol import CLIENTS_PATH, TOKEN_HEADER
from envshard.protocol.messages import Health, Usage

Publish = Callable[[list[Endpoint]], None]
Fail = Callable[[EnvShardError], None]

NOT_A_SHARD = "is not a shard (a gateway serves JSON clients only)"

_PROBES_FOR_A_BALANCER = 5


class CutOff(OSError):
    """A request failed on its way to a shard, which may be well."""


class Source:
    """Lists shards and reaches them. Every method but `start` and `close` may block."""

    def __init__(self, name: str, token: str | None) -> None:
        if token and not (token.isascii() and token.isprintable()):
            raise ValueError("the token must be printable ASCII, with no line break at its end")
        self.token = token
        self.trust: Trust | None = None  # If set, shards are reached only with TLS.
        self.trouble: str | None = None  # Why the list may be wrong or empty.
        self.gone: EnvShardError | None = None  # Why no shard will be listed any more.
        self.is_autoscaled = self.is_local = False
        self.shards_needed: Callable[[], int] = lambda: 0  # For the requests that wait now.
        self._name = name
        # The worker that last answered at each endpoint, by its incarnation. It is "" before any
        # worker has answered, and None for a load balancer.
        self._workers: dict[Endpoint, str | None] = {}
        self.closed = threading.Event()

    def __str__(self) -> str:
        return self._name

    def address(self) -> tuple[str, str | None]:
        """A target and a token, with which another process finds the same shards."""
        return self._name, self.token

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
        self.closed.set()

    def route(self, endpoint: Endpoint) -> Route:
        if not self.trust:
            return Route(endpoint.url)
        url = f"https://{endpoint.url.partition('://')[2]}"
        return Route(url, tls=self.trust.context(), server_name=self.trust.server_name)

    def probe(self, endpoint: Endpoint) -> Health:
        """Raises ConnectionRefusedError if the shard is certainly gone."""
        try:
            return self._read_health_of_one_shard(endpoint)
        except StatusError as error:
            if error.status == HTTPStatus.BAD_GATEWAY:
                raise ConnectionRefusedError("the proxy in front of it says 502") from None
            raise

    def read_health(self, endpoint: Endpoint) -> Health:
        """Call this before any request with the token, so that the token never goes to a
        stranger."""
        route = self.route(endpoint)
        try:
            health = msgspec.json.decode(route.get("/healthz"), type=Health)
        except ssl.SSLCertVerificationError as error:
            raise AuthError(
                f"the certificate of {endpoint.name} is not trusted ({error.verify_message}); "
                "check ca= or ENVSHARD_CA, and the name in the target"
            ) from None
        if health.tls and not self._is_encrypted(route):
            raise AuthError(
                f"{endpoint.name} needs TLS; use k8s://, or else dns:// or https:// with its CA in "
                "ca= or ENVSHARD_CA"
            )
        return health

    def usages(self, endpoint: Endpoint) -> list[Usage]:
        headers = {TOKEN_HEADER: self.token} if self.token else {}
        body = self.route(endpoint).send("GET", CLIENTS_PATH, headers)
        return msgspec.json.decode(body, type=list[Usage])

    def dial(self, endpoint: Endpoint) -> socket.socket:
        try:
            return self.route(endpoint).open_stream(self.token)
        except StatusError as error:
            # A 401 may also come from a proxy on the way, whose body would not name our header.
            is_the_shards = TOKEN_HEADER in error.body or not self.route(endpoint).headers
            if error.status != HTTPStatus.UNAUTHORIZED or not is_the_shards:
                raise
            raise AuthError(f"{endpoint.name} {self._token_problem()}") from None

    def _read_health_of_one_shard(self, endpoint: Endpoint) -> Health:
        """A new worker at an endpoint may be a successor, or one of several behind a load balancer.
        Further probes tell which."""
        health, last = self.read_health(endpoint), self._workers.get(endpoint, "")
        if last is not None and last != health.incarnation:
            changes = 0
            for _ in range(_PROBES_FOR_A_BALANCER):
                before, health = health, self.read_health(endpoint)
                changes += health.incarnation != before.incarnation
            self._workers[endpoint] = last = health.incarnation if changes < 2 else None
        if last is None:
            raise ProtocolError(
                f"{endpoint.url} is a load balancer over several shards, and a pool must reach "
                "each by itself; list their own URLs, use dns:// or k8s://, or give HTTP clients "
                "a gateway"
            )
        return health

    def _is_encrypted(self, route: Route) -> bool:
        return route.url.startswith("https:")

    def _token_problem(self) -> str:
        if self.token and self.token == token_from_environment():
            return "refused the token in ENVSHARD_TOKEN; correct it, or unset it for a set's Secret"
        problem = "refused the token" if self.token else "needs a token"
        return f"{problem}; pass token= or set ENVSHARD_TOKEN"


def token_from_environment() -> str | None:
    return os.environ.get("ENVSHARD_TOKEN", "").strip() or None


def http_url(host: str, port: int) -> str:
    """The URL of a listener. One that listens on every address is reached by loopback."""
    host = "127.0.0.1" if host in ("0.0.0.0", "::") else host
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
