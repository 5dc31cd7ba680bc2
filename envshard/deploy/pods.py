"""What a set's shards say of themselves, read through the API server's proxy."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, NamedTuple

import msgspec
from prometheus_client.parser import text_string_to_metric_families

from envshard.kube.api import KubernetesApi, ask_for
from envshard.protocol.messages import Health
from envshard.targets.kube_watch import PORT


class Shard(NamedTuple):
    health: Health
    used: float


def read_shards(
    api: KubernetesApi, namespace: str, name: str, most: int | None = None
) -> list[Shard | None]:
    """Reads each ready pod of the set. None stands for a pod that did not answer."""
    pods = f"/api/v1/namespaces/{namespace}/pods"
    path = f"{pods}?labelSelector=envshard.dev%2Fset%3D{name}"
    listed = api.call("GET", path, f"list pods in {namespace}", ask_for("researcher"))["items"]

    def read(pod: Any) -> Shard | None:
        route = api.route(f"{pods}/{pod['metadata']['name']}:{PORT}/proxy")
        with suppress(OSError, ValueError, msgspec.DecodeError):
            families = text_string_to_metric_families(route.get("/metrics").decode())
            samples = (sample for family in families for sample in family.samples)
            used = sum(each.value for each in samples if each.name == "envshard_slots_used")
            return Shard(msgspec.json.decode(route.get("/healthz"), type=Health), used)
        return None

    with ThreadPoolExecutor(16) as threads:
        return [*threads.map(read, [*filter(_is_ready, listed)][:most])]


def _is_ready(pod: Any) -> bool:
    conditions = pod["status"].get("conditions", [])
    is_ready = any((each["type"], each["status"]) == ("Ready", "True") for each in conditions)
    return is_ready and "deletionTimestamp" not in pod["metadata"]
