"""Vectors, single envs and episodes, as users drive them, under faults at random moments."""

import asyncio
import itertools
import random
import threading
from collections import Counter
from contextlib import ExitStack
from unittest.mock import patch

import gymnasium
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from hypothesis import given
from hypothesis import strategies as st

import envshard
from envshard import EpisodeLost, aio
from tests.recovery.simulation import Crash, Hang, SimulatedDriver, World
from tests.support.compare import assert_same
from tests.support.strategies import seeded

WORKER_BOMB, SHARD_BOMB, HANG = -1, -2, -3
FAULTS = Counter()


class Walk(gymnasium.Env):
    """Every result depends on every earlier action, draw, setting and episode."""

    observation_space, action_space = gymnasium.spaces.Discrete(9973), gymnasium.spaces.Discrete(5)
    stride, episodes, has_lasting_state = 1, 0, True

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.episodes += self.has_lasting_state
        if seed is not None:
            self.dice = random.Random(seed)
        hidden = self.dice.randrange(99) if self.has_lasting_state else 0
        self.place = int(self.np_random.integers(1000)) + self.episodes + hidden
        return self.place, {}

    def step(self, action):
        if action == HANG:
            raise Hang
        if action < 0:
            raise Crash(action == SHARD_BOMB)
        drawn = int(self.np_random.integers(9))
        self.place = (self.place * 31 + int(action) * self.stride + drawn) % 9973
        ended = bool(self.np_random.random() < 0.2)
        return self.place, self.np_random.random(), ended, False, {"drawn": drawn}


class Locked(Walk):
    """It cannot be pickled."""

    def __init__(self):
        self.lock = threading.Lock()


async def single_env(pool, rng):
    plain, seed = Walk(), rng.randrange(99)
    with pool.env() as env:
        assert_same(env.reset(seed=seed), plain.reset(seed=seed))
        for _ in range(20):
            await asyncio.sleep(0)
            if rng.random() < 0.1:
                plain.stride = rng.randrange(9)
                env.set_wrapper_attr("stride", plain.stride)
            action = rng.randrange(5)
            assert_same(result := env.step(action), plain.step(action))
            if result[2]:
                assert_same(env.reset(), plain.reset())


async def vector(pool, rng):
    """Steps in lockstep, or with other players running while its steps are in flight."""
    size, seed, mode = rng.randint(2, 4), rng.randrange(99), rng.choice(list(AutoresetMode))
    envs = pool.vector(size, autoreset_mode=mode)
    plain = SyncVectorEnv([Walk] * size, autoreset_mode=mode)
    assert_same(envs.reset(seed=seed), plain.reset(seed=seed))
    for _ in range(30):
        actions = np.array([rng.randrange(5) for _ in range(size)])
        if rng.random() < 0.5:
            result = envs.step(actions)
        else:
            rows, cut = rng.sample(range(size), size), rng.randint(1, size)
            for part in (rows[:cut], rows[cut:]):
                envs.send(actions[part], env_id=part)
                await asyncio.sleep(0)
            result = envs.recv()
            assert result[4].pop("env_id").tolist() == sorted(rows)
        assert_same(result, plain.step(actions))
        if mode is AutoresetMode.DISABLED and result[2].any():
            assert_same(*(each.reset(options={"reset_mask": result[2]}) for each in (envs, plain)))
    envs.close()


async def group(pool, rng, bomb=None):
    async def play(episode, bomb):
        plain = Walk()
        assert_same((episode.observation, episode.info), plain.reset(seed=episode.seed))
        if bomb:
            (lost,) = await asyncio.gather(episode.step(bomb), return_exceptions=True)
            assert isinstance(lost, EpisodeLost) and lost.actions == [bomb]
            assert lost.cause == ("timeout" if bomb == HANG else "crash")
        while not episode.done:
            action = rng.randrange(5)
            assert_same(await episode.step(action), plain.step(action))

    async with pool.group(rng.randint(1, 3), seed=rng.randrange(99)) as episodes:
        await asyncio.gather(*map(play, episodes, [bomb, None, None]))


@pytest.fixture(autouse=True, scope="module")
def crashes_are_no_errors():
    with patch("envpod.worker.calls.runner.ENV_ERRORS", (Exception,)):
        yield


def hurt(world):
    rng, cores = world.rng, [driver.core for driver in world.drivers]
    node, fault = rng.choice(list(world.nodes.values())), rng.randrange(7)
    if fault < 2:
        instances = [
            h for c in cores for k in c.fleet.links.values() for h in c.slots.instances.on(k)
        ]
        histories = [instance.slot.crashes for instance in instances if instance.slot.crashes]
        # A request that is in flight at enough deaths is taken for their cause, rightly or not.
        if not any(each.strikes or each.unexplained > 5 for each in histories):
            FAULTS["during a retry" if histories else "otherwise"] += 1
            world.kill(node, whole=bool(fault))
    elif fault == 2:
        node.shard.drain()
        world.add_shard()
    elif fault == 3:
        world.repeat_message()
    elif fault == 4:
        world.now += 6  # Longer than the lease.
    else:
        world.lose_messages()


