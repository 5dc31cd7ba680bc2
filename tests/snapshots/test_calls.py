"""What EnvShard knows of an instance goes with every copy of it."""

import asyncio
import os
from contextlib import nullcontext

import gymnasium
import numpy as np
import pytest

import envshard
from envshard import aio
from envshard.core.history import journal
from envshard.formats import checkpoints
from tests.support.compare import assert_same
from tests.support.shards import kill_worker, local_shard, wait_until

pytestmark = pytest.mark.slow


class Shop:
    level = 1

    def __init__(self, ballast=0):
        self.ballast = np.random.default_rng(0).random(ballast)  # It makes snapshots rare.

    def reset(self, seed=None):
        self.steps, self.secret = 0, None
        return self.level, {}

    def step(self, action):
        if isinstance(action, str):
            getattr(self, action)()
        self.steps += 1
        return self.level, float(self.steps), False, False, {}

    def set_level(self, level):
        self.level = level

    def draw(self):
        self.secret = os.urandom(8).hex()
        raise ValueError("after the draw")

    def refuse(self):
        raise envshard.InvalidAction("not now")

    def crash(self):
        os._exit(1)


SHOP = f"{__name__}:Shop"


def test_a_call_that_raises_gets_a_snapshot():
    with envshard.local(SHOP, shards=1, snapshots="step", replayable=False) as pool:
        env = pool.env()
        env.reset()
        with pytest.raises(envshard.EnvError, match="after the draw"):
            env.call("draw")
        with pytest.raises(envshard.InvalidAction, match="not now"):
            env.step("refuse")
        secret = env.call("secret")
        kill_worker(local_shard(pool))
        wait_until(lambda: pool.stats.replayed)
        assert secret and (env.call("secret"), env.step(0)[1]) == (secret, 1)


@pytest.mark.parametrize("mode", ["periodic", "step"])
@pytest.mark.parametrize("calls", [1, 1100])
def test_a_fresh_env_has_what_the_earlier_calls_did(mode, calls, recwarn):
    with envshard.local(SHOP, shards=1, snapshots=mode) as pool:
        env = pool.env()
        env.reset()
        for level in range(calls):
            env.call("set_level", 7 + level)
        env.reset(), env.step(0), env.reset()
        with pytest.raises(envshard.EpisodeLost):
            env.step("crash")
        assert env.reset()[0] == 6 + calls
    assert not any("only the last call" in str(each.message) for each in recwarn)


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_large_actions_bring_a_periodic_snapshot_before_the_journal_is_full():
    with envshard.local(SHOP, shards=1, kwargs={"ballast": 500_000}, snapshots="periodic") as pool:
        env, action = pool.env(), np.zeros(2**20, np.uint8)
        env.reset()
        for _ in range(100):
            env.step(action)
        kill_worker(local_shard(pool))
        assert env.step(0)[1] == 101


def test_after_an_overflow_no_episode_is_recovered_before_the_next_snapshot(monkeypatch):
    monkeypatch.setattr(journal, "MAX_ENTRIES", 20)
    with envshard.local(SHOP, shards=1, kwargs={"ballast": 500_000}, snapshots="periodic") as pool:
        env = pool.env()
        with pytest.warns(RuntimeWarning, match="until its next snapshot"):
            env.reset()
            for _ in range(30):
                env.call("set_level", 2)
        env.reset()
        kill_worker(local_shard(pool))
        with pytest.raises(envshard.EpisodeLost, match="no snapshot has come"):
            env.step(0)


@pytest.mark.parametrize("mode", ["never", "periodic"])
def test_a_periodic_checkpoint_is_replayed_where_its_snapshot_cannot_be_loaded(monkeypatch, mode):
    plain = gymnasium.make("CartPole-v1")
    plain.reset(seed=5), plain.step(1)
    with envshard.local("CartPole-v1", shards=1, snapshots="periodic") as pool:
        env = pool.env()
        env.reset(seed=5), env.step(1)
        first = env.save()
        monkeypatch.setenv("ENVSHARD_SNAPSHOT_KEY", "another")
        while len(checkpoints.decode(env.save()).slots[0].runs[0].entries) > 1:
            env.reset(seed=6)  # Until the snapshots have taken the first episode's place.
        later = env.save()
    with envshard.local("CartPole-v1", shards=1, snapshots=mode) as pool:
        env = pool.restore(first)
        kill_worker(local_shard(pool))
        assert_same(env.step(0), plain.step(0))
        restarts = pytest.warns(RuntimeWarning, match="outlives a reset starts again")
        with restarts if mode == "never" else nullcontext():
            pool.restore(later)


class Slow:
    async def reset(self, seed=None):
        self.seen = []
        return [], {}

    async def step(self, action):
        self.seen.append(action)
        return self.seen, 0.0, False, False, {}


def test_steps_that_are_cancelled_in_a_row_are_all_taken():
    async def main():
        async with aio.local(f"{__name__}:Slow", shards=1) as pool, pool.episode() as episode:
            for action in "abc":
                step = asyncio.create_task(episode.step(action))
                await asyncio.sleep(0)
                step.cancel()
            assert (await episode.step("d"))[0] == [*"abcd"]

    asyncio.run(main())
