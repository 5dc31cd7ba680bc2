"""An upgrade of the operator restarts no pod, since that would cut off the set's trainers.

A Deployment notes which spec its pod template was made from, and by which release. Another release
leaves that template alone until the spec is edited.
"""

from importlib.metadata import version

from envshard_operator import names
from envshard_operator.names import Object
from envshard_operator.objects.merge import merge
from envshard_operator.objects.pods import digest

_RELEASE = version("envshard")
_MADE_FROM, _MADE_BY = f"{names.GROUP}/made-from", f"{names.GROUP}/made-by"
_SCALING = "shards", "autoscale"
# The annotations of a pod template that change with the Secrets which its pods read.
_SECRET_MARKS = [f"{names.GROUP}/{name}" for name in ("token", "snapshot-key", "tls")]


def settle_template(shard_set: Object, wanted: Object, live: Object | None) -> Object:
    """The Deployment to apply, of which `wanted` has today's template and `live` is running."""
    spec = digest({name: part for name, part in shard_set["spec"].items() if name not in _SCALING})
    notes = live["metadata"].get("annotations", {}) if live else {}
    if _MADE_FROM in notes:
        is_edited = notes[_MADE_FROM] != spec
    else:  # Releases up to 0.4.0 made no such note.
        seen = shard_set.get("status", {}).get("observedGeneration")
        is_edited = seen != shard_set["metadata"]["generation"]
    made_by, template = notes.get(_MADE_BY, "0.4.0"), wanted["spec"]["template"]
    if live is None or is_edited or made_by == _RELEASE:
        made_by = _RELEASE
    elif _has_secrets_of(running := live["spec"]["template"], template):
        template = running
    else:
        template = _with_image(template, running)
    marks = {"annotations": {_MADE_FROM: spec, _MADE_BY: made_by}}
    settled = wanted["spec"] | {"template": template}
    return wanted | {"metadata": merge(wanted["metadata"], marks), "spec": settled}


def _has_secrets_of(running: Object, template: Object) -> bool:
    """Pods that take no snapshots need no key for them."""
    have, want = (each["metadata"].get("annotations", {}) for each in (running, template))
    marks = [mark for mark in _SECRET_MARKS if mark in have or "snapshot" not in mark]
    return all(have.get(mark) == want.get(mark) for mark in marks)


def _with_image(template: Object, running: Object) -> Object:
    """Each container that both have keeps the image that it runs."""
    pod = dict(template["spec"])
    for kind in pod.keys() & {"containers", "initContainers"}:
        images = {each["name"]: each["image"] for each in running["spec"].get(kind, [])}
        pod[kind] = [
            each | {"image": images.get(each["name"], each["image"])} for each in pod[kind]
        ]
    return template | {"spec": pod}
