"""The routes that need no token: a shard's probes and its metrics."""

from collections.abc import Iterator

import msgspec
from fastapi import APIRouter, Response
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, Metric, generate_latest
from prometheus_client.core import CounterMetricFamily as Counter
from prometheus_client.core import GaugeMetricFamily as Gauge
from prometheus_client.core import SummaryMetricFamily as Summary
from prometheus_client.registry import Collector

from envpod import vitals as v
from envpod.supervisor.supervisor import Supervisor


class _Metrics(Collector):
    """Reads the worker's shared memory at each scrape, so that stepping pays for no metrics."""

    def __init__(self, supervisor: Supervisor) -> None:
        self._supervisor = supervisor

    def collect(self) -> Iterator[Metric]:
        shard, vitals = self._supervisor, self._supervisor.vitals
        yield Counter("envshard_steps", "Env steps, replayed ones too.", vitals[v.STEPS])
        yield Counter("envshard_resets", "Env resets.", vitals[v.RESETS])
        yield Counter("envshard_errors", "Env calls that raised.", vitals[v.ERRORS])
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
        yield Gauge("envshard_draining", "1 while the shard drains.", shard.draining)


def probe_routes(supervisor: Supervisor) -> APIRouter:
    router = APIRouter(include_in_schema=False)
    registry = CollectorRegistry()
    registry.register(_Metrics(supervisor))

    @router.get("/healthz")
    async def healthz() -> Response:
        return Response(msgspec.json.encode(supervisor.health()), media_type="application/json")

    @router.get("/readyz")
    async def readyz() -> Response:
        if supervisor.draining:
            return Response("draining\n", 503)
        made_once = supervisor.serving or supervisor.restarts
        return Response("ready\n") if made_once else Response("making the env\n", 503)

    @router.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(registry), media_type=CONTENT_TYPE_LATEST)

    return router
