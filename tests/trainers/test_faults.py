"""With no settings, each fault comes in a late episode, and the results stay SyncVectorEnv's."""

import numpy as np
import pytest
from gymnasium.vector import SyncVectorEnv

import envshard
from tests.support.compare import assert_same
from tests.support.faults import Site
from tests.trainers import stacks

EXACT = ["cleanrl_atari", "cleanrl_mujoco", "sb3_atari", "sb3_mujoco", "lunar_lander"]
EXACT += ["dm_control", "point_maze", "adroit_hand", "minigrid"]


def play(envs, plain, episodes):
    """Until each env has ended that many more, and then for a few steps."""
    ended, left = np.zeros(plain.num_envs), 5
    while left := left - (ended.min() >= episodes):
        actions = plain.action_space.sample()
        want = plain.step(actions)
        assert_same(envs.step(actions)[:4], want[:4])
        ended += want[2] | want[3]


def begin(pool, name):
    envs, plain = pool.vector(4), SyncVectorEnv([getattr(stacks, name)] * 4)
    plain.action_space.seed(0)
    assert_same(envs.reset(seed=1)[0], plain.reset(seed=1)[0])
    play(envs, plain, 6)
    return envs, plain


@pytest.mark.filterwarnings("error::RuntimeWarning:tests")
@pytest.mark.parametrize("name", EXACT)
def test_a_kill_a_new_shard_a_drain_and_another_key_change_no_result(shards, name):
    site = Site(shards, f"{stacks.__name__}:{name}")
    with envshard.connect(site.urls) as pool:
        envs, plain = begin(pool, name)
        site.kill()
        play(envs, plain, 2)
        site.add_shard(pool)
        play(envs, plain, 2)
        assert (pool.stats.replayed, pool.stats.moved) == (4, 2)
        site.drain(pool)
        play(envs, plain, 2)
        assert (pool.stats.moved, pool.stats.lost) == (4, 0)
        data = envs.save()
    with envshard.connect(site.elsewhere()) as pool:
        play(pool.restore(data), plain, 2)


@pytest.mark.filterwarnings("ignore:.*native state that outlives a reset")
def test_a_box2d_world_that_outlives_its_episodes_is_exact_or_a_reported_loss_of_one(shards):
    """It is exact if its last note is that of its first episode."""
    site = Site(shards, f"{stacks.__name__}:bipedal_walker")
    with envshard.connect(site.urls) as pool:
        envs, plain = begin(pool, "bipedal_walker")
        play(envs, plain, 20)
        site.kill()
        actions = plain.action_space.sample()
        seen, *_, info = envs.step(actions)
        kept = ~info.get("envshard_lost", np.zeros(4, bool))
        assert_same(seen[kept], plain.step(actions)[0][kept])
        for _ in range(30):
            assert "envshard_lost" not in envs.step(actions)[4]
        assert min(envs.call("count_seen")) > 300  # A new normaliser would have seen 30.


@pytest.mark.filterwarnings("error::RuntimeWarning:tests")
def test_a_textarena_game_goes_on_as_an_undisturbed_one(shards):
    name = "textarena:GuessTheNumber-v0"
    site = Site(shards, name)

    def guess(env, *numbers):
        for number in numbers:
            got, want = env.step(f"[{number}]"), plain.step(f"[{number}]")
            assert got[:4] == want[:4]
            if want[2]:
                assert env.reset()[0] == plain.reset()[0]

    with envshard.connect(site.urls) as pool, envshard.local(name, shards=1) as calm:
        env, plain = pool.env(), calm.env()
        assert env.reset(seed=1)[0] == plain.reset(seed=1)[0]
        guess(env, *range(1, 21), *range(1, 21), 3, 4)
        site.kill()
        guess(env, *range(5, 21))
        site.add_shard(pool)
        site.drain(pool)
        guess(env, *range(1, 14))
        assert (pool.stats.replayed, pool.stats.moved, pool.stats.lost) == (1, 1, 0)
        with envshard.connect(site.elsewhere()) as other:
            guess(other.restore(env.save()), *range(1, 21))
