"""From a set to the objects that it owns."""

from envshard_operator import names, pods
from envshard_operator.names import Object
from envshard_operator.pods import Defaults

# Beyond making the env: for a new node and a large image.
_SCHEDULE_SECONDS = 600


def token_secret(shard_set: Object, token: str) -> Object:
    name = names.token_name(shard_set["metadata"]["name"])
    secret = _child(shard_set, "v1", "Secret", name, names.SET_LABEL)
    return secret | {"stringData": {"token": token}}


def snapshot_key_secret(shard_set: Object, key: str) -> Object:
    name = names.snapshot_key_name(shard_set["metadata"]["name"])
    return _child(shard_set, "v1", "Secret", name, names.SET_LABEL) | {"stringData": {"key": key}}


def shards(
    shard_set: Object, secret: Object | None, defaults: Defaults, key: Object | None = None
) -> list[Object]:
    """The shards' Deployment, headless Service and PodDisruptionBudget, in that order."""
    name, label = shard_set["metadata"]["name"], names.SET_LABEL
    template = pods.shard_template(shard_set, secret, defaults, key)
    deployment = _deployment(shard_set, name, label, template)
    deployment["spec"]["replicas"] = shard_set["spec"]["shards"]
    service = _service(shard_set, name, label)
    service["spec"]["clusterIP"] = "None"
    budget = _child(shard_set, "policy/v1", "PodDisruptionBudget", name, label)
    budget["spec"] = {
        "selector": {"matchLabels": {label: name}},
        "maxUnavailable": "25%",  # Rounded up, so even a lone shard lets its node drain.
        "unhealthyPodEvictionPolicy": "AlwaysAllow",
    }
    return [deployment, service, budget]


def gateway(shard_set: Object, secret: Object | None, defaults: Defaults) -> list[Object]:
    """The gateway's Deployment and Service, in that order."""
    name, label = names.gateway_name(shard_set["metadata"]["name"]), names.GATEWAY_LABEL
    template = pods.gateway_template(shard_set, secret, defaults)
    deployment = _deployment(shard_set, name, label, template)
    # Episodes live in the gateway's memory, so two behind one Service would not know each other's.
    deployment["spec"] |= {"replicas": 1, "strategy": {"type": "Recreate"}}
    return [deployment, _service(shard_set, name, label)]


def _deployment(shard_set: Object, name: str, label: str, template: Object) -> Object:
    spec = {
        "selector": {"matchLabels": {label: shard_set["metadata"]["name"]}},
        "strategy": {
            "type": "RollingUpdate",
            "rollingUpdate": {"maxSurge": "25%", "maxUnavailable": "25%"},
        },
        "paused": False,
        "progressDeadlineSeconds": shard_set["spec"]["startTimeoutSeconds"] + _SCHEDULE_SECONDS,
        "revisionHistoryLimit": 2,
        "template": template,
    }
    return _child(shard_set, "apps/v1", "Deployment", name, label) | {"spec": spec}


def _service(shard_set: Object, name: str, label: str) -> Object:
    spec = {
        "selector": {label: shard_set["metadata"]["name"]},
        "ports": [{"name": "http", "port": pods.PORT, "targetPort": "http"}],
    }
    return _child(shard_set, "v1", "Service", name, label) | {"spec": spec}


def _child(shard_set: Object, api_version: str, kind: str, name: str, label: str) -> Object:
    parent = shard_set["metadata"]
    owner = {
        "apiVersion": names.API_VERSION,
        "kind": names.KIND,
        "name": parent["name"],
        "uid": parent["uid"],
        "controller": True,
    }
    metadata = {
        "name": name,
        "namespace": parent["namespace"],
        "labels": {label: parent["name"], names.MANAGED_BY_LABEL: names.MANAGER},
        "ownerReferences": [owner],
    }
    return {"apiVersion": api_version, "kind": kind, "metadata": metadata}
