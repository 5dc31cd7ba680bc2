"""Requests to the Kubernetes API, on plain JSON."""

import json
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from datetime import UTC, datetime
from http import HTTPStatus
from typing import Any, TypeVar

from envshard.errors import AuthError
from envshard.kube.config import Credentials
from envshard.net.http import TIMEOUT, Route, StatusError

API_VERSION = "envshard.dev/v1alpha1"
_RELOAD_SECONDS = 2.0
_WRITE_SECONDS, _PLUGIN_SECONDS = 60.0, 30.0

T = TypeVar("T")


def sets_path(namespace: str) -> str:
    return f"/apis/{API_VERSION}/namespaces/{namespace}/envshardsets"


def ask_for(role: str) -> str:
    return f"ask for the chart's {role} role in that namespace"


class KubernetesApi:
    """Each request names the `permission` that it needs, and the `fix` for lacking it."""

    def __init__(self) -> None:
        self.credentials = Credentials()
        self._lock = threading.Lock()
        self._reloaded_at = -_RELOAD_SECONDS

    def route(self, path: str = "") -> Route:
        return self._with_plugin_timeout(lambda: self.credentials.route(path))

    def get(self, path: str, permission: str, fix: str) -> Any:
        """None if the API says that this very object does not exist."""
        try:
            return self.call("GET", path, permission, fix)
        except StatusError as error:
            if error.status == HTTPStatus.NOT_FOUND and _subject(error) == path.rpartition("/")[2]:
                return None
            raise

    def call(
        self,
        method: str,
        path: str,
        permission: str,
        fix: str,
        body: Any = None,
        content_type: str = "application/json",
    ) -> Any:
        data = None if body is None else json.dumps(body).encode()
        headers = {"Content-Type": content_type} if data else {}

        def attempt() -> Any:
            timeout = _WRITE_SECONDS if data else TIMEOUT
            return json.loads(self.route().send(method, path, headers, data, timeout))

        try:
            try:
                return attempt()
            except StatusError as error:
                if error.status != HTTPStatus.UNAUTHORIZED:
                    raise
            self._with_plugin_timeout(self._reload)
            return attempt()
        except StatusError as error:
            check_permission(error, permission, fix)
            raise

    def wake(self, namespace: str, name: str, shards: int) -> None:
        """Has the operator give an autoscaled set this many shards, within its bounds."""
        metadata = {
            "name": "envshard-wake",
            # The operator watches only the Leases with this label.
            "labels": {"app.kubernetes.io/managed-by": "envshard-operator"},
            "annotations": {"envshard.dev/shards": str(shards)},
        }
        now = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
        lease = {"apiVersion": "coordination.k8s.io/v1", "kind": "Lease", "metadata": metadata}
        # An apply, since a role can limit an apply to one name, which it cannot do for a POST.
        # limit.
        self.call(
            "PATCH",
            f"/apis/coordination.k8s.io/v1/namespaces/{namespace}/leases/{metadata['name']}"
            "?fieldManager=envshard&force=true",
            f"patch the Lease envshard-wake in {namespace}, which wakes the set",
            ask_for("trainer"),
            lease | {"spec": {"holderIdentity": name, "renewTime": now}},
            "application/apply-patch+yaml",
        )

    def _reload(self) -> None:
        """A token file may have been rotated, or a plugin's credential may have expired."""
        if time.monotonic() > self._reloaded_at + _RELOAD_SECONDS:
            self._reloaded_at = time.monotonic()
            self.credentials = Credentials(self.credentials.context)  # Never another cluster.

    def _with_plugin_timeout(self, job: Callable[[], T]) -> T:
        """Runs a `job` that may start an exec plugin, which can wait forever for a login."""
        hung = ConnectionError("the kubeconfig's exec plugin does not return; log in with it")
        if not self._lock.acquire(timeout=_PLUGIN_SECONDS):
            raise hung
        outcome: Future[T] = Future()

        def run() -> None:
            try:
                outcome.set_result(job())
            except Exception as error:
                outcome.set_exception(error)
            finally:
                self._lock.release()

        threading.Thread(target=run, name="envshard-credentials", daemon=True).start()
        if not wait([outcome], _PLUGIN_SECONDS).done:
            raise hung
        return outcome.result()


def check_permission(error: StatusError, permission: str, fix: str) -> None:
    if error.status == HTTPStatus.UNAUTHORIZED:
        raise AuthError("Kubernetes refused your credentials; log in to the cluster again")
    if error.status == HTTPStatus.FORBIDDEN and not any(
        words in error.body for words in ("exceeded quota", "denied the request", "terminated")
    ):
        raise AuthError(f"Kubernetes does not let you {permission}; {fix}")


def explanation(error: StatusError) -> str:
    with suppress(ValueError, KeyError, TypeError):
        return str(json.loads(error.body)["message"])
    return str(error)


def _subject(error: StatusError) -> Any:
    """The name of the object that an error is about. A 404 from a server that is starting, or from
    a balancer in front of it, names none."""
    with suppress(ValueError, KeyError, TypeError):
        return json.loads(error.body)["details"]["name"]
    return None
