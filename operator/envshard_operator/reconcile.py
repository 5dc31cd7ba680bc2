"""Brings one set's children and status in line with its spec, whatever happened before."""

import json
import logging
from datetime import UTC, datetime
from typing import Any

import aiohttp

from envshard_operator import names, status
from envshard_operator.api import Api
from envshard_operator.children import Applied, Blocked, Children
from envshard_operator.diagnosis import Problem, Workload
from envshard_operator.monitoring import Metrics
from envshard_operator.names import Object
from envshard_operator.objects import manifests
from envshard_operator.objects.pods import Defaults, has_sandboxes
from envshard_operator.scaling.autoscaler import Autoscaler
from envshard_operator.scaling.loads import PodReader, is_running
from envshard_operator.scaling.sizing import Size
from envshard_operator.status import Findings
from envshard_operator.workqueue import Key, Outcome

log = logging.getLogger(__name__)

_DELETION_COST = "controller.kubernetes.io/pod-deletion-cost"
_HIGHEST_COST, _MAX_DEPTH = 2**31 - 1, 64
_NO_SANDBOXES = (
    "the cluster's administrator has not said how a pod may make sandboxes; set the chart's "
    "sandbox.seccompProfile, sandbox.appArmorProfile or sandbox.runtimeClassName"
)


