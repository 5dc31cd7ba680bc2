"""Promises 3 and 4: what comes back after a worker dies, and what is reported lost."""

import logging
import warnings

import gymnasium
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode

import envshard
from envshard.core.history import journal
from tests.support.compare import Twins, assert_same
from tests.support.envs import ANY
from tests.support.shards import kill_worker, local_shard

REPLAYABLE = [
    {"id": "CartPole-v1"},
    {"id": "Taxi-v4" if "Taxi-v4" in gymnasium.registry else "Taxi-v3", "max_episode_steps": 12},
    {"id": "HalfCheetah-v5", "max_episode_steps": 12},
    {"id": "minigrid:MiniGrid-Dynamic-Obstacles-6x6-v0", "max_episode_steps": 12},
    {"id": "ale_py:ALE/Breakout-v5", "max_episode_steps": 40},
]


@pytest.fixture(scope="module")
def pool():
    with envshard.local(ANY, shards=1, snapshots="never") as opened:
        yield opened


def test_real_envs_go_on_identically_after_a_kill_in_a_later_episode(pool, caplog):
    before = pool.stats
    all_twins = [Twins(pool, 1, kwargs) for kwargs in REPLAYABLE]
    all_twins += [Twins(pool, 3, mode=mode) for mode in AutoresetMode]
    all_twins[-1].both("set_attr", "gravity", [3.0, 9.0, 30.0])
    all_twins[-2].both("call", "set_wrapper_attr", "force_mag", 2.0)
    for twins in all_twins:
        twins.play(episodes=3)
        twins.step(4)
    with caplog.at_level(logging.INFO, "envshard"):
        kill_worker(local_shard(pool))
        for twins in all_twins:
            with twins:
                twins.play(episodes=5)
    assert pool.stats.replayed - before.replayed == 14
    assert pool.stats.recreated_workers - before.recreated_workers == 1
    assert pool.stats.lost == before.lost
    assert sum("was replayed" in line for line in caplog.messages) == 14


def test_global_generators_calls_and_results_in_flight_survive_a_kill(pool):
    def play(kill):
        dice = pool.vector(2, kwargs={"id": "Dice"})
        env = pool.env(kwargs={"id": "Puppet", "length": 2})
        levels = pool.vector(1, kwargs={"id": "Puppet", "length": 2})
        dice.reset(seed=0), env.reset(), levels.reset(), levels.call("set_level", 4)
        seen = [env.step(0)]
        for step in range(60):
            dice.send(["a", "b"])
            if step == 23 and kill:
                kill_worker(local_shard(pool))
            seen += [dice.recv(), levels.step([0])[:4]]
        return [*seen, env.step(0)]

    assert_same(play(kill=True), play(kill=False))


@pytest.mark.parametrize("mode", AutoresetMode)
def test_an_env_that_cannot_be_replayed_is_lost_and_never_continued(pool, mode):
    cases = [
        {"id": "Entropy", "length": 3},
        {"id": "Counting", "length": 3},
        {"id": "normalized_observations"},
    ]
    vectors = [pool.vector(1, kwargs=kwargs, autoreset_mode=mode) for kwargs in cases]
    strict = pool.vector(1, kwargs=cases[0], autoreset_mode=mode, on_lost="raise")
    single, last = pool.env(kwargs=cases[0]), []
    single.reset(seed=8), single.step("a")
    for envs in (*vectors, strict):
        envs.reset(seed=0)
        for _ in range(3):
            while not envs.step(np.array([1]))[2][0]:
                pass
            envs.reset()
        last.append(envs.step(np.array([1]))[0])
    kill_worker(local_shard(pool))

    for envs, observation in zip(vectors, last, strict=False):
        with pytest.warns(RuntimeWarning, match="env 0 is lost.*other results"):
            got, reward, terminated, truncated, info = envs.step(np.array([1]))
        got = info["final_obs"] if mode is AutoresetMode.SAME_STEP else got
        assert np.array_equal(got[0], observation[0])
        assert (reward[0], terminated[0], truncated[0], info["envshard_lost"][0]) == (0, 0, 1, 1)
        if mode is AutoresetMode.DISABLED:
            envs.reset()
        assert "envshard_lost" not in envs.step(np.array([1]))[4]
    with pytest.raises(envshard.EpisodeLost):
        strict.step([1])
    with pytest.raises(envshard.EpisodeLost) as caught:
        single.step("b")
    assert (caught.value.seed, caught.value.actions[0], caught.value.shard) == (8, "a", "local-0")
    assert single.reset()[1]["resets"] == strict.reset()[1]["resets"][0] == 1


def test_a_loss_just_before_a_reset_is_reported_too(pool):
    envs = pool.vector(1, kwargs={"id": "Entropy"})
    envs.reset(), envs.step([0])
    kill_worker(local_shard(pool))
    with pytest.warns(RuntimeWarning, match="is lost"):
        assert envs.reset()[1]["envshard_lost"].all()


def test_a_full_journal_is_dropped_until_the_next_episode_or_for_good(pool, monkeypatch):
    monkeypatch.setattr(journal, "MAX_ENTRIES", 5)
    long, renewed, called = (pool.env(kwargs={"id": "Puppet"}) for _ in range(3))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", RuntimeWarning)
        for env in (long, renewed, called):
            env.reset()
            for turn in range(9):
                env.set_wrapper_attr(f"level{turn}", 1) if env is called else env.step(0)
    endings = [str(each.message).rpartition("recovered ")[2] for each in caught]
    assert endings == ["until its next episode"] * 2 + ["from now on"]
    renewed.reset(), called.reset()
    kill_worker(local_shard(pool))
    assert renewed.step(0)[0] == 1
    for env in (long, called):
        with pytest.raises(envshard.EpisodeLost, match="journal had been dropped"):
            env.step(0)


def test_an_abandoned_episode_does_not_displace_the_finished_one(pool):
    envs = pool.vector(1, kwargs={"id": "Counting", "length": 3})
    envs.reset()
    for _ in range(4 * 4 + 1):
        envs.step([0])
    envs.reset()
    kill_worker(local_shard(pool))
    with pytest.warns(RuntimeWarning, match="a fresh env answers"):
        envs.get_attr("level")
    with pytest.warns(RuntimeWarning, match="previous episode gave other results"):
        assert envs.step([0])[4]["envshard_lost"].all()
