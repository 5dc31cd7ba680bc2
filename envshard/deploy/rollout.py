"""Writes a set and its code, and waits until the shards run it. If they fail, it rolls back."""

import json
import re
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from http import HTTPStatus
from typing import Any, TypeVar

from envshard.deploy import changes, manifests
from envshard.deploy.logs import PodLogs
from envshard.deploy.manifests import DeployFlags, Object
from envshard.deploy.packing import Package
from envshard.deploy.pods import read_shards
from envshard.errors import EnvShardError, Unavailable
from envshard.formats import RELEASE
from envshard.kube.api import KubernetesApi, ask_for, explanation, sets_path
from envshard.net.http import StatusError
from envshard.protocol import VERSION

_OPERATOR_SECONDS = 60
# What a pod may take on top of its start timeout, to get a new node and pull a large image.
_SCHEDULE_SECONDS = 600
_REPEAT_SECONDS = 2.0
_QUOTA_SECONDS = 30  # Pods that are leaving count against a quota until they are gone.
_PAUSES = 0.5, 1, 2, 4, 8  # Before each new try, after the API server has said 429 or 5xx.
# Until a deploy has worked, this annotation holds the spec to go back to, or null for a new set.
_FALLBACK = "envshard.dev/fallback"
_CRASHED_CONTAINER = re.compile(r"pod ([-a-z0-9]+), container ([-a-z0-9]+) exited")

T = TypeVar("T")