def run(main):
    """The world turns in the loop's callbacks, whose errors asyncio would only log."""

    async def guarded():
        failure = asyncio.get_running_loop().create_future()
        failure.get_loop().set_exception_handler(
            lambda _, context: failure.done() or failure.set_exception(context["exception"])
        )
        (first, *_), _ = await asyncio.wait(
            [failure, asyncio.create_task(main)], return_when=asyncio.FIRST_COMPLETED
        )
        return first.result()

    return asyncio.run(guarded())


async def play_all(world, bombs):
    pools = [envshard.Pool(SimulatedDriver(world)) for _ in range(2)]
    episodes = aio.Pool(SimulatedDriver(world))
    while len(episodes.shards) < 2:
        await asyncio.sleep(0)
    players = [kind(pool, world.rng) for pool in pools for kind in (vector, single_env)]
    players += [group(episodes, world.rng, bomb) for bomb in [None] * 5 + [*bombs]]
    await asyncio.gather(*players)
    while any(node.shard.capacity.used for node in world.nodes.values()):
        await asyncio.sleep(0)
        for pool in pools:
            _ = pool.shards  # Asking lets a pool do its I/O.
    for pool in pools:
        pool.close()
    await episodes.close()
    return [pool.stats for pool in (episodes, *pools)]


def simulate(seed, fault_rate, bombs=(), env=Walk, **settings):
    rng, ticks = random.Random(seed), itertools.count(step=0.004)

    def fault(world):
        if 20 < world.turns < 800 and len(world.nodes) < 6 and rng.random() < fault_rate:
            hurt(world)

    with ExitStack() as patches:
        for module in ("answers", "runner", "saver", "instance"):
            patches.enter_context(patch(f"envpod.worker.calls.{module}.monotonic", ticks.__next__))
        patches.enter_context(patch("envpod.worker.calls.budget._ENV_TIME_FOR_ONE", 3))
        patches.enter_context(patch("envshard.core.history.log._MAX_BYTES", 3000))
        patches.enter_context(patch("envshard.core.history.log._BYTES", 3000))
        patches.enter_context(patch("envshard.sync.idle.IdleThread.run", lambda _: None))
        # A blocking player stops all others while it waits, so there must be room for them all.
        world = World(env, rng, fault, slots=18, **settings)
        patches.callback(world.close)
        world.add_shard(), world.add_shard()
        return world, run(play_all(world, bombs))


@seeded(100)
@given(st.integers(0, 2**32), st.sampled_from([0.02, 0.1, 0.3]), st.sampled_from([Walk, Locked]))
def test_every_result_equals_a_plain_envs_whatever_goes_wrong(seed, fault_rate, env):
    _, stats = simulate(seed, fault_rate, env=env)
    assert [each.lost for each in stats] == [0, 0, 0]


@pytest.mark.slow
@seeded(30)
@given(st.integers(0, 2**32), st.sampled_from(["never", "periodic", "step"]))
def test_every_result_equals_a_plain_envs_in_the_other_modes_too(seed, mode):
    with patch.object(Walk, "has_lasting_state", mode != "never"):
        _, stats = simulate(seed, 0.1, snapshots=mode, snapshot_key="key")
    assert [each.lost for each in stats] == [0, 0, 0]


@pytest.mark.slow
@seeded(40)
@given(st.integers(0, 2**32), st.lists(st.sampled_from([WORKER_BOMB, SHARD_BOMB]), max_size=3))
def test_a_deadly_action_loses_its_own_episode_and_kills_a_bounded_number(seed, bombs):
    world, stats = simulate(seed, 0, bombs)
    assert [each.lost for each in stats] == [len(bombs), 0, 0]
    assert world.deaths <= 2 * bombs.count(WORKER_BOMB) + 3 * bombs.count(SHARD_BOMB)


@seeded(25)
@given(st.integers(0, 2**32), st.sampled_from([0, 0.1]), st.sampled_from([1, 4, 18]))
def test_where_calls_overlap_only_those_that_hang_time_out(seed, fault_rate, concurrency):
    """The faults include jumps of the clock past the timeout, as when a shard is frozen."""
    _, stats = simulate(seed, fault_rate, [HANG] * 2, concurrency=concurrency, step_timeout=5)
    assert [each.lost for each in stats] == [2, 0, 0]


@seeded(30)
@given(st.integers(0, 2**32))
def test_groups_of_two_trainers_take_turns_on_shards_that_are_too_small_for_all(seed):
    async def main():
        pools = [aio.Pool(SimulatedDriver(world)) for _ in range(2)]
        while min(len(pool.shards) for pool in pools) < 2:
            await asyncio.sleep(0)
        await asyncio.gather(*(group(pool, rng) for pool in pools * 8))
        for pool in pools:
            assert not pool.stats.lost
            await pool.close()

    def fault(world):
        if 40 < world.turns < 400 and len(world.nodes) < 6 and rng.random() < 0.1:
            hurt(world)

    world = World(Walk, rng := random.Random(seed), fault, slots=3)
    world.add_shard(), world.add_shard()
    run(main())


def test_the_simulated_faults_do_reach_every_kind_of_recovery():
    FAULTS.clear()
    stats = [each for seed in range(12) for each in simulate(seed, 0.1)[1]]
    for name in ("replayed", "moved", "reconnects", "recreated_workers"):
        assert any(getattr(each, name) for each in stats), name
    assert min(FAULTS[kind] for kind in ("during a retry", "otherwise")) >= 10
