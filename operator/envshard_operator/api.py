"""The few Kubernetes calls that the operator makes, on plain JSON."""

import asyncio
import json
import re
from collections import defaultdict
from typing import Any

from kubernetes.aio.client import ApiClient

from envshard_operator import names
from envshard_operator.names import Object

_TIMEOUT_SECONDS = 30
_CALLS_AT_ONCE = 4  # For one namespace, whose admission webhooks may be slow.
_NAMESPACE = re.compile(r"/namespaces/([^/]+)")
_ROOTS = {
    names.KIND: f"/apis/{names.API_VERSION}",
    "Deployment": "/apis/apps/v1",
    "PodDisruptionBudget": "/apis/policy/v1",
    "Lease": "/apis/coordination.k8s.io/v1",
    "NetworkPolicy": "/apis/networking.k8s.io/v1",
    **dict.fromkeys(("ConfigMap", "Event", "Pod", "Secret", "Service"), "/api/v1"),
}


class ApiError(OSError):
    def __init__(self, code: int, message: str) -> None:
        super().__init__(message)
        self.code = code


class Api:
    def __init__(self, client: ApiClient) -> None:
        self._client = client
        self._limits: dict[str, asyncio.Semaphore] = defaultdict(
            lambda: asyncio.Semaphore(_CALLS_AT_ONCE)
        )

    async def has_crd(self) -> bool:
        return await self._get(_ROOTS[names.KIND]) is not None

    async def get(self, kind: str, namespace: str, name: str) -> Object | None:
        return await self._get(f"{_collection(kind, namespace)}/{name}")

    async def find(self, kind: str, namespace: str, labels: dict[str, str]) -> list[Object]:
        selector = ",".join(f"{key}={value}" for key, value in labels.items())
        found = await self._call("GET", _collection(kind, namespace), labelSelector=selector)
        return list(found["items"] or [])

    async def create(self, obj: Object) -> Object:
        path = _collection(obj["kind"], obj["metadata"]["namespace"])
        return await self._call("POST", path, obj, fieldManager=names.MANAGER)

    async def replace(self, obj: Object) -> Object:
        """Fails if the object has changed since it was read."""
        return await self._call("PUT", _path(obj), obj)

    async def apply(self, obj: Object) -> Object:
        patch = "application/apply-patch+yaml"
        return await self._call(
            "PATCH", _path(obj), obj, patch, fieldManager=names.MANAGER, force="true"
        )

    async def annotate(self, obj: Object, annotations: dict[str, str]) -> None:
        body = {"metadata": {"annotations": annotations}}
        await self._call("PATCH", _path(obj), body, "application/merge-patch+json")

    async def delete(self, obj: Object) -> None:
        await self._call("DELETE", _path(obj), {"preconditions": {"uid": obj["metadata"]["uid"]}})

    async def write_status(self, obj: Object, status: Object) -> None:
        # The UID keeps this status off a new set of the same name.
        body = {"metadata": {"uid": obj["metadata"]["uid"]}, "status": status}
        await self._call("PATCH", f"{_path(obj)}/status", body, "application/merge-patch+json")

    async def _get(self, path: str) -> Object | None:
        try:
            return await self._call("GET", path)
        except ApiError as error:
            if error.code == 404:
                return None
            raise

    async def _call(
        self,
        method: str,
        path: str,
        body: Object | None = None,
        content_type: str = "application/json",
        **query: str,
    ) -> Object:
        request = await self._client.param_serialize(
            method,
            path,
            query_params=list(query.items()),
            header_params={"Accept": _accepted(path), "Content-Type": content_type},
            body=body,
            auth_settings=["BearerToken"],
        )
        namespace = found[1] if (found := _NAMESPACE.search(path)) else ""
        async with self._limits[namespace]:
            response: Any = await self._client.call_api(*request, _request_timeout=_TIMEOUT_SECONDS)
            data = await response.read()
        if response.status >= 400:
            raise ApiError(response.status, _explanation(data))
        return dict(json.loads(data))


def _collection(kind: str, namespace: str) -> str:
    plural = "networkpolicies" if kind == "NetworkPolicy" else f"{kind.lower()}s"
    return f"{_ROOTS[kind]}/namespaces/{namespace}/{plural}"


def _accepted(path: str) -> str:
    """The Accept header. A ConfigMap may hold a megabyte of code, so only its metadata is asked
    for, unless it is the one with a set's certificates."""
    resource, *name = path.removeprefix("/api/v1/namespaces/").split("/")[1:]
    if resource != "configmaps" or path.endswith(names.tls_name("")):
        return "application/json"
    form = "PartialObjectMetadata" if name else "PartialObjectMetadataList"
    return f"application/json;as={form};g=meta.k8s.io;v=v1,application/json"


def _path(obj: Object) -> str:
    return f"{_collection(obj['kind'], obj['metadata']['namespace'])}/{obj['metadata']['name']}"


def _explanation(data: bytes) -> str:
    try:
        return str(json.loads(data)["message"])
    except (ValueError, KeyError, TypeError):  # Not a Status: a load balancer's page, say.
        return data.decode(errors="replace").strip()
