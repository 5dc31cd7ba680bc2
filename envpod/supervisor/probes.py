"""The routes that describe a shard: its probes, its metrics and, with the token, its clients."""

import time
from collections.abc import Iterator, Mapping
from typing import Any

import msgspec
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, Metric, generate_latest
from prometheus_client.core import CounterMetricFamily as Counter
from prometheus_client.core import GaugeMetricFamily as Gauge
from prometheus_client.core import SummaryMetricFamily as Summary
from prometheus_client.registry import Collector
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from envpod import vitals as v
from envpod.supervisor.supervisor import Supervisor
from envpod.tls import Certificate
from envshard.protocol import CLIENTS_PATH

_SIGNS = {"positive": v.POSITIVE_RETURNS, "negative": v.NEGATIVE_RETURNS}
# Each metric has a name, a help text, perhaps a label, and a vital for each value of the label.
_OF_EPISODES: list[tuple[str, str, str | None, Mapping[Any, int]]] = [
    ("episodes", "Episodes that ended.", None, {"": v.EPISODES}),
    ("episode_steps", "The sum of their lengths.", None, {"": v.EPISODE_STEPS}),
    ("episode_returns", "The sum of their returns, without the sign.", "sign", _SIGNS),
    ("episode_tool_errors", "Tool calls that raised.", None, {"": v.TOOL_ERRORS}),
    ("episodes_lost", "Episodes that clients have reported lost.", "cause", v.LOST),
]


class _Metrics(Collector):
    """Reads the worker's shared memory at each scrape, so that stepping pays for no metrics."""

    def __init__(self, supervisor: Supervisor) -> None:
        self._supervisor, self._started = supervisor, time.time()

    def collect(self) -> Iterator[Metric]:
        shard, vitals = self._supervisor, self._supervisor.vitals
        yield Counter("envshard_steps", "Env steps, replayed ones too.", vitals[v.STEPS])
        yield Counter("envshard_resets", "Env resets.", vitals[v.RESETS])
        yield Counter("envshard_errors", "Env calls that raised.", vitals[v.ERRORS])
        yield Counter("envshard_tool_errors", "Tool calls that raised.", vitals[v.TOOL_ERRORS])
        yield Counter("envshard_worker_restarts", "Workers that were replaced.", shard.restarts)
        yield Summary(
            "envshard_env_call_seconds",
            "Time in env calls.",
            vitals[v.CALLS],
            vitals[v.CALL_SECONDS],
        )
        for unit, total in (("seconds", v.SNAPSHOT_SECONDS), ("bytes", v.SNAPSHOT_BYTES)):
            text = f"The {unit} that snapshots take."
            yield Summary(f"envshard_snapshot_{unit}", text, vitals[v.SNAPSHOTS], vitals[total])
        cpu, calls = shard.cpu.ratio, shard.calls.ratio
        yield Gauge("envshard_cpu_ratio", "Share of one core that the worker used, over 5 s.", cpu)
        yield Gauge("envshard_concurrency_ratio", "Share of concurrency in use, over 5 s.", calls)
        yield Gauge("envshard_busy_ratio", "The larger of the last two.", max(cpu, calls))
        yield Gauge(
            "envshard_concurrency", "Env calls that may run at once.", vitals[v.CONCURRENCY]
        )
        yield Gauge("envshard_calls_running", "Env calls that are running.", shard.running_calls)
        yield Gauge("envshard_slots", "Slots that the shard offers.", shard.settings.slots)
        yield Gauge("envshard_slots_used", "Slots that clients hold.", vitals[v.USED])
        yield Gauge("envshard_slots_wanted", "Slots that clients wait for.", vitals[v.WANTED])
        yield Gauge("envshard_draining", "1 while the shard drains.", shard.draining)
        yield Gauge("envshard_start_time_seconds", "When the shard started.", self._started)
        text = "Slots whose lease ran out, of a gateway that vanished."
        yield Counter("envshard_abandoned_gateway_slots", text, vitals[v.ABANDONED_BY_GATEWAYS])
        yield from self._of_episodes()

    def _of_episodes(self) -> Iterator[Metric]:
        """Labelled with the env's code, so that a fall in returns can be traced to a deploy."""
        vitals, names = self._supervisor.vitals, ["code", "fingerprint"]
        code = [each or "" for each in self._supervisor.code]
        for name, text, label, fields in _OF_EPISODES:
            family = Counter(f"envshard_{name}", text, labels=[*names, label] if label else names)
            for value, field in fields.items():
                family.add_metric([*code, value], vitals[field])
            yield family


def probe_routes(supervisor: Supervisor, certificate: Certificate | None) -> list[Route]:
    registry = CollectorRegistry()
    registry.register(_Metrics(supervisor))

    async def healthz(_: Request) -> Response:
        health = supervisor.health()
        if certificate:
            health.tls, health.offers_tls = certificate.is_demanded, True
        return Response(msgspec.json.encode(health), media_type="application/json")

    async def readyz(_: Request) -> Response:
        if supervisor.draining:
            return Response("draining\n", 503)
        made_once = supervisor.serving or supervisor.restarts
        return Response("ready\n") if made_once else Response("making the env\n", 503)

    async def clients(_: Request) -> Response:
        return Response(msgspec.json.encode(supervisor.usages()), media_type="application/json")

    async def metrics(_: Request) -> Response:
        return Response(generate_latest(registry), media_type=CONTENT_TYPE_LATEST)

    paths = {"/healthz": healthz, "/readyz": readyz, "/metrics": metrics, CLIENTS_PATH: clients}
    return [Route(path, endpoint) for path, endpoint in paths.items()]
