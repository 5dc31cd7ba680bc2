"""From a set to the objects that it owns."""

import hmac

from envshard_operator import names
from envshard_operator.names import Object
from envshard_operator.objects import pods
from envshard_operator.objects.pods import Defaults

# What a pod may take on top of its start timeout, to get a new node and pull a large image.
_SCHEDULE_SECONDS = 600


def token_secret(shard_set: Object, token: str) -> Object:
    name = names.token_name(shard_set["metadata"]["name"])
    secret = _child(shard_set, "v1", "Secret", name, names.SET_LABEL)
    return secret | {"stringData": {"token": token}}


def root_key_secret(namespace: str, root: str) -> Object:
    """No set owns this Secret, so a set that is deleted and made again gets its old snapshot
    key."""
    labels = {names.MANAGED_BY_LABEL: names.MANAGER}
    metadata = {"name": names.ROOT_KEY, "namespace": namespace, "labels": labels}
    return {
        "apiVersion": "v1",
        "kind": "Secret",
        "metadata": metadata,
        "stringData": {"root": root},
    }


def snapshot_key_secret(shard_set: Object, root: bytes) -> Object:
    key = hmac.new(root, shard_set["metadata"]["name"].encode(), "sha256").hexdigest()
    name = names.snapshot_key_name(shard_set["metadata"]["name"])
    return _child(shard_set, "v1", "Secret", name, names.SET_LABEL) | {"stringData": {"key": key}}


def tls_secret(shard_set: Object, keys: dict[str, str]) -> Object:
    name = names.tls_name(shard_set["metadata"]["name"])
    return _child(shard_set, "v1", "Secret", name, names.SET_LABEL) | {"stringData": keys}


def tls_config_map(shard_set: Object, certificates: dict[str, str]) -> Object:
    name = names.tls_name(shard_set["metadata"]["name"])
    return _child(shard_set, "v1", "ConfigMap", name, names.SET_LABEL) | {"data": certificates}


def shards(
    shard_set: Object,
    secret: Object | None,
    defaults: Defaults,
    key: Object | None = None,
    count: int | None = None,
    tls: Object | None = None,
) -> list[Object]:
    """The shards' Deployment, then what goes with it. `count` is for an autoscaled set."""
    name, label = shard_set["metadata"]["name"], names.SET_LABEL
    template = pods.shard_template(shard_set, secret, defaults, key, tls)
    deployment = _deployment(shard_set, name, label, template)
    deployment["spec"]["replicas"] = shard_set["spec"].get("shards", count)
    # The user's code or image may not start, so no old pod leaves before a new one is ready.
    if "code" in shard_set["spec"] or shard_set["spec"]["image"]:
        deployment["spec"]["strategy"]["rollingUpdate"]["maxUnavailable"] = 0

    service = _headless_service(shard_set, name, label)

    budget = _child(shard_set, "policy/v1", "PodDisruptionBudget", name, label)
    budget["spec"] = {
        "selector": {"matchLabels": {label: name}},
        "maxUnavailable": "25%",  # Rounded up, so even a lone shard lets its node drain.
        "unhealthyPodEvictionPolicy": "AlwaysAllow",
    }
    return [deployment, service, budget, *_network_policies(shard_set, name, label, defaults)]


def gateway(
    shard_set: Object,
    secret: Object | None,
    defaults: Defaults,
    tls: Object | None = None,
) -> list[Object]:
    """The gateway's Deployment, then what goes with it."""
    set_name, label = shard_set["metadata"]["name"], names.GATEWAY_LABEL
    name = names.gateway_name(set_name)
    template = pods.gateway_template(shard_set, secret, defaults, tls)
    deployment = _deployment(shard_set, name, label, template)
    overlap = {"type": "RollingUpdate", "rollingUpdate": {"maxSurge": 1, "maxUnavailable": 0}}
    deployment["spec"] |= {"replicas": 1, "strategy": overlap}

    peers = _headless_service(shard_set, names.gateways_name(set_name), label)
    peers["spec"]["publishNotReadyAddresses"] = True  # A gateway that is leaving must stay listed.
    policies = _network_policies(shard_set, name, label, defaults)
    return [deployment, _service(shard_set, name, label), peers, *policies]


def _network_policies(shard_set: Object, name: str, label: str, defaults: Defaults) -> list[Object]:
    if defaults.network_policy is None:
        return []
    set_name, settings = shard_set["metadata"]["name"], defaults.network_policy
    own_gateway = {"podSelector": {"matchLabels": {names.GATEWAY_LABEL: set_name}}}
    spec = {
        "podSelector": {"matchLabels": {label: set_name}},
        "policyTypes": ["Ingress"],
        "ingress": [{"from": [own_gateway, *settings["from"]], "ports": [{"port": pods.PORT}]}],
    }
    if settings.get("egress") is not None and label == names.SET_LABEL:
        spec |= {"policyTypes": ["Ingress", "Egress"], "egress": settings["egress"]}
    policy = _child(shard_set, "networking.k8s.io/v1", "NetworkPolicy", name, label)
    return [policy | {"spec": spec}]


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


def _headless_service(shard_set: Object, name: str, label: str) -> Object:
    service = _service(shard_set, name, label)
    service["spec"]["clusterIP"] = "None"
    # Istio routes a port named "http" by its Host header, which a pod's address does not match.
    service["spec"]["ports"][0]["appProtocol"] = "tcp"
    return service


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
