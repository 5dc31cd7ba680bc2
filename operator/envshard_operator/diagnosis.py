"""Tells from a Deployment and its pods how far a rollout has come, and what blocks it."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from envshard_operator import names
from envshard_operator.names import Object

_PULL_REASONS = {"ErrImagePull", "ImagePullBackOff", "ErrImageNeverPull", "InvalidImageName"}
_START_REASONS = {"CreateContainerConfigError", "CreateContainerError"}
_LOG_CHARACTERS = 700
_REFUSED_POD = re.compile(r'pods "([^"]+)"')
_REPLICA_SET = re.compile(r'replica ?set "([^"]+)"', re.IGNORECASE)
_LONGEST_PREFIX = 58  # Kubernetes cuts the prefix of a generated name to this length.

_FOR_IMAGES = (
    "sandbox.images needs the `baseline` level: label the namespace "
    "pod-security.kubernetes.io/enforce=baseline, or set sandbox.runtime to GVisor. "
)
_FOR_LIMITS = "Set spec.resources, or deploy with --cpu-limit and --memory-limit. "
_FOR_A_QUOTA = "Use fewer shards or lower spec.resources, delete another set, or ask for more. "


@dataclass(frozen=True)
class Problem:
    reason: str
    message: str


@dataclass(frozen=True)
class Workload:
    deployment: Object
    pods: Sequence[Object] = ()

    def count(self, field: str) -> int:
        return int(self.deployment.get("status", {}).get(field, 0))

    @property
    def observed(self) -> bool:
        """Whether the Deployment's status is about its present spec."""
        return bool(self.count("observedGeneration") >= self.deployment["metadata"]["generation"])

    @property
    def rolled(self) -> bool:
        """Whether the pods of earlier templates are all gone or leaving."""
        return self.observed and self.count("updatedReplicas") == self.count("replicas")

    @property
    def ready(self) -> bool:
        wanted = self.deployment["spec"]["replicas"]
        return self.rolled and self.count("replicas") == self.count("readyReplicas") == wanted

    def problem(self) -> Problem | None:
        if self.ready or not self.observed:
            return None
        return next(self._problems(), None)

    def _problems(self) -> Iterator[Problem]:
        conditions = conditions_of(self.deployment)
        failure = conditions.get("ReplicaFailure", {})
        if failure.get("status") == "True" and self._still_matters(failure["message"], conditions):
            yield Problem("PodsRefused", _advice(failure["message"]) + failure["message"])
        for pod in self._current_pods():
            yield from _pod_problems(pod)
        if conditions.get("Progressing", {}).get("reason") == "ProgressDeadlineExceeded":
            seconds = self.deployment["spec"]["progressDeadlineSeconds"]
            yield Problem("Stalled", f"no progress for {seconds} s; see kubectl describe pods")

    def _still_matters(self, refusal: str, conditions: dict[str, Object]) -> bool:
        """A Deployment goes on showing refusals from before its template or its size changed."""
        if self.count("updatedReplicas") >= self.deployment["spec"]["replicas"]:
            return False
        pod = _REFUSED_POD.search(refusal)
        newest = _REPLICA_SET.search(conditions.get("Progressing", {}).get("message", ""))
        return not (pod and newest) or pod[1].startswith(f"{newest[1]}-"[:_LONGEST_PREFIX])

    def _current_pods(self) -> list[Object]:
        """The live pods of the wanted template, sorted so that each report names the same pod."""
        wanted = _template(self.deployment["spec"]["template"])
        pods = [
            pod
            for pod in self.pods
            if _template(pod) == wanted
            and "deletionTimestamp" not in pod["metadata"]
            and pod["status"].get("phase") not in ("Failed", "Succeeded")
        ]
        return sorted(pods, key=lambda pod: pod["metadata"]["name"])


def _advice(refusal: str) -> str:
    if "restricted" in refusal and "SETUID" in refusal:
        return _FOR_IMAGES
    if "exceeded quota" in refusal:
        return _FOR_A_QUOTA
    if "failed quota" in refusal:
        return _FOR_LIMITS
    return ""


def _pod_problems(pod: Object) -> Iterator[Problem]:
    name, status = pod["metadata"]["name"], pod["status"]
    if (scheduled := conditions_of(pod).get("PodScheduled", {})).get("reason") == "Unschedulable":
        yield Problem("Unschedulable", f"pod {name}: {scheduled.get('message', 'no node fits')}")
    for container in status.get("initContainerStatuses", []) + status.get("containerStatuses", []):
        if container["ready"]:
            continue
        where = f"pod {name}, container {container['name']}"
        waiting = container.get("state", {}).get("waiting", {})
        detail = waiting.get("message") or waiting.get("reason")
        if waiting.get("reason") in _PULL_REASONS:
            yield Problem("ImagePullFailed", f"{where}: image {container['image']}: {detail}")
        elif waiting.get("reason") in _START_REASONS:
            yield Problem("StartFailed", f"{where}: {detail}")
        for state in ("state", "lastState"):
            if (end := container.get(state, {}).get("terminated")) and end["exitCode"] != 0:
                # The end of a log or a traceback is what names the cause.
                cause = end.get("message", "").strip()[-_LOG_CHARACTERS:] or end.get("reason")
                if end.get("reason") == "OOMKilled":
                    cause = "it needs a higher memory limit or fewer slots, since it was OOMKilled"
                yield Problem("Crashed", f"{where} exited with code {end['exitCode']}: {cause}")


def conditions_of(obj: Object) -> dict[str, Object]:
    return {each["type"]: each for each in obj.get("status", {}).get("conditions", [])}


def _template(pod: Object) -> object:
    return pod["metadata"].get("annotations", {}).get(names.TEMPLATE_ANNOTATION)
