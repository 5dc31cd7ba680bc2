"""Lists the shards of an EnvShardSet from its Service's EndpointSlices, and wakes it if need be."""

import json
import logging
from http import HTTPStatus
from typing import Any

from envshard.core.shards.link import Endpoint
from envshard.errors import AuthError, EnvShardError, Unavailable
from envshard.kube.api import KubernetesApi, ask_for, sets_path
from envshard.net.http import StatusError
from envshard.targets.source import Publish, Source, http_url

log = logging.getLogger("envshard")

PORT = 8000
_WATCH_SECONDS = 60
_SHORTAGE_SECONDS = 2  # While there are too few shards, the set itself is read this often.


class SetWatch:
    """Lists the shards, and keeps the source's `trouble` and `gone` up to date."""

    def __init__(self, api: KubernetesApi, namespace: str, name: str, source: Source) -> None:
        self._api, self._namespace, self._name, self._source = api, namespace, name, source
        self._slices = (
            f"/apis/discovery.k8s.io/v1/namespaces/{namespace}/endpointslices"
            f"?labelSelector=kubernetes.io%2Fservice-name%3D{name}"
        )
        self.needs_token = self.has_tls = False
        self.ca = ""
        self._has_worked = False
        self._seen_ready: set[str] = set()
        self._why_none: str | None = None

    def run(self, publish: Publish) -> None:
        """Raises only until the first listing has worked. After that, every error is retried."""
        while not self._source.closed.is_set():
            try:
                if not self._has_worked:
                    self._check_set_exists()
                self._follow(publish)
            except Exception as error:
                if isinstance(error, EnvShardError) and not self._has_worked:
                    raise
                self._source.trouble = f"the Kubernetes API failed: {error}"
                self._source.closed.wait(1)

    def read_set(self) -> Any:
        path, permission = sets_path(self._namespace), f"get envshardsets in {self._namespace}"
        if found := self._api.get(f"{path}/{self._name}", permission, ask_for("trainer")):
            self.has_tls = found["spec"].get("tls", {}).get("enabled", True)
            if (ca := found.get("status", {}).get("ca", "")) not in self.ca:
                self.ca += f"\n{ca}"  # Pods that are leaving may still need an earlier CA.
        return found

    def _check_set_exists(self) -> None:
        try:
            if found := self.read_set():
                self.needs_token = found["spec"].get("auth", {}).get("mode") != "None"
                self._source.is_autoscaled = "autoscale" in found["spec"]
                return
        except StatusError as error:
            if error.status != HTTPStatus.NOT_FOUND:  # A cluster with no CRD answers 404.
                raise
        raise Unavailable(
            f"there is no EnvShardSet {self._name!r} in the namespace {self._namespace!r}; "
            f"deploy one, or see `kubectl get ess -n {self._namespace}`"
        )

    def _follow(self, publish: Publish) -> None:
        """Returns when the watch ends or expires, for the caller to list again."""
        permission = f"list endpointslices in {self._namespace}"
        listing = self._api.call("GET", self._slices, permission, ask_for("trainer"))
        slices = {each["metadata"]["uid"]: each for each in listing["items"]}
        publish(endpoints := self._endpoints(slices))
        if was_short := self._is_short(endpoints):
            self._look_into_shortage(endpoints)
            publish(endpoints)
        self._has_worked = True

        seconds = _SHORTAGE_SECONDS if was_short else _WATCH_SECONDS
        version = listing["metadata"]["resourceVersion"]
        path = f"{self._slices}&watch=1&resourceVersion={version}&timeoutSeconds={seconds}"
        with self._api.route().open(path, seconds + 10) as events:
            for event in map(json.loads, events):
                if self._source.closed.is_set() or event["type"] == "ERROR":
                    return
                uid = event["object"]["metadata"]["uid"]
                slices[uid] = event["object"]
                if event["type"] == "DELETED":
                    del slices[uid]
                publish(endpoints := self._endpoints(slices))
                if self._is_short(endpoints) and not was_short:
                    return

    def _is_short(self, endpoints: list[Endpoint]) -> bool:
        return sum(not each.draining for each in endpoints) < max(1, self._source.shards_needed())

    def _look_into_shortage(self, endpoints: list[Endpoint]) -> None:
        source, found = self._source, self.read_set()
        if found is None or "deletionTimestamp" in found["metadata"]:
            source.gone = Unavailable(f"the EnvShardSet {source} has been deleted")
            return
        source.gone, before, self._why_none = None, self._why_none, None
        if found["spec"].get("shards") == 0:
            self._why_none = "spec.shards is 0, which never wakes; raise it, or use spec.autoscale"
        for condition in found.get("status", {}).get("conditions", []):
            if (condition["type"], condition["status"]) == ("Degraded", "True"):
                self._why_none = (
                    f"the set is degraded: {condition['reason']}: {condition['message']!r}"
                )
                if not (before or endpoints):
                    log.warning("waiting for %s, where %s", source, self._why_none)
            elif (condition["type"], condition["reason"]) == ("Progressing", "WaitingForCode"):
                self._why_none = repr(condition["message"])
        source.trouble = self._why_none or source.trouble
        if "autoscale" in found["spec"] and (count := source.shards_needed()):
            try:
                self._api.wake(self._namespace, self._name, count)
            except AuthError:
                if not endpoints:
                    raise

    def _endpoints(self, slices: dict[str, Any]) -> list[Endpoint]:
        """A pod is listed from when it is first ready until it is gone."""
        found: dict[str, Endpoint] = {}
        for each in slices.values():
            for entry in each.get("endpoints") or []:
                pod, state = entry.get("targetRef"), entry.get("conditions", {})
                if pod and (state.get("ready", True) or pod["uid"] in self._seen_ready):
                    url = http_url(entry["addresses"][0], PORT)
                    draining = state.get("terminating", False)
                    found.setdefault(pod["uid"], Endpoint(pod["uid"], pod["name"], url, draining))
        self._seen_ready, source = set(found), self._source
        describe = f"kubectl describe ess -n {self._namespace} {self._name}"
        source.trouble = None if found else self._why_none or f"no pod is ready; see `{describe}`"
        if not all(each.draining for each in found.values()):
            source.gone = None
        return list(found.values())
