"""The shards of an EnvShardSet, from its Service's EndpointSlices."""

import base64
import json
import logging
import socket
from contextlib import suppress
from http import HTTPStatus
from typing import Any
from urllib.parse import quote

import msgspec

from envshard.core.link import Endpoint
from envshard.discovery.kube_api import KubernetesApi, check_permission
from envshard.discovery.source import Publish, Source, http_url
from envshard.errors import AuthError, EnvShardError, Unavailable
from envshard.net.http import Route, StatusError
from envshard.wire.messages import Health

log = logging.getLogger("envshard")

_PORT = 8000
_WATCH_SECONDS = 60
_EMPTY_WATCH_SECONDS = 3  # Then the set's status is read again, for why it has no pod.
_TRAINER_ROLE = "ask for the chart's trainer role in that namespace"
_REMOTE_ROLE = "ask for the chart's remote-trainer role in that namespace"


class KubernetesSource(Source):
    def __init__(self, namespace: str, name: str, token: str | None) -> None:
        super().__init__(f"k8s://{namespace}/{name}", token)
        self._namespace, self._set = namespace, name
        self._core = f"/api/v1/namespaces/{namespace}"
        self._slices = (
            f"/apis/discovery.k8s.io/v1/namespaces/{namespace}/endpointslices"
            f"?labelSelector=kubernetes.io%2Fservice-name%3D{name}"
        )
        self._token_given = token is not None
        self._direct: bool | None = None  # Whether pod addresses answer from here.
        self._seen_ready: set[str] = set()
        self._degraded: str | None = None

    def watch(self, publish: Publish) -> None:
        self._api = KubernetesApi()
        self._direct = self._api.in_cluster or None
        listed = False
        while not self._closed.is_set():
            try:
                if not listed:
                    self._read_set()
                slices = self._api.get(
                    self._slices, f"list endpointslices in {self._namespace}", _TRAINER_ROLE
                )
                listed = True
                self._follow(slices, publish)
            except (OSError, ValueError, EnvShardError) as error:
                if isinstance(error, EnvShardError) and not listed:
                    raise
                self.trouble = f"the Kubernetes API at {self._api.route().url} failed: {error}"
                self._closed.wait(1)

    def route(self, endpoint: Endpoint) -> Route:
        if self._direct is None:
            self._direct = self._find_way(endpoint)
        return Route(endpoint.url) if self._direct else self._proxy(endpoint)

    def probe(self, endpoint: Endpoint) -> Health:
        try:
            health = super().probe(endpoint)
        except StatusError as error:
            if error.status == HTTPStatus.FORBIDDEN:
                check_permission(error, f"get pods/proxy in {self._namespace}", _REMOTE_ROLE)
            if error.status == HTTPStatus.NOT_FOUND or "connection refused" in error.body:
                raise ConnectionRefusedError("its pod does not answer") from None
            raise
        if health.name != endpoint.name:
            raise ConnectionRefusedError(f"its address now belongs to {health.name!r}")
        return health

    def dial(self, endpoint: Endpoint) -> socket.socket:
        if not self._token_given:
            with suppress(AuthError):
                return super().dial(endpoint)
            self.token = self._read_token()  # Not read yet, or made anew since.
        return super().dial(endpoint)

    def _find_way(self, endpoint: Endpoint) -> bool:
        """The name is checked first, so that no token goes to a stranger at that address."""
        with suppress(OSError, msgspec.DecodeError):
            body = Route(endpoint.url).get("/healthz", timeout=1)
            if msgspec.json.decode(body, type=Health).name == endpoint.name:
                return True
        self._proxy(endpoint).get("/healthz")  # If the pod is simply down, decide another time.
        return False

    def _proxy(self, endpoint: Endpoint) -> Route:
        return self._api.route(f"{self._core}/pods/{quote(endpoint.name, safe='')}:{_PORT}/proxy")

    def _read_set(self) -> Any:
        namespace, name = self._namespace, self._set
        path = f"/apis/envshard.dev/v1alpha1/namespaces/{namespace}/envshardsets/{name}"
        found = self._api.get(path, f"get envshardsets in {namespace}", _TRAINER_ROLE)
        if found is None:
            raise Unavailable(
                f"there is no EnvShardSet {name!r} in the namespace {namespace!r}; "
                f"apply one, or see `kubectl get ess -n {namespace}`"
            )
        return found

    def _report_degraded(self) -> None:
        before, self._degraded = self._degraded, None
        for condition in self._read_set().get("status", {}).get("conditions", []):
            if (condition["type"], condition["status"]) == ("Degraded", "True"):
                self._degraded = f"no pod is ready: {condition['reason']}: {condition['message']!r}"
        if self._degraded and not before:
            log.warning("waiting for %s, where %s", self, self._degraded)
        self.trouble = self._degraded or self.trouble

    def _read_token(self) -> str:
        name = f"{self._set}-token"
        fix = f"set ENVSHARD_TOKEN from it with a secretKeyRef, or {_REMOTE_ROLE}"
        fix += f", with {self._set} among the chart's remoteTrainerSets"
        permission = f"get the Secret {name} in {self._namespace}"
        secret = self._api.get(f"{self._core}/secrets/{name}", permission, fix)
        if secret is None:
            raise OSError(f"the Secret {name} does not exist yet")
        return base64.b64decode(secret["data"]["token"]).decode().strip()

    def _follow(self, listing: Any, publish: Publish) -> None:
        """Returns when the watch ends or expires, for the caller to list again."""
        slices = {each["metadata"]["uid"]: each for each in listing["items"]}
        publish(endpoints := self._endpoints(slices))
        if not endpoints:
            self._report_degraded()
        seconds = _WATCH_SECONDS if endpoints else _EMPTY_WATCH_SECONDS
        version = listing["metadata"]["resourceVersion"]
        path = f"{self._slices}&watch=1&resourceVersion={version}&timeoutSeconds={seconds}"
        with self._api.route().open(path, seconds + 10) as events:
            for event in map(json.loads, events):
                if self._closed.is_set() or event["type"] == "ERROR":
                    return
                uid = event["object"]["metadata"]["uid"]
                slices[uid] = event["object"]
                if event["type"] == "DELETED":
                    del slices[uid]
                publish(self._endpoints(slices))

    def _endpoints(self, slices: dict[str, Any]) -> list[Endpoint]:
        """A pod is listed from when it is first ready until it is gone."""
        found: dict[str, Endpoint] = {}
        for each in slices.values():
            for entry in each.get("endpoints") or []:
                pod, state = entry.get("targetRef"), entry.get("conditions", {})
                if pod and (state.get("ready", True) or pod["uid"] in self._seen_ready):
                    url = http_url(entry["addresses"][0], _PORT)
                    draining = state.get("terminating", False)
                    found.setdefault(pod["uid"], Endpoint(pod["uid"], pod["name"], url, draining))
        self._seen_ready = set(found)
        describe = f"kubectl describe ess -n {self._namespace} {self._set}"
        self.trouble = None if found else self._degraded or f"no pod is ready; see `{describe}`"
        return list(found.values())
