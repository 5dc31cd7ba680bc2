"""The operator's /healthz and /metrics."""

from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager

from aiohttp import web
from prometheus_client import CollectorRegistry, Counter, Metric, generate_latest
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from envshard_operator.names import Object
from envshard_operator.workqueue import Key

_COUNTS = {"wanted": "wantedShards", "ready": "readyShards"}


class Metrics(Collector):
    def __init__(self) -> None:
        self.statuses: dict[Key, Object] = {}
        self.registry = CollectorRegistry()
        self.reconciles = Counter(
            "envshard_operator_reconciles", "Reconciles.", ["result"], registry=self.registry
        )
        for result in ("ok", "error"):
            self.reconciles.labels(result)
        self.registry.register(self)

    def collect(self) -> Iterator[Metric]:
        # Prometheus already sets the label `namespace`, to the namespace of the operator's pod.
        labels = ["set_namespace", "set"]
        shards = GaugeMetricFamily("envshard_set_shards", "Shards.", labels=[*labels, "state"])
        conditions = GaugeMetricFamily(
            "envshard_set_condition", "1 if the condition is true.", labels=[*labels, "condition"]
        )
        for key, status in self.statuses.items():
            for state, field in _COUNTS.items():
                shards.add_metric([*key, state], status[field])
            for each in status["conditions"]:
                conditions.add_metric([*key, each["type"]], each["status"] == "True")
        yield from (shards, conditions)


@asynccontextmanager
async def serving(metrics: Metrics, port: int | None) -> AsyncIterator[None]:
    async def health(_: web.Request) -> web.Response:
        return web.json_response({})

    async def scrape(_: web.Request) -> web.Response:
        return web.Response(body=generate_latest(metrics.registry), content_type="text/plain")

    app = web.Application()
    app.add_routes([web.get("/healthz", health), web.get("/metrics", scrape)])
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=1)
    await runner.setup()
    try:
        if port:
            await web.TCPSite(runner, None, port).start()  # With no host, on IPv4 and IPv6.
        yield
    finally:
        await runner.cleanup()
