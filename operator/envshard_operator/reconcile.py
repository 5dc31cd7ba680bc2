"""Brings one set's children and status in line with its spec, whatever happened before."""

import logging
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime

from envshard_operator import manifests, names, status
from envshard_operator.api import Api, ApiError
from envshard_operator.diagnosis import Problem, Workload
from envshard_operator.names import Object
from envshard_operator.pods import Defaults
from envshard_operator.status import Findings
from envshard_operator.workqueue import Key, Outcome

log = logging.getLogger(__name__)


class Blocked(Exception):
    """The spec can't be applied, for a cause that belongs in the status."""

    def __init__(self, reason: str, message: str) -> None:
        self.problem = Problem(reason, message)


class Reconciler:
    def __init__(self, api: Api, defaults: Defaults) -> None:
        self._api = api
        self._defaults = defaults
        # For each set and child: what was last applied, and the resourceVersion that came of it.
        self._applied: dict[Key, dict[tuple[str, str], tuple[Object, str]]] = {}

    async def reconcile(self, key: Key) -> Outcome:
        shard_set = await self._api.get(names.KIND, *key)
        if shard_set is None or "deletionTimestamp" in shard_set["metadata"]:
            self._applied.pop(key, None)  # The garbage collector removes the children.
            return Outcome.GONE
        try:
            found = await self._converge(shard_set)
        except Blocked as blocked:
            running = await self._api.get("Deployment", *key)
            shards = Workload(running) if running and names.owns(shard_set, running) else None
            found = Findings(shards, blocked=blocked.problem)
        await self._report(shard_set, found)
        return Outcome.RETRY if found.blocked else Outcome.DONE

    async def _converge(self, shard_set: Object) -> Findings:
        secret = await self._token(shard_set)
        key = await self._snapshot_key(shard_set)
        wanted = manifests.shards(shard_set, secret, self._defaults, key)
        shards = await self._run(shard_set, wanted)

        wanted = manifests.gateway(shard_set, secret, self._defaults)
        if not shard_set["spec"]["gateway"]["enabled"]:
            await self._remove(shard_set, wanted)
        elif shards.rolled:  # A gateway started sooner could settle on the env that is leaving.
            return Findings(shards, await self._run(shard_set, wanted))
        return Findings(shards)

    async def _token(self, shard_set: Object) -> Object | None:
        if shard_set["spec"]["auth"]["mode"] == "None":
            return None
        fresh = manifests.token_secret(shard_set, secrets.token_urlsafe(32))
        return await self._own_secret(shard_set, fresh, "TokenMissing")

    async def _snapshot_key(self, shard_set: Object) -> Object | None:
        if shard_set["spec"]["env"].get("snapshots", "Never") == "Never":
            return None
        if not (name := shard_set["spec"].get("snapshotKeySecret")):
            fresh = manifests.snapshot_key_secret(shard_set, secrets.token_urlsafe(32))
            return await self._own_secret(shard_set, fresh, "SnapshotKeyMissing")
        secret = await self._api.get("Secret", _key(shard_set).namespace, name)
        if not (secret and secret.get("data", {}).get("key")):
            message = f'spec.snapshotKeySecret names {name}, but no such Secret has a "key"'
            raise Blocked("SnapshotKeyMissing", message)
        return secret

    async def _own_secret(self, shard_set: Object, fresh: Object, reason: str) -> Object:
        """The Secret as it is, which is `fresh` if there was none."""
        (field,), secret = fresh["stringData"], await self._read_own(shard_set, fresh)
        if secret is None:
            with _refusals(fresh):
                secret = await self._api.create(fresh)
        if not secret.get("data", {}).get(field):
            fix = "add one, or delete the Secret to have it made anew"
            raise Blocked(reason, f'{_title(secret)} has no "{field}"; {fix}')
        return secret

    async def _run(self, shard_set: Object, wanted: list[Object]) -> Workload:
        """Applies a Deployment and what goes with it, unless one of their names is taken."""
        present = [await self._read_own(shard_set, child) for child in wanted]
        deployment, *_ = [
            await self._apply(shard_set, child, live)
            for child, live in zip(wanted, present, strict=True)
        ]
        if (workload := Workload(deployment)).ready:
            return workload
        labels = deployment["spec"]["selector"]["matchLabels"]
        return Workload(deployment, await self._api.pods(_key(shard_set).namespace, labels))

    async def _remove(self, shard_set: Object, unwanted: list[Object]) -> None:
        for child in unwanted:
            live = await self._api.get(child["kind"], *_key(child))
            if live and names.owns(shard_set, live):
                await self._api.delete(live)

    async def _read_own(self, shard_set: Object, child: Object) -> Object | None:
        # Server-side apply would take over a stranger's object, even without force.
        live = await self._api.get(child["kind"], *_key(child))
        if live and not names.owns(shard_set, live):
            fix = "delete it, or give the set another name"
            raise Blocked("NameTaken", f"{_title(child)} exists and is not this set's; {fix}")
        return live

    async def _apply(self, shard_set: Object, child: Object, live: Object | None) -> Object:
        applied = self._applied.setdefault(_key(shard_set), {})
        which = child["kind"], child["metadata"]["name"]
        if live and applied.get(which) == (child, live["metadata"]["resourceVersion"]):
            return live
        # With the UID, it fails if the object was replaced since its owner was checked.
        checked = {"uid": live["metadata"]["uid"]} if live else {}
        with _refusals(child):
            result = await self._api.apply(child | {"metadata": child["metadata"] | checked})
        applied[which] = child, result["metadata"]["resourceVersion"]
        return result

    async def _report(self, shard_set: Object, found: Findings) -> None:
        now = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
        new = status.derive(shard_set, found, now)
        if new == shard_set.get("status"):
            return
        await self._api.write_status(shard_set, new)
        if event := status.event(shard_set, new, now):
            log.info("%s: %s: %r", _key(shard_set), event["reason"], event["message"])
            await self._api.create(event)


@contextmanager
def _refusals(child: Object) -> Iterator[None]:
    try:
        yield
    except ApiError as error:
        if error.code in (409, 429):  # A lost race or a busy server says nothing about the set.
            raise
        # 500 too: it is the answer to an unknown field in a podTemplate.
        raise Blocked("ApplyRefused", f"{_title(child)} was refused: {error}") from error


def _key(obj: Object) -> Key:
    return Key(obj["metadata"]["namespace"], obj["metadata"]["name"])


def _title(obj: Object) -> str:
    return f"{obj['kind']} {obj['metadata']['name']}"
