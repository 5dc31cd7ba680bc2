"""Reads the logs of a set's pods."""

import re
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

from envshard.errors import AuthError
from envshard.kube.api import KubernetesApi, ask_for, check_permission
from envshard.net.http import StatusError

_MAX_LINE_BYTES = 2**16
_LABELS = "envshard.dev%2Fset", "envshard.dev%2Fgateway"

_STAMPED = re.compile(r"(\d{4}-\d\d-\d\dT[\d:]{8})(\.\d+)?(Z|[-+]\d\d:\d\d) (.*)", re.DOTALL)

Run = tuple[str, str, int]
"""One run of a container: the pod's name, the container's name and its restart count."""

Show = Callable[[str, str], None]
"""Takes a pod's name and one of its lines."""


class PodLogs:
    def __init__(self, api: KubernetesApi, namespace: str) -> None:
        self._api, self._namespace = api, namespace
        self._pods = f"/api/v1/namespaces/{namespace}/pods"

    def read(self, pod: str, container: str, tail: int | None, query: str = "") -> Iterator[str]:
        path = f"{self._pods}/{pod}/log?container={container}{query}"
        path += "" if tail is None else f"&tailLines={tail}"
        try:
            with self._api.route().open(path, None if "follow" in query else 30) as response:
                while line := response.readline(_MAX_LINE_BYTES):
                    yield line.decode(errors="replace").rstrip("\r\n")
        except StatusError as error:
            check_permission(error, f"get pods/log in {self._namespace}", ask_for("researcher"))
            raise

    def show_all(self, set_name: str, tail: int | None, show: Show) -> int:
        """Returns how many logs there were."""
        runs = self._runs(set_name)
        for pod, container, _ in runs:
            with suppress(StatusError):  # The pod has gone meanwhile.
                for line in self.read(pod, container, tail):
                    show(pod, line)
        return len(runs)

    def follow_all(self, set_name: str, tail: int | None, show: Show) -> None:
        """Follows the logs until interrupted, also of pods and containers that start later."""
        followed: dict[Run, bool] = {}  # Whether the container is still running.
        refusals: list[AuthError] = []

        def follow(run: Run, tail: int | None) -> None:
            try:
                self._follow(run, tail, show, lambda: followed.get(run, False))
            except AuthError as error:
                refusals.append(error)

        while not refusals:
            with suppress(OSError):
                before, followed = followed, self._runs(set_name)
                for run in followed.keys() - before.keys():
                    threading.Thread(target=follow, args=(run, tail), daemon=True).start()
                tail = None  # A later container is shown from its start.
            time.sleep(1)
        raise refusals[0]

    def _follow(
        self, run: Run, tail: int | None, show: Show, is_running: Callable[[], bool]
    ) -> None:
        """A proxy may end a quiet stream, so the log is opened again from its last line's time."""
        pod, container, _ = run
        last = shown = ""
        while True:
            query = "&follow=true&timestamps=true" + (f"&sinceTime={last[:19]}Z" if last else "")
            with suppress(OSError):
                for line in self.read(pod, container, None if last else tail, query):
                    if stamped := _STAMPED.fullmatch(line):
                        clock, fraction, zone, line = stamped.groups()  # In the node's own zone.
                        when = datetime.fromisoformat(clock + zone).astimezone(UTC)
                        last = f"{when:%Y-%m-%dT%H:%M:%S}{fraction or '.':0<10}"
                    if not shown or last > shown:
                        show(pod, line)
            shown = last
            time.sleep(2)  # After this, `follow_all` has seen whether the container has ended.
            if not is_running():
                return

    def _runs(self, set_name: str) -> dict[Run, bool]:
        """The run of each container that has started, and whether it is still running."""
        permission, fix = f"list pods in {self._namespace}", ask_for("researcher")
        paths = (f"{self._pods}?labelSelector={label}%3D{set_name}" for label in _LABELS)
        pods = [
            pod for path in paths for pod in self._api.call("GET", path, permission, fix)["items"]
        ]
        runs = {}
        for pod in pods:
            name, status = pod["metadata"]["name"], pod["status"]
            first = status.get("initContainerStatuses", [])
            for each in first + status.get("containerStatuses", []):
                if each["name"] in ("unpack", "envpod") and _has_started(each):
                    runs[name, each["name"], each["restartCount"]] = "running" in each["state"]
        return runs


def _has_started(container: Any) -> bool:
    return "waiting" not in container["state"] or "terminated" in container.get("lastState", {})
