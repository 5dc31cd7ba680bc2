from contextlib import closing

import gymnasium
import numpy as np
import pytest
import torch
from stable_baselines3 import PPO
from stable_baselines3.common.vec_env import DummyVecEnv

from envshard.adapters.sb3 import ShardVecEnv
from tests.support.compare import assert_same
from tests.support.envs import any_env
from tests.support.shards import local_shard

SHORT = {"max_episode_steps": 20}  # So that PPO bootstraps from terminal observations too.


def weights(envs, callback=None):
    model = PPO("MlpPolicy", envs, n_steps=64, n_epochs=2, seed=3, device="cpu").learn(
        1024, callback
    )
    return torch.nn.utils.parameters_to_vector(model.policy.parameters())


@pytest.mark.parametrize("kill", [False, True])
def test_ppo_ends_with_the_weights_that_it_gets_on_dummy_vec_env(pool, kill):
    def callback(variables, _):
        if kill and variables["self"].num_timesteps == 600:
            local_shard(pool).kill()
        return True

    expected = weights(DummyVecEnv([lambda: any_env(**SHORT)] * 4))
    with closing(ShardVecEnv(pool, 4, kwargs=SHORT)) as envs:  # Or the next case replays it too.
        assert torch.equal(weights(envs, callback), expected)
    assert pool.stats.replayed == 2 * kill


def test_steps_infos_seeds_and_attributes_are_dummy_vec_envs(pool):
    kwargs = {"id": "FrozenLake-v1", "max_episode_steps": 4}
    both = ShardVecEnv(pool, 3, kwargs=kwargs), DummyVecEnv([lambda: any_env(**kwargs)] * 3)
    for envs in both:
        envs.seed(1)
    assert_same(*(envs.reset() for envs in both))
    for step in range(20):
        got, want = (envs.step(np.full(3, step % 4)) for envs in both)
        assert_same(got[:3], want[:3])
        assert got[3] == want[3] and both[0].reset_infos == both[1].reset_infos
    ours = both[0]
    ours.set_attr("nrow", 9, indices=[2])
    assert ours.get_attr("nrow", indices=[2, 0]) == [9, 4]
    assert ours.env_method("has_wrapper_attr", "nrow", indices=1) == [True]
    assert ours.env_is_wrapped(gymnasium.wrappers.TimeLimit) == [True] * 3
    assert ours.has_attr("step") and not ours.has_attr("missing")
    with pytest.raises(AttributeError):
        ours.get_attr("missing")
