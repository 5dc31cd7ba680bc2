"""kopf's part: it watches sets and their children, and each event puts a set on the queue.

Only `on.event` is used. kopf's other handlers add finalizers, which would keep a set from being
deleted while the operator is down.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import kopf

from envshard_operator import names
from envshard_operator.workqueue import Key, WorkQueue

_CHILDREN = (
    ("apps", "v1", "deployments"),
    ("policy", "v1", "poddisruptionbudgets"),
    ("", "v1", "services"),
    ("", "v1", "pods"),
)
_LEASES = "coordination.k8s.io", "v1", "leases"
_RETRY_SECONDS = 2


async def watch(
    queue: WorkQueue, wake: Callable[[Key, int], None], namespaces: Sequence[str]
) -> None:
    """Feeds the queue until SIGTERM or SIGINT."""

    async def on_set(body: kopf.Body, **_: Any) -> None:
        queue.add(Key(body["metadata"]["namespace"], body["metadata"]["name"]))

    async def on_child(body: kopf.Body, labels: kopf.Labels, **_: Any) -> None:
        if name := labels.get(names.SET_LABEL) or labels.get(names.GATEWAY_LABEL):
            queue.add(Key(body["metadata"]["namespace"], name))

    async def on_lease(event: kopf.RawEvent, body: kopf.Body, **_: Any) -> None:
        metadata, holder = body["metadata"], body.get("spec", {}).get("holderIdentity")
        shards = metadata.get("annotations", {}).get(names.WAKE_ANNOTATION, "")
        is_news = event["type"] in ("ADDED", "MODIFIED")  # The first listing shows an old wake.
        if is_news and holder and metadata["name"] == names.WAKE_LEASE:
            is_count = shards.isdecimal() and len(shards) < 9
            wake(Key(metadata["namespace"], holder), max(1, int(shards)) if is_count else 1)

    settings = kopf.OperatorSettings()
    settings.posting.enabled = False
    settings.scanning.disabled = True  # Scanning needs the right to list CRDs and namespaces.
    # Never give up: one namespace that has lost its RoleBinding must not stop the others.
    settings.networking.error_backoffs = itertools.repeat(_RETRY_SECONDS)
    kopf.on.event(names.API_VERSION, "envshardsets")(on_set)
    for resource in (*_CHILDREN, _LEASES):
        settings.watching.label_selectors[resource] = f"{names.MANAGED_BY_LABEL}={names.MANAGER}"
        kopf.on.event(*resource)(on_lease if resource is _LEASES else on_child)
    await kopf.operator(
        settings=settings,
        standalone=True,
        clusterwide=not namespaces,
        namespaces=namespaces,
    )
