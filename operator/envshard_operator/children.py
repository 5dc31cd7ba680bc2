"""Reads and writes one set's children, and never touches an object that is not the set's own."""

import base64
import secrets
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import UTC, datetime

from envshard_operator import names
from envshard_operator.api import Api, ApiError
from envshard_operator.diagnosis import Problem
from envshard_operator.names import Object
from envshard_operator.objects import certificates, manifests, upgrades
from envshard_operator.objects.pods import Defaults, offers_tls

Applied = dict[tuple[str, str], tuple[Object, str]]
"""By a child's kind and name: the object last applied, and its resourceVersion after that."""


class Blocked(Exception):
    """The spec can't be applied, for a cause that belongs in the status."""

    def __init__(self, reason: str, message: str) -> None:
        self.problem = Problem(reason, message)


class Children:
    def __init__(self, api: Api, shard_set: Object, applied: Applied) -> None:
        self._api, self._set, self._applied = api, shard_set, applied
        self._name, self._namespace = (shard_set["metadata"][k] for k in ("name", "namespace"))

    async def read(self, kind: str, name: str) -> Object | None:
        # Server-side apply would take over someone else's object, even without force.
        live = await self._api.get(kind, self._namespace, name)
        if live and not names.owns(self._set, live):
            fix = "delete it, or give the set another name"
            raise Blocked("NameTaken", f"{kind} {name} exists and is not this set's; {fix}")
        return live

    async def pods(self, label: str) -> list[Object]:
        return await self._api.find("Pod", self._namespace, {label: self._name})

    async def token(self) -> Object | None:
        if self._set["spec"]["auth"]["mode"] == "None":
            return None
        fresh = manifests.token_secret(self._set, secrets.token_urlsafe(32))
        return await self._own_secret(fresh, "TokenMissing")

    async def snapshot_key(self) -> Object | None:
        if self._set["spec"]["env"].get("snapshots") == "Never":
            return None
        if not (name := self._set["spec"].get("snapshotKeySecret")):
            has_one = await self.read("Secret", names.snapshot_key_name(self._name))
            root = secrets.token_bytes() if has_one else await self._root_key()
            fresh = manifests.snapshot_key_secret(self._set, root)
            return await self._own_secret(fresh, "SnapshotKeyMissing")
        secret = await self._api.get("Secret", self._namespace, name)
        if not (secret and secret.get("data", {}).get("key")):
            message = f'spec.snapshotKeySecret names {name}, but no such Secret has a "key"'
            raise Blocked("SnapshotKeyMissing", message)
        return secret

    async def tls(self) -> tuple[Object | None, str | None]:
        """The Secret with the pods' key, and the CA that clients are to trust."""
        if not offers_tls(self._set["spec"]):
            return None, None
        if name := self._set["spec"].get("tls", {}).get("secretName"):
            return await self._given_certificate(name)
        fresh = manifests.tls_secret(self._set, certificates.new_keys())
        secret = await self._own_secret(fresh, "CertificateMissing")
        live = await self.read("ConfigMap", names.tls_name(self._name))
        present, now = (live or {}).get("data", {}), datetime.now(UTC)
        try:
            files = certificates.renewed(
                present, _decoded(secret), self._namespace, self._name, now
            )
        except (ValueError, TypeError) as error:
            message = f"Secret {secret['metadata']['name']} has a broken key ({error}); delete it"
            raise Blocked("CertificateMissing", message) from None
        await self._apply(manifests.tls_config_map(self._set, files), live)
        return secret, files["ca.crt"]

    async def _given_certificate(self, name: str) -> tuple[Object, str | None]:
        secret = await self._api.get("Secret", self._namespace, name) or {}
        files, host = _decoded(secret), certificates.server_name(self._namespace, self._name)
        if not (files.get("tls.crt") and files.get("tls.key")):
            message = (
                f"spec.tls.secretName names {name}, but no such Secret has tls.crt and tls.key"
            )
            raise Blocked("CertificateMissing", message)
        if not certificates.has_name(files["tls.crt"], host):
            message = f"the certificate in Secret {name} must have the DNS name {host}"
            raise Blocked("CertificateMissing", message)
        return secret, files.get("ca.crt", b"").decode(errors="replace") or None

    async def check_code(self) -> None:
        """The code may still be on its way: `envshard deploy` writes the set before the ConfigMaps,
        since they name the set as their owner."""
        for name in self._set["spec"].get("code", {}).get("configMaps", []):
            if not await self._api.get("ConfigMap", self._namespace, name):
                message = f"the ConfigMap {name} is missing; if no upload is running, deploy again"
                raise Blocked(names.WAITING_FOR_CODE, message)

    async def remove_unused_code(self) -> None:
        found = await self._api.find("ConfigMap", self._namespace, {names.CODE_LABEL: self._name})
        wanted = self._set["spec"].get("code", {}).get("configMaps", [])
        former = [each for each in found if each["metadata"]["name"] not in wanted]
        pods = await self.pods(names.SET_LABEL) if former else []
        mounted = {name for pod in pods for name in _projected_config_maps(pod)}
        for each in former:
            if each["metadata"]["name"] not in mounted and names.owns(self._set, each):
                await self._api.delete(each | {"kind": "ConfigMap"})

    async def apply(
        self, wanted: list[Object], deployment: Object | None, defaults: Defaults
    ) -> Object:
        """Applies a Deployment and what goes with it, unless one of their names is taken."""
        others = [await self.read(each["kind"], each["metadata"]["name"]) for each in wanted[1:]]
        settled = upgrades.settle_template(self._set, wanted[0], deployment, defaults)
        pairs = zip([settled, *wanted[1:]], [deployment, *others], strict=True)
        applied, *_ = [await self._apply(child, live) for child, live in pairs]
        return applied

    async def remove(self, unwanted: Sequence[Object]) -> None:
        for child in unwanted:
            live = await self._api.get(child["kind"], self._namespace, child["metadata"]["name"])
            if live and names.owns(self._set, live):
                await self._api.delete(live)

    async def _root_key(self) -> bytes:
        if (secret := await self._api.get("Secret", self._namespace, names.ROOT_KEY)) is None:
            fresh = manifests.root_key_secret(self._namespace, secrets.token_urlsafe(32))
            # If another set creates the Secret first, this reconcile is retried.
            with _refusals(fresh):
                secret = await self._api.create(fresh)
        if not (root := _decoded(secret).get("root")):
            raise _missing_field("SnapshotKeyMissing", names.ROOT_KEY, "root")
        return root

    async def _own_secret(self, fresh: Object, reason: str) -> Object:
        """Returns the existing Secret, or creates `fresh` if there is none."""
        name = fresh["metadata"]["name"]
        if (secret := await self.read("Secret", name)) is None:
            with _refusals(fresh):
                secret = await self._api.create(fresh)
        for field in fresh["stringData"]:
            if not secret.get("data", {}).get(field):
                raise _missing_field(reason, name, field)
        return secret

    async def _apply(self, child: Object, live: Object | None) -> Object:
        which = child["kind"], child["metadata"]["name"]
        if live and self._applied.get(which) == (child, live["metadata"]["resourceVersion"]):
            return live
        # With the UID, the apply fails if the object was replaced since its owner was checked.
        checked = {"uid": live["metadata"]["uid"]} if live else {}
        with _refusals(child):
            result = await self._api.apply(child | {"metadata": child["metadata"] | checked})
        self._applied[which] = child, result["metadata"]["resourceVersion"]
        return result


def _missing_field(reason: str, secret_name: str, field: str) -> Blocked:
    fix = "add one, or delete the Secret to have it made anew"
    return Blocked(reason, f'Secret {secret_name} has no "{field}"; {fix}')


def _decoded(secret: Object) -> dict[str, bytes]:
    return {name: base64.b64decode(text) for name, text in secret.get("data", {}).items()}


def _projected_config_maps(pod: Object) -> Iterator[str]:
    for volume in pod["spec"].get("volumes", []):
        for source in volume.get("projected", {}).get("sources") or []:
            yield source.get("configMap", {}).get("name", "")


@contextmanager
def _refusals(child: Object) -> Iterator[None]:
    try:
        yield
    except ApiError as error:
        if error.code in (409, 429):  # A lost race or a busy server says nothing about the set.
            raise
        # Even a 500 is a refusal: it is the answer to an unknown field in a podTemplate.
        title = f"{child['kind']} {child['metadata']['name']}"
        raise Blocked("ApplyRefused", f"{title} was refused: {error}") from error
