"""The routes that need no token: a gateway's probes and its metrics."""

import time
from collections.abc import Callable, Iterator

from fastapi import APIRouter, Response
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, Metric, generate_latest
from prometheus_client.core import CounterMetricFamily as Counter
from prometheus_client.core import GaugeMetricFamily as Gauge
from prometheus_client.registry import Collector

from envpod.gateway.episodes import GatewayEpisodes
from envpod.gateway.successor import STAYING
from envpod.gateway.traffic import Traffic


class _Metrics(Collector):
    def __init__(self, episodes: GatewayEpisodes, traffic: Traffic) -> None:
        self._episodes, self._traffic, self._started = episodes, traffic, time.time()

    def collect(self) -> Iterator[Metric]:
        episodes, traffic = self._episodes, self._traffic
        yield Gauge("envshard_gateway_episodes", "Episodes under way.", episodes.live_count)
        yield Gauge("envshard_slots_wanted", "Slots that requests wait for.", episodes.wanted())
        yield Gauge("envshard_start_time_seconds", "When the gateway started.", self._started)
        yield Gauge("envshard_draining", "1 while the gateway drains.", traffic.is_draining)
        yield Counter("envshard_gateway_lost", "Episodes that were lost.", episodes.lost_count)
        yield Counter("envshard_gateway_adopted", "Episodes of others.", episodes.adopted_count)
        responses = Counter("envshard_gateway_responses", "HTTP responses.", labels=["code"])
        for status in sorted({200, *traffic.responses}):
            responses.add_metric([str(int(status))], traffic.responses[status])
        yield responses


def probe_routes(
    episodes: GatewayEpisodes, traffic: Traffic, is_ready: Callable[[], bool]
) -> APIRouter:
    router, registry = APIRouter(include_in_schema=False), CollectorRegistry()
    registry.register(_Metrics(episodes, traffic))

    @router.get("/healthz")
    async def healthz() -> dict[str, str]:
        return {"status": "ok"}

    @router.get("/readyz")
    async def readyz() -> Response:
        # A draining gateway stays ready, so that kube-proxy goes on sending requests to it until
        # there is another gateway.
        if not is_ready():
            return Response("no shard yet\n", 503)
        return Response("leaving\n" if traffic.is_draining else STAYING)

    @router.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(registry), media_type=CONTENT_TYPE_LATEST)

    return router
