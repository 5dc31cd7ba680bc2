"""From what a reconcile found to the set's status, and to the Event that announces a change."""

from dataclasses import dataclass

from envshard_operator import names
from envshard_operator.diagnosis import Problem, Workload, conditions_of
from envshard_operator.names import Object
from envshard_operator.scaling.sizing import Size

_MESSAGE_CHARACTERS = 1000


@dataclass(frozen=True)
class Findings:
    shards: Workload | None = None
    gateway: Workload | None = None
    # Why the spec could not be applied. The pods may be well, but they are not the wanted ones.
    blocked: Problem | None = None
    size: Size | None = None
    ca: str | None = None


def derive(shard_set: Object, found: Findings, now: str) -> Object:
    spec, former = shard_set["spec"], shard_set.get("status", {})
    wanted = spec.get("shards", found.shards.deployment["spec"]["replicas"] if found.shards else 0)
    state, reason, message = _judge(spec, wanted, found)
    generation = shard_set["metadata"]["generation"]
    before = conditions_of(shard_set)

    def condition(kind: str) -> Object:
        value = str(kind == state)
        unchanged = before.get(kind, {}).get("status") == value
        return {
            "type": kind,
            "status": value,
            "reason": reason,
            "message": message[:_MESSAGE_CHARACTERS] if kind in ("Ready", state) else "",
            "observedGeneration": generation,
            "lastTransitionTime": before[kind]["lastTransitionTime"] if unchanged else now,
        }

    resized = {"lastResize": former["lastResize"]} if "lastResize" in former else {}
    if found.size and wanted != (was := former.get("wantedShards", 0)):
        text = f"from {was} to {wanted} shards: {found.size.message}"
        resized = {"lastResize": {"reason": found.size.reason, "message": text, "time": now}}

    published = {"ca": found.ca} if found.ca else {}
    if found.shards and not spec["image"]:
        notes = found.shards.deployment["metadata"].get("annotations", {})
        published["release"] = notes.get(names.MADE_BY_ANNOTATION, names.UNANNOTATED_RELEASE)
    return (
        resized
        | published
        | {
            "wantedShards": wanted,
            "shards": found.shards.count("replicas") if found.shards else 0,
            "readyShards": found.shards.count("readyReplicas") if found.shards else 0,
            "selector": f"{names.SET_LABEL}={shard_set['metadata']['name']}",
            "observedGeneration": generation,
            "conditions": [condition(kind) for kind in ("Ready", "Progressing", "Degraded")],
        }
    )


def _judge(spec: Object, wanted: int, found: Findings) -> tuple[str, str, str]:
    """The one condition that is true, its reason and its message."""
    shards, gateway = found.shards, found.gateway
    # A gateway with no shard is ready only if it can wake its set. So a set with `shards: 0` does
    # not wait for its gateway.
    needs_gateway = spec["gateway"]["enabled"] and (wanted > 0 or "autoscale" in spec)
    problem = found.blocked or (shards.problem() if shards else None)
    if not problem and needs_gateway and gateway:
        problem = gateway.problem()
    if problem:
        is_usual = problem.reason == names.WAITING_FOR_CODE
        return "Progressing" if is_usual else "Degraded", problem.reason, problem.message
    if shards is None or not shards.rolled:
        return "Progressing", "RollingOut", "bringing the shards to the present spec"
    counts = f"{shards.count('readyReplicas')} shards ready, {wanted} wanted"
    if not shards.ready:
        return "Progressing", "WaitingForShards", counts
    if needs_gateway and not (gateway and gateway.ready):
        return "Progressing", "WaitingForGateway", counts
    return "Ready", "ShardsReady" if wanted else "ScaledToZero", counts


def event(shard_set: Object, status: Object, now: str) -> Object | None:
    """One Event for each new reason or spec, so a pod that keeps crashing gives only one."""
    news, old = _true_condition(status), _true_condition(shard_set.get("status", {}))
    if all(news[key] == old.get(key) for key in ("reason", "observedGeneration")):
        return None
    kind = "Warning" if news["type"] == "Degraded" else "Normal"
    return _event(shard_set, kind, news["reason"], news["message"], now)


def resize_event(shard_set: Object, status: Object, now: str) -> Object | None:
    """Only for an autoscaled set: whoever edits `spec.shards` knows why."""
    before, resize = shard_set.get("status", {}), status.get("lastResize")
    if "autoscale" not in shard_set["spec"] or not resize or resize == before.get("lastResize"):
        return None
    reason = "ScaledUp" if status["wantedShards"] > before.get("wantedShards", 0) else "ScaledDown"
    return _event(shard_set, "Normal", reason, resize["message"], now)


def _event(shard_set: Object, kind: str, reason: str, message: str, now: str) -> Object:
    subject = {key: shard_set["metadata"][key] for key in ("name", "namespace", "uid")}
    return {
        "apiVersion": "v1",
        "kind": "Event",
        "metadata": {"generateName": f"{subject['name']}-", "namespace": subject["namespace"]},
        "involvedObject": {"apiVersion": names.API_VERSION, "kind": names.KIND, **subject},
        "type": kind,
        "reason": reason,
        "message": message,
        "source": {"component": names.MANAGER},
        "firstTimestamp": now,
        "lastTimestamp": now,
        "count": 1,
    }


def _true_condition(status: Object) -> Object:
    return next((each for each in status.get("conditions", []) if each["status"] == "True"), {})
