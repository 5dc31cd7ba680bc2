"""Promise 1: a vector returns what SyncVectorEnv returns."""

import gymnasium
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from gymnasium.vector import AutoresetMode
from gymnasium.wrappers import vector as wrappers
from hypothesis import given
from hypothesis import strategies as st

from tests.support.compare import Twins, assert_same
from tests.support.envs import Puppet
from tests.support.strategies import SPACES, VALUES, seeded

PUPPET = {"id": "Puppet"}


@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize(
    ("env", "n"),
    [
        ("CartPole-v1", 7),
        ("Pendulum-v1", 4),
        ("Blackjack-v1", 4),
        ("FrozenLake-v1", 1),
        ("ale_py:ALE/Pong-v5", 2),
        ("minigrid:MiniGrid-Dynamic-Obstacles-5x5-v0", 4),
    ],
)
def test_real_envs_give_the_same_results(pool, env, n, mode):
    with Twins(pool, n, {"id": env, "max_episode_steps": 15}, mode) as twins:
        assert twins.remote.num_envs == n
        assert twins.remote.action_space == twins.local.action_space
        assert twins.remote.metadata == twins.local.metadata
        twins.play(episodes=3)


@seeded(40)
@given(SPACES, st.sampled_from(AutoresetMode))
def test_generated_spaces_give_the_same_results(pool, space, mode):
    with Twins(pool, 4, {"id": "Sampler", "space": space}, mode) as twins:
        assert_same(twins.remote.observation_space, twins.local.observation_space)
        twins.step(5)


@seeded(60)
@given(VALUES)
def test_generated_values_reach_the_env_and_come_back(pool, value):
    with pool.env(kwargs=PUPPET) as env:
        env.reset()
        assert_same(env.step(("info", {"value": value}))[4], {"value": value})


def test_infos_keep_falsy_values_and_masks(pool):
    infos = [{"won": False, "score": 0}, {}, {"score": 2, "deep": {"x": np.ones(2, np.float16)}}]
    twins = [pool.vector(3, kwargs=PUPPET), gymnasium.vector.SyncVectorEnv([Puppet] * 3)]
    for each in twins:
        each.reset()
    assert_same(*(each.step([("info", info) for info in infos]) for each in twins))


def test_seed_lists_masks_and_options(pool):
    with Twins(pool, 4) as twins:
        twins.both("reset", seed=[5, 1, 2**70, 7], options={"low": -0.2, "high": 0.2})
        twins.step(3)
        mask = np.array([True, False, False, True])
        twins.both("reset", seed=9, options={"reset_mask": mask})
        twins.step(40)


def test_attributes_calls_and_rendering(pool):
    with Twins(pool, 2, {"render_mode": "rgb_array"}) as twins:
        twins.both("set_attr", "gravity", [5.0, 20.0])
        twins.both("set_attr", "force_mag", 3.0)
        twins.both("get_attr", "gravity")
        twins.both("call", "has_wrapper_attr", "length")
        twins.step(10)
        twins.both("render")
        assert twins.remote.np_random_seed == twins.local.np_random_seed
        assert twins.remote.np_random[1].random() == twins.local.np_random[1].random()
        assert twins.remote.call_on([1], "gravity") == (20.0,)
        assert twins.remote.wrapper_names == ("TimeLimit", "OrderEnforcing", "PassiveEnvChecker")


def test_gymnasiums_vector_wrappers_work(pool):
    with Twins(pool, 3) as twins:
        for side in ("remote", "local"):
            normalized = wrappers.NormalizeReward(
                wrappers.NormalizeObservation(getattr(twins, side))
            )
            setattr(twins, side, wrappers.DictInfoToList(normalized))
        twins.both("reset", seed=1)
        twins.play(episodes=2)


@pytest.mark.parametrize("env", ["CartPole-v1", "Blackjack-v1"])
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_single_env_passes_check_env_and_equals_a_local_one(pool, env):
    with pool.env(kwargs={"id": env}) as remote, gymnasium.make(env) as local:
        check_env(remote)
        assert_same(remote.reset(seed=3), local.reset(seed=3))
        assert_same(remote.step(1), local.step(1))


def test_returned_arrays_are_the_callers_own(pool):
    envs = pool.vector(4)
    envs.reset(seed=0)
    first = envs.step(np.ones(4, int))[:4]
    kept = [array.copy() for array in first]
    envs.step(np.ones(4, int))
    assert_same(list(first), kept)
    assert all(array.flags.writeable and array.flags.aligned for array in first)


def test_unseeded_envs_differ(pool):
    assert len(np.unique(pool.vector(9).reset()[0], axis=0)) == 9
    assert len(set(pool.vector(9, kwargs={"id": "Dice"}).reset()[0])) == 9


def test_a_20_mb_observation_arrives(pool):
    envs = pool.vector(2, kwargs={"id": "Frames", "size": 20_000_000})
    envs.reset()
    observations = envs.step(np.array([7, 9]))[0]
    assert observations.shape == (2, 20_000_000)
    assert (observations == [[7], [9]]).all()
