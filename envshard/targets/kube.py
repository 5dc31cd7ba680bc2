"""Reaches the shards of an EnvShardSet: at their addresses, or through the API server's proxy."""

import base64
import os
import socket
import ssl
from contextlib import suppress
from http import HTTPStatus
from urllib.parse import quote

import msgspec

from envshard.core.shards.link import Endpoint
from envshard.errors import AuthError, EnvShardError
from envshard.kube.api import KubernetesApi, ask_for, check_permission
from envshard.net import trust
from envshard.net.http import Route, StatusError
from envshard.protocol.messages import Health, Usage, check_shard
from envshard.targets.kube_watch import PORT, SetWatch
from envshard.targets.source import CutOff, Publish, Source


class KubernetesSource(Source):
    def __init__(
        self, namespace: str, name: str, token: str | None, ca: trust.Trust | None = None
    ) -> None:
        super().__init__(f"k8s://{namespace}/{name}", token)
        self._namespace, self._set = namespace, name
        self._core = f"/api/v1/namespaces/{namespace}"
        self._token_given = token is not None
        self._direct: bool | None = None  # Whether pod addresses answer from here.
        self._has_reached_a_pod = False
        self._given_ca = ca
        self._plain_pods: set[str] = set()  # The keys of the pods that were reached without TLS.
        self._has_used_tls = False

    def address(self) -> tuple[str, str | None]:
        """A token from the Secret is left out: the other process reads the Secret itself, and so
        follows a rotation."""
        return str(self), self.token if self._token_given else None

    @property
    def needs_token(self) -> bool:
        return self._watch.needs_token

    @property
    def _needs_tls(self) -> bool:
        """A set may turn TLS on and off again before any pod has it, as when a deploy fails. So TLS
        is binding only once this client has used it."""
        return bool(self._given_ca) or self._watch.has_tls or self._has_used_tls

    def watch(self, publish: Publish) -> None:
        self._api = KubernetesApi()
        self._direct = self._api.credentials.in_cluster or None
        self._watch = SetWatch(self._api, self._namespace, self._set, self)
        self._watch.run(publish)

    def route(self, endpoint: Endpoint) -> Route:
        if self._direct is None:
            self._direct = self._is_reachable_directly(endpoint)
        # A pod from before the set got TLS is reached in plain text until it is replaced.
        is_plain = not self._needs_tls or endpoint.key in self._plain_pods
        if not (is_plain or self.trust):
            read_ca = self._given_ca.read_ca if self._given_ca else self._read_ca
            self.trust = trust.Trust(read_ca, f"{self._set}.{self._namespace}.svc")
        if self._direct:
            return Route(endpoint.url) if is_plain else super().route(endpoint)
        return self._proxy(endpoint, "" if is_plain else "https:")

    def read_health(self, endpoint: Endpoint) -> Health:
        with suppress(AuthError, ssl.SSLError):
            health = super().read_health(endpoint)
            if not health.offers_tls or self._is_encrypted(self.route(endpoint)):
                return health
        with suppress(OSError):  # The set's TLS or CA may have changed since it was read.
            self._watch.read_set()
        return super().read_health(endpoint)

    def probe(self, endpoint: Endpoint) -> Health:
        try:
            health = self.read_health(endpoint)
        except (OSError, msgspec.DecodeError) as error:
            if _is_from_a_plain_pod(error):
                return self._probe_plain_pod(endpoint)
            raise error if self._direct else self._interpret(error) from None
        if health.name != endpoint.name:
            raise ConnectionRefusedError(f"its address now belongs to {health.name!r}")
        self._has_reached_a_pod = True
        self._has_used_tls |= self._is_encrypted(self.route(endpoint))
        if not self._needs_tls:
            self._plain_pods.add(endpoint.key)
        return health

    def dial(self, endpoint: Endpoint) -> socket.socket:
        if not self._token_given:
            if self.token or not self.needs_token:
                with suppress(AuthError):
                    return super().dial(endpoint)
            self.token = self._read_token()  # The token is not read yet, or has been rotated.
        return super().dial(endpoint)

    def usages(self, endpoint: Endpoint) -> list[Usage]:
        if self.token is None and self.needs_token:
            try:
                self.token = self._read_token()
            except AuthError as error:
                raise PermissionError(error) from None
        return super().usages(endpoint)

    def _probe_plain_pod(self, endpoint: Endpoint) -> Health:
        """Probes a pod that failed the TLS handshake, in plain text and with no token. The pod is
        used only if this client turns out not to need TLS."""
        route = Route(endpoint.url) if self._direct else self._proxy(endpoint)
        health = msgspec.json.decode(route.get("/healthz"), type=Health)
        check_shard(health)
        with suppress(OSError):
            self._watch.read_set()
        if self._has_used_tls and not self._watch.has_tls:
            raise AuthError(
                f"{self} no longer has TLS, and a client that has used it never goes back to "
                "plain text; turn it on again, or restart this client"
            )
        if not self._needs_tls:
            self._plain_pods.add(endpoint.key)
            return health
        raise ConnectionError(
            "it has no TLS yet; if no new pod comes, upgrade the chart or set spec.tls.enabled"
        )

    def _read_ca(self) -> str:
        own = None if self._watch.ca else trust.of_file(os.environ.get(trust.VARIABLE))
        return own.read_ca() if own else self._watch.ca

    def _is_encrypted(self, route: Route) -> bool:
        return super()._is_encrypted(route) if self._direct else "/pods/https:" in route.url

    def _interpret(self, error: Exception) -> Exception:
        """The error to raise for a failed request through the proxy. It is CutOff if the request
        failed on its way, and not at the pod."""
        if isinstance(error, StatusError):
            if error.status == HTTPStatus.FORBIDDEN and not self._has_reached_a_pod:
                permission = f"get pods/proxy in {self._namespace}"
                check_permission(error, permission, ask_for("remote-trainer"))
            if f":{PORT}: connect: connection refused" in error.body:
                return ConnectionRefusedError("its pod does not answer")
        try:
            self._watch.read_set()  # This also renews credentials that are refused.
        except (OSError, ValueError, EnvShardError) as cause:
            return CutOff(f"the Kubernetes API failed: {cause}")
        is_the_pods = isinstance(error, TimeoutError) or "trying to reach service" in str(error)
        return error if is_the_pods else CutOff(f"the Kubernetes API's proxy failed: {error}")

    def _is_reachable_directly(self, endpoint: Endpoint) -> bool:
        """The pod's name is checked, so that no token goes to another host with that address."""
        with suppress(OSError, msgspec.DecodeError):
            body = Route(endpoint.url).get("/healthz", timeout=1)
            if msgspec.json.decode(body, type=Health).name == endpoint.name:
                return True
        self._proxy(endpoint).get("/healthz")  # If the pod is simply down, decide another time.
        return False

    def _proxy(self, endpoint: Endpoint, scheme: str = "") -> Route:
        pod = scheme + quote(endpoint.name, safe="")
        return self._api.route(f"{self._core}/pods/{pod}:{PORT}/proxy")

    def _read_token(self) -> str:
        name = f"{self._set}-token"
        fix = f"set ENVSHARD_TOKEN from it with a secretKeyRef, or {ask_for('remote-trainer')}"
        fix += f", with {self._set} among the chart's remoteTrainerSets"
        permission = f"get the Secret {name} in {self._namespace}"
        secret = self._api.get(f"{self._core}/secrets/{name}", permission, fix)
        if secret is None:
            raise OSError(f"the Secret {name} does not exist yet")
        return base64.b64decode(secret["data"]["token"]).decode().strip()


def _is_from_a_plain_pod(error: Exception) -> bool:
    if isinstance(error, StatusError):  # From the API server's proxy.
        return "does not look like a TLS handshake" in error.body
    return isinstance(error, ssl.SSLError) and not isinstance(error, ssl.SSLEOFError)
