"""The autoscaler on a real shard's metrics."""

import asyncio

import aiohttp
import pytest

import envshard
from envshard_operator.scaling import loads
from envshard_operator.scaling.autoscaler import Autoscaler
from envshard_operator.workqueue import Key
from tests.operator.sets import shard_set

RUNNING = [{"name": "envpod", "state": {"running": {}}}]
POD = {"metadata": {"name": "a"}, "status": {"podIP": "127.0.0.1", "containerStatuses": RUNNING}}


@pytest.mark.parametrize(("state", "size"), [("idle", 0), ("held", 1), ("unreachable", 1)])
def test_only_a_shard_that_is_seen_to_be_idle_is_removed(shards, monkeypatch, state, size):
    shard, now = shards.start("CartPole-v1").ready(), 0
    monkeypatch.setattr(loads, "PORT", shard.port)
    monkeypatch.setattr("envshard_operator.scaling.autoscaler.monotonic", lambda: now)
    monkeypatch.setattr("envshard_operator.scaling.autoscaler._POLL_SECONDS", 0.001)
    parent, key = shard_set(autoscale={"maxShards": 3, "scaleDownSeconds": 5}), Key("team", "pong")

    async def main():
        nonlocal now
        async with aiohttp.ClientSession() as session:
            reader, polled = loads.PodReader(session), asyncio.Queue()
            read = reader.loads
            reader.loads = lambda *given: polled.put_nowait(None) or read(*given)
            autoscaler = Autoscaler(reader, lambda _: None)
            await autoscaler.size(key, parent, 1, [POD], [])
            polling = asyncio.create_task(autoscaler.run())
            while now < 30:
                await polled.get()
                now += 1
            polling.cancel()
            return (await autoscaler.size(key, parent, 1, [POD], [])).shards

    with envshard.connect(shard.url) as pool:
        held = pool.env() if state == "held" else None
        if state == "unreachable":
            shard.kill()
        assert asyncio.run(main()) == size, held