class Reconciler:
    def __init__(
        self,
        api: Api,
        defaults: Defaults,
        reader: PodReader,
        autoscaler: Autoscaler,
        metrics: Metrics,
    ) -> None:
        self._api, self._defaults, self._reader = api, defaults, reader
        self._autoscaler, self._metrics = autoscaler, metrics
        self._applied: dict[Key, Applied] = {}  # A cache, which only saves requests.

    async def reconcile(self, key: Key) -> Outcome:
        try:
            outcome = await self._reconcile(key)
        except Exception:
            self._metrics.reconciles.labels("error").inc()
            raise
        self._metrics.reconciles.labels("ok").inc()
        return outcome

    async def _reconcile(self, key: Key) -> Outcome:
        shard_set = await self._api.get(names.KIND, *key)
        if shard_set is None or "deletionTimestamp" in shard_set["metadata"]:
            self._applied.pop(key, None)  # The garbage collector removes the children.
            self._metrics.statuses.pop(key, None)
            self._autoscaler.forget(key)
            return Outcome.GONE
        children = Children(self._api, shard_set, self._applied.setdefault(key, {}))
        try:
            found = await self._converge(key, shard_set, children)
        except (OSError, aiohttp.ClientError):  # The API server's trouble says nothing of the set.
            raise
        except Exception as error:
            if not isinstance(error, Blocked):
                log.exception("%s: an unexpected error", key)
                error = Blocked("OperatorError", f"the operator cannot handle this set: {error!r}")
            running = await self._api.get("Deployment", *key)
            shards = Workload(running) if running and names.owns(shard_set, running) else None
            found = Findings(shards, blocked=error.problem, ca=shard_set["status"].get("ca"))
        await self._report(key, shard_set, found)
        return Outcome.RETRY if found.blocked else Outcome.DONE

    async def _converge(self, key: Key, shard_set: Object, children: Children) -> Findings:
        spec = shard_set["spec"]
        if has_sandboxes(spec) and not self._defaults.sandbox_pod:
            raise Blocked("SandboxNotAllowed", _NO_SANDBOXES)
        _check_spec(spec)
        self._check_accounts(key, spec)
        tls, ca = await children.tls()
        token, snapshot_key = await children.token(), await children.snapshot_key()
        await children.check_code()

        live = await children.read("Deployment", key.name)
        current = live["spec"]["replicas"] if live else 0
        size = await self._size(key, shard_set, children, current)
        if size.shards < current:
            await self._rank_for_deletion(await children.pods(names.SET_LABEL))
        wanted = manifests.shards(shard_set, token, self._defaults, snapshot_key, size.shards, tls)
        shards = await _workload(
            children, await children.apply(wanted, live, self._defaults), names.SET_LABEL
        )

        gateway = None
        if not spec["gateway"]["enabled"]:
            await children.remove(manifests.gateway(shard_set, token, self._defaults))
        # A gateway that started during the rollout could connect to the old env, and keep to it.
        elif shards.rolled:
            live = await children.read("Deployment", names.gateway_name(key.name))
            wanted = manifests.gateway(shard_set, token, self._defaults, tls)
            gateway = await _workload(
                children, await children.apply(wanted, live, self._defaults), names.GATEWAY_LABEL
            )

        # Until the set has worked on the new code, `envshard deploy` may go back to the old.
        if shards.ready and (size.shards or "shards" in spec) and (not gateway or gateway.ready):
            await children.remove_unused_code()
        trouble = self._autoscaler.trouble(key)
        problem = Problem("LoadUnknown", f"{trouble}; the set does not shrink") if trouble else None
        return Findings(shards, gateway, problem, size, ca)

    def _check_accounts(self, key: Key, spec: Object) -> None:
        for template in (spec["podTemplate"], spec["gateway"]["podTemplate"]):
            for name in map(template.get("spec", {}).get, ("serviceAccountName", "serviceAccount")):
                if (key.namespace, name) == self._defaults.own_account:
                    message = f"podTemplate names {name}, which is the operator's own account"
                    raise Blocked("AccountNotAllowed", message)

    async def _size(self, key: Key, shard_set: Object, children: Children, current: int) -> Size:
        spec = shard_set["spec"]
        if "shards" in spec:
            self._autoscaler.forget(key)
            return Size(spec["shards"], "Specified", f"spec.shards is {spec['shards']}")
        shards = await children.pods(names.SET_LABEL)
        gateways = await children.pods(names.GATEWAY_LABEL) if spec["gateway"]["enabled"] else []
        return await self._autoscaler.size(key, shard_set, current, shards, gateways)

    async def _rank_for_deletion(self, pods: list[Object]) -> None:
        """A ReplicaSet that shrinks removes the pods of the lowest cost."""
        pods = [p for p in pods if is_running(p) and "deletionTimestamp" not in p["metadata"]]
        for pod, load in zip(pods, await self._reader.loads(pods), strict=True):
            cost = min(load.used, _HIGHEST_COST) if load else _HIGHEST_COST
            if pod["metadata"].get("annotations", {}).get(_DELETION_COST, "0") != str(cost):
                await self._api.annotate(pod | {"kind": "Pod"}, {_DELETION_COST: str(cost)})

    async def _report(self, key: Key, shard_set: Object, found: Findings) -> None:
        now = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
        self._metrics.statuses[key] = new = status.derive(shard_set, found, now)
        if new == shard_set.get("status"):
            return
        # A merge patch keeps a field that is left out, and removes one that is null.
        await self._api.write_status(shard_set, {"ca": None, "release": None} | new)
        for event in (status.resize_event(shard_set, new, now), status.event(shard_set, new, now)):
            if event:
                log.info("%s: %s: %r", key, event["reason"], event["message"])
                await self._api.create(event)


def _check_spec(spec: Object) -> None:
    """Checks the rules that the CRD's schema cannot express."""
    level: list[Any] = [spec]
    for _ in range(_MAX_DEPTH):
        parts = (each.values() if isinstance(each, dict) else each for each in level)
        level = [part for each in parts for part in each if isinstance(part, dict | list)]
    if level:
        raise Blocked("InvalidSpec", f"the spec is nested deeper than {_MAX_DEPTH} levels")
    if "kwargsJson" in (env := spec["env"]):
        if env["kwargs"]:
            raise Blocked("InvalidSpec", "a set has env.kwargs or env.kwargsJson, and not both")
        try:
            is_an_object = isinstance(json.loads(env["kwargsJson"]), dict)
        except (ValueError, RecursionError) as error:
            raise Blocked("InvalidSpec", f"env.kwargsJson is not JSON: {error}") from None
        if not is_an_object:
            raise Blocked("InvalidSpec", "env.kwargsJson must be a JSON object")


async def _workload(children: Children, deployment: Object, label: str) -> Workload:
    """The pods are listed only if the Deployment is not ready, since they may show why."""
    workload = Workload(deployment)
    return workload if workload.ready else Workload(deployment, await children.pods(label))
