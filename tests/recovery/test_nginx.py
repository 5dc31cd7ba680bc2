"""Shards behind a real reverse proxy."""

import asyncio
import time

import pytest

import envshard
from envshard import aio
from tests.support.compare import Twins
from tests.support.nginx import nginx

pytestmark = pytest.mark.slow


def test_a_502_counts_as_gone_at_once(shards, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(
        "envshard.core.recovery.fleet.SILENT_SECONDS", 10_000
    )  # So waiting cannot pass.
    victim, other = (shards.start("CartPole-v1") for _ in range(2))
    with (
        nginx(tmp_path, [victim], [other]) as urls,
        envshard.connect(urls, min_shards=2) as pool,
        Twins(pool, 8) as twins,
    ):
        twins.step(5)
        victim.kill()
        twins.step(5)
        assert pool.stats.replayed == 4
    assert "the proxy in front of it says 502" in caplog.text


def test_a_loop_that_is_blocked_past_the_idle_timeout_and_the_lease_keeps_its_slots(
    shards, tmp_path
):
    async def main(url):
        async with aio.connect(url) as pool, pool.episode(seed=0) as episode:
            time.sleep(10)  # A model, generating on the loop's thread.
            await episode.step(0)
            assert pool.stats == envshard.Stats()

    with nginx(
        tmp_path, [shards.start("CartPole-v1", "--no-replay", "--lease", 2).ready()], idle=6
    ) as urls:
        asyncio.run(main(urls))


def test_one_url_that_balances_over_shards_is_named(shards, tmp_path):
    behind = [each.ready() for each in [shards.start("CartPole-v1") for _ in range(2)]]
    with (
        nginx(tmp_path, behind) as urls,
        pytest.raises(envshard.ProtocolError, match=r"load balancer.*gateway"),
    ):
        envshard.connect(urls)
