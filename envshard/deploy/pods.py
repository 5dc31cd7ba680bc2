"""What a set's shards say of themselves, read through the API server's proxy."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, NamedTuple

import msgspec

from envshard.kube.api import KubernetesApi, ask_for
from envshard.net.http import Route
from envshard.net.metrics import read_metrics
from envshard.protocol.messages import Health
from envshard.targets.kube_watch import PORT


class Shard(NamedTuple):
    health: Health
    used: float


def read_shards(api: KubernetesApi, namespace: str, name: str) -> list[Shard | None]:
    """Reads each ready pod of the set. None stands for a pod that did not answer."""
    with ThreadPoolExecutor(16) as threads:
        return [*threads.map(_read_shard, _routes(api, namespace, name))]


def read_release(api: KubernetesApi, namespace: str, name: str) -> str | None:
    """The release of the set's first ready pod. None if there is none, or it did not answer."""
    if routes := _routes(api, namespace, name):
        with suppress(OSError, ValueError, msgspec.DecodeError):
            return _read_health(routes[0]).release
    return None


def _routes(api: KubernetesApi, namespace: str, name: str) -> list[Route]:
    pods = f"/api/v1/namespaces/{namespace}/pods"
    path = f"{pods}?labelSelector=envshard.dev%2Fset%3D{name}"
    listed = api.call("GET", path, f"list pods in {namespace}", ask_for("researcher"))["items"]
    names = (pod["metadata"]["name"] for pod in listed if _is_ready(pod))
    return [api.route(f"{pods}/{each}:{PORT}/proxy") for each in names]


def _read_shard(route: Route) -> Shard | None:
    with suppress(OSError, ValueError, msgspec.DecodeError):
        used = read_metrics(route).get("slots_used", 0)
        return Shard(_read_health(route), used)
    return None


def _read_health(route: Route) -> Health:
    return msgspec.json.decode(route.get("/healthz"), type=Health)


def _is_ready(pod: Any) -> bool:
    conditions = pod["status"].get("conditions", [])
    is_ready = any((each["type"], each["status"]) == ("Ready", "True") for each in conditions)
    return is_ready and "deletionTimestamp" not in pod["metadata"]
