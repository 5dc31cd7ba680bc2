import gymnasium
import pytest
from openenv import GenericEnvClient


@pytest.mark.parametrize("through_gateway", [False, True])
def test_the_real_client_plays_episodes(shards, through_gateway):
    server = shards.start("CartPole-v1", token="t").ready()
    if through_gateway:
        server = shards.gateway([server], token="t").ready()
    local = gymnasium.make("CartPole-v1")
    with GenericEnvClient(base_url=server.url, headers={"Authorization": "Bearer t"}).sync() as env:
        for seed in range(3):
            result, steps = env.reset(seed=seed), 0
            assert result.observation == {"value": local.reset(seed=seed)[0].tolist()}
            while not result.done:
                result, steps = env.step({"action": 1}), steps + 1
                observation, reward, done, *_ = local.step(1)
                assert (result.observation["value"], result.reward) == (
                    observation.tolist(),
                    reward,
                )
                assert result.done == done
            assert env.state()["step_count"] == steps
        with pytest.raises(RuntimeError, match="SESSION_ERROR"):
            env.step({"action": 1})