class Rollout:
    def __init__(
        self, api: KubernetesApi, namespace: str, name: str, say: Callable[[str], None]
    ) -> None:
        self._api, self._namespace, self._name, self._say = api, namespace, name, say
        self._path, self._target = f"{sets_path(namespace)}/{name}", f"k8s://{namespace}/{name}"

    def deploy(self, package: Package, flags: DeployFlags) -> None:
        written = self._retrying(partial(self._begin, package, flags))
        is_uploaded = False
        try:
            self._check_nothing_was_dropped(written, flags)
            self._retrying(partial(self._upload, written, package))
            is_uploaded = True
            self._wait(written, package)
        except BaseException as error:
            # After Ctrl-C, a rollout goes on if all its code is uploaded. If not, it would be
            # stuck, so it is undone.
            has_failed = isinstance(error, EnvShardError | ValueError)
            if has_failed or not is_uploaded:
                self._retrying(partial(self._undo, written))
            if not has_failed:
                raise
            fate = (
                "it is back as it was when it last worked"
                if _fallback(written)
                else "it has been removed"
            )
            raise Unavailable(f"{self._target} failed, and {fate}: {error}") from None
        # Drops the fallback. If this fails, the next deploy still sees that the set works.
        with suppress(OSError, ValueError):
            self._retrying(partial(self._replace_spec, written, written["spec"], None))

    def _begin(self, package: Package, flags: DeployFlags) -> Any:
        former = self._read()
        labels = former["metadata"].get("labels", {}) if former else manifests.MADE_BY_DEPLOY
        if not manifests.MADE_BY_DEPLOY.items() <= labels.items():
            raise ValueError(
                f"{self._target} was not made by `envshard deploy`; choose another --name"
            )
        spec = manifests.spec(self._name, package, flags, former["spec"] if former else {})
        user = self._user()
        if former:
            planned = self._replace_spec(former, spec, None, query="?dryRun=All")["spec"]
            for change in changes.describe(former["spec"], planned):
                self._say(f"  {change}")
            if not flags.replace:
                self._check_harm(former, planned, user)
            fallback = former["spec"] if _works(former) else _fallback(former)
            # Going back must not undo encryption.
            if fallback and former["spec"].get("tls", {}).get("enabled"):
                fallback["tls"] = former["spec"]["tls"]
            written = self._replace_spec(former, spec, json.dumps(fallback), user)
        else:
            made = manifests.shard_set(self._namespace, self._name, spec)
            made["metadata"]["annotations"] = {_FALLBACK: "null", changes.DEPLOYED_BY: user}
            written = self._write("POST", sets_path(self._namespace), "create envshardsets", made)
        is_change = former and former["metadata"]["generation"] != written["metadata"]["generation"]
        self._say(f"{'updated' if is_change else 'kept' if former else 'made'} {self._target}")
        return written

    def _check_nothing_was_dropped(self, written: Object, flags: DeployFlags) -> None:
        """The API server leaves out the fields that its CRD lacks, and does not refuse them."""
        spec, stated = written["spec"], flags.stated
        asked = {"code": True, "tls": flags.tls, "sandbox": stated.get("sandbox"), **stated["env"]}
        for name in ("code", "tls", "sandbox", "isolation", "kwargsJson"):
            if asked.get(name) and name not in spec | spec["env"]:
                raise Unavailable(f"the cluster's EnvShard has no {name}; upgrade its chart")

    def _check_harm(self, former: Object, spec: Object, user: str) -> None:
        """`spec` is as the API server would store it."""
        owner = former["metadata"].get("annotations", {}).get(changes.DEPLOYED_BY, user)
        if owner != user:
            raise ValueError(
                f"{self._target} was deployed by {owner}; choose another --name, or pass --replace "
                "to take it over"
            )
        if spec == former["spec"]:
            return
        shards = read_shards(self._api, self._namespace, self._name)
        why = changes.why_trainers_fail(former["spec"], spec)
        others = [
            each.health.release for each in shards if each and each.health.protocol != VERSION
        ]
        if others and not spec["image"]:
            why = why or f"its shards are EnvShard {others[0]}, whose trainers refuse {RELEASE}"
        if why and any(each is None or each.used for each in shards):
            raise ValueError(
                f"{self._target} is in use, and this deploy would cut its trainers off: {why}. "
                "Choose another --name, or pass --replace"
            )

    def _user(self) -> str:
        review = {"apiVersion": "authentication.k8s.io/v1", "kind": "SelfSubjectReview"}
        path = "/apis/authentication.k8s.io/v1/selfsubjectreviews"
        found = self._write("POST", path, "create selfsubjectreviews", review)
        return str(found["status"]["userInfo"]["username"])

    def _undo(self, written: Object) -> None:
        now, metadata = self._read(), written["metadata"]
        if not now or any(now["metadata"][key] != metadata[key] for key in ("uid", "generation")):
            if now and now["spec"] != _fallback(written):
                raise OSError(f"it failed, and someone else has changed {self._target} meanwhile")
        elif fallback := _fallback(written):
            self._replace_spec(now, fallback, None)
        else:
            only_ours = {"preconditions": {"uid": metadata["uid"]}}
            self._write("DELETE", self._path, "delete envshardsets", only_ours)

    def _retrying(self, job: Callable[[], T]) -> T:
        """A write may succeed in spite of its error, so each `job` must be safe to repeat."""
        for pause in _PAUSES:
            try:
                return job()
            except StatusError as error:
                if not _is_transient(error):
                    raise
                self._say(f"the Kubernetes API said {error.status}; trying again")
                time.sleep(pause)
        return job()

    def _wait(self, written: Object, package: Package) -> None:
        began, repeat_at, said = time.monotonic(), 0.0, None
        unrefused_at = began
        longest = written["spec"]["startTimeoutSeconds"] + _SCHEDULE_SECONDS
        while True:
            time.sleep(0.2)
            status, now = self._status(written), time.monotonic()
            state = _true_condition(status)
            if not state:
                if now > (repeat_at or began) + _OPERATOR_SECONDS:
                    raise Unavailable("no operator has answered; does it watch this namespace?")
                continue
            news = f"{state['reason']}: {state['message']}"
            if state["type"] == "Ready" and status["readyShards"]:
                self._say(state["message"])
                return
            # For a pod that fits no node, the cluster may be adding one.
            has_failed = state["type"] == "Degraded" and state["reason"] != "Unschedulable"
            if "exceeded quota" not in state["message"]:
                unrefused_at = now
            elif now < unrefused_at + _QUOTA_SECONDS:
                has_failed = False
            if has_failed or now > began + longest:
                self._show_log(state["message"])
                raise Unavailable(news)
            if news != said and state["reason"] not in ("WaitingForCode", "ScaledToZero"):
                self._say(said := news)
                if state["reason"] == "Unschedulable":
                    self._say(
                        f"each shard requests {written['spec']['resources'].get('requests', {})}; "
                        f"waiting up to {longest} s for a node. Or stop, and deploy with less"
                    )
            if now >= repeat_at:
                repeat_at = now + _REPEAT_SECONDS
                self._remind(written, package, state["reason"])

    def _remind(self, written: Object, package: Package, reason: str) -> None:
        with suppress(OSError):  # `_wait` calls this again.
            # The ConfigMaps may have been deleted along with an earlier set of this name.
            if reason == "WaitingForCode":
                self._upload(written, package)
            if "autoscale" in written["spec"]:
                self._api.wake(self._namespace, self._name, 1)

    def _status(self, written: Object) -> Object:
        """The set's status, or {} until the operator has seen the spec that was written."""
        try:
            found = self._read()
        except OSError as error:
            self._say(f"the Kubernetes API failed: {error}")
            time.sleep(_REPEAT_SECONDS)
            return {}
        if found is None or found["spec"].get("code") != written["spec"]["code"]:
            raise OSError(f"someone else has changed or deleted {self._target} meanwhile")
        is_current = found["status"]["observedGeneration"] >= written["metadata"]["generation"]
        return found["status"] if is_current else {}

    def _show_log(self, message: str) -> None:
        if found := _CRASHED_CONTAINER.search(message):
            with suppress(OSError, EnvShardError):
                for line in PodLogs(self._api, self._namespace).read(found[1], found[2], tail=25):
                    self._say(f"  {line}")

    def _upload(self, owner: Object, package: Package) -> None:
        path = f"/api/v1/namespaces/{self._namespace}/configmaps"
        for config_map in manifests.config_maps(owner, package):
            with suppress(FileExistsError):
                self._write("POST", path, "create configmaps", config_map)

    def _read(self) -> Any:
        try:
            permission = f"get envshardsets in {self._namespace}"
            return self._api.get(self._path, permission, ask_for("researcher"))
        except StatusError as error:
            if error.status == HTTPStatus.NOT_FOUND:
                raise OSError("the cluster has no EnvShardSet CRD; install the chart") from None
            raise

    def _replace_spec(
        self, former: Object, spec: Object, fallback: str | None, user: str = "", query: str = ""
    ) -> Any:
        """Fails if the set's spec has changed since `former` was read."""
        tests = [
            {"op": "test", "path": f"/metadata/{key}", "value": former["metadata"][key]}
            for key in ("uid", "generation")
        ]
        notes = former["metadata"].get("annotations", {}) | {_FALLBACK: fallback}
        if user:
            notes[changes.DEPLOYED_BY] = user
        parts = {
            "/spec": spec,
            "/metadata/annotations": {k: v for k, v in notes.items() if v is not None},
        }
        patch = [*tests, *({"op": "add", "path": k, "value": v} for k, v in parts.items())]
        return self._write("PATCH", self._path + query, "patch envshardsets", patch)

    def _write(self, method: str, path: str, permission: str, body: Any) -> Any:
        kind = "application/json-patch+json" if method == "PATCH" else "application/json"
        try:
            permission += f" in {self._namespace}"
            return self._api.call(method, path, permission, ask_for("researcher"), body, kind)
        except StatusError as error:
            if _is_transient(error):
                raise
            refusal = FileExistsError if error.status == HTTPStatus.CONFLICT else ValueError
            raise refusal(f"Kubernetes refused it: {explanation(error)}") from None


def _is_transient(error: StatusError) -> bool:
    return error.status == HTTPStatus.TOO_MANY_REQUESTS or error.status >= 500


def _fallback(shard_set: Object) -> Object | None:
    noted = shard_set["metadata"].get("annotations", {}).get(_FALLBACK)
    spec: Object | None = shard_set["spec"] if noted is None else json.loads(noted)
    return spec


def _true_condition(status: Object) -> Object:
    return next((each for each in status.get("conditions", []) if each["status"] == "True"), {})


def _works(shard_set: Object) -> bool:
    """Goes by the status, since an interrupted deploy leaves its fallback on a set that works. A
    set that is scaled to zero counts as working."""
    status = shard_set["status"]
    if status["observedGeneration"] != shard_set["metadata"]["generation"]:
        return False
    state = _true_condition(status)
    is_growing = state.get("reason") == "WaitingForShards" and status["readyShards"] > 0
    return state.get("type") == "Ready" or is_growing
