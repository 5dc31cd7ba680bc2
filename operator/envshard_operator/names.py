"""The names and labels by which a set's objects are found."""

from typing import Any

Object = dict[str, Any]
"""A Kubernetes object, as its JSON."""

GROUP = "envshard.dev"
API_VERSION = f"{GROUP}/v1alpha1"
KIND = "EnvShardSet"
MANAGER = "envshard-operator"

SET_LABEL = f"{GROUP}/set"
GATEWAY_LABEL = f"{GROUP}/gateway"
CODE_LABEL = f"{GROUP}/code-of"
MANAGED_BY_LABEL = "app.kubernetes.io/managed-by"
# Tells the pods of the wanted template from those that a rollout is replacing.
TEMPLATE_ANNOTATION = f"{GROUP}/template"

MADE_BY_ANNOTATION = f"{GROUP}/made-by"  # The release that made a Deployment's template.
UNANNOTATED_RELEASE = "0.4.0"  # The last release whose Deployments lack that annotation.

WAITING_FOR_CODE = "WaitingForCode"
# Clients write this Lease to wake an autoscaled set: its holder is the set's name.
WAKE_LEASE, WAKE_ANNOTATION = "envshard-wake", f"{GROUP}/shards"

ROOT_KEY = "envshard-root-key"  # The Secret from which a namespace's sets get their snapshot keys.


def token_name(set_name: str) -> str:
    return f"{set_name}-token"


def snapshot_key_name(set_name: str) -> str:
    return f"{set_name}-snapshot-key"


def tls_name(set_name: str) -> str:
    """Names both the Secret with the set's TLS keys and the ConfigMap with its certificates."""
    return f"{set_name}-tls"


def gateway_name(set_name: str) -> str:
    return f"{set_name}-gateway"


def gateways_name(set_name: str) -> str:
    """Names the headless Service by which a gateway that is leaving finds its successor."""
    return f"{set_name}-gateways"


def owns(shard_set: Object, child: Object) -> bool:
    owners = child["metadata"].get("ownerReferences", [])
    return any(owner["uid"] == shard_set["metadata"]["uid"] for owner in owners)
