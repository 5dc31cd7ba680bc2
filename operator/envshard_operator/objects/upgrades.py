"""An upgrade of the operator restarts no pod, since that would cut off the set's trainers.

A Deployment's annotations say which spec its pod template was made from, by which release, and with
which chart values. An operator of another release, or with other values, leaves that template alone
until the spec is edited.
"""

from dataclasses import asdict
from importlib.metadata import version

from envshard_operator import names
from envshard_operator.names import Object
from envshard_operator.objects.merge import merge
from envshard_operator.objects.pods import Defaults, digest, second_token

_RELEASE = version("envshard")
_MADE_FROM, _MADE_WITH = f"{names.GROUP}/made-from", f"{names.GROUP}/made-with"
_SCALING = "shards", "autoscale"
_TOKEN_MARK = f"{names.GROUP}/token"
# The annotations of a pod template that change with the Secrets which its pods read.
_SECRET_MARKS = _TOKEN_MARK, f"{names.GROUP}/snapshot-key", f"{names.GROUP}/tls"


def settle_template(
    shard_set: Object, wanted: Object, live: Object | None, defaults: Defaults
) -> Object:
    """The Deployment to apply: `wanted`, with the template of `live` if that must stay."""
    spec = digest({name: part for name, part in shard_set["spec"].items() if name not in _SCALING})
    marks = {
        _MADE_FROM: spec,
        names.MADE_BY_ANNOTATION: _RELEASE,
        _MADE_WITH: digest(asdict(defaults)),
    }
    template = wanted["spec"]["template"]
    if live is not None:
        # These stand in for the annotations that a Deployment of an early release lacks.
        seen = shard_set.get("status", {}).get("observedGeneration")
        is_seen = seen == shard_set["metadata"]["generation"]
        former = {
            _MADE_FROM: spec if is_seen else "",
            names.MADE_BY_ANNOTATION: names.UNANNOTATED_RELEASE,
            _MADE_WITH: "",
        }
        former |= {k: v for k, v in live["metadata"].get("annotations", {}).items() if k in marks}
        # New chart values, such as a pull secret, may be the fix for pods that never started.
        may_mend = former[names.MADE_BY_ANNOTATION] == _RELEASE and _never_worked(live)
        if former[_MADE_FROM] == spec and former != marks and not may_mend:
            marks, template = former, _with_secrets(shard_set, live["spec"]["template"], template)
    metadata = merge(wanted["metadata"], {"annotations": marks})
    return wanted | {"metadata": metadata, "spec": wanted["spec"] | {"template": template}}


def _never_worked(live: Object) -> bool:
    """Whether no pod is ready, and the rollout of the Deployment's template has never finished."""
    conditions = live.get("status", {}).get("conditions", [])
    progress = [each["reason"] for each in conditions if each["type"] == "Progressing"]
    is_unready = not live.get("status", {}).get("readyReplicas")
    return is_unready and bool(progress) and progress != ["NewReplicaSetAvailable"]


def _with_secrets(shard_set: Object, running: Object, template: Object) -> Object:
    """The running template, changed only so that its pods roll if their Secrets have changed."""
    have, want = (each["metadata"].get("annotations", {}) for each in (running, template))
    changed = {k: want[k] for k in _SECRET_MARKS if k in have and want.get(k, have[k]) != have[k]}
    if not changed:
        return running
    changed[names.TEMPLATE_ANNOTATION] = digest([have.get(names.TEMPLATE_ANNOTATION), changed])
    patch: Object = {"metadata": {"annotations": changed}}
    if _TOKEN_MARK in changed:
        variables = second_token(names.token_name(shard_set["metadata"]["name"]))
        patch["spec"] = {"containers": [{"name": "envpod", "env": variables}]}
    return dict(merge(running, patch))
