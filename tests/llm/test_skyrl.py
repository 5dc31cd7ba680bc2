from concurrent.futures import ThreadPoolExecutor

import pytest
import skyrl_gym
from omegaconf import OmegaConf

import envshard
from tests.support.envs import Gate
from tests.support.shards import free_port, wait_until

PROMPT = [{"role": "user", "content": "Play."}]

skyrl_gym.register("shard", "envshard.adapters.skyrl:ShardTextEnv")


def make(url, timeout=60, **extras):
    config = OmegaConf.create({"target": url, "timeout": timeout})
    return skyrl_gym.make("shard", env_config=config, extras=extras)


def test_32_threads_are_inside_their_steps_at_once(shards):
    shard, gate = shards.start("tests.llm.games:Hazardous", "--concurrency", 32), Gate()

    def play(seed):
        env = make(shard.url, seed=seed, gate=gate.action[1])
        (message,), _ = env.init(PROMPT)
        colour = message["content"].split("behind the ")[1].split()[0] if seed % 2 else "black"
        assert (
            message["content"].startswith("Play.\n\nThe prize")
            and "open_door" in message["content"]
        )
        call = (
            f'<tool_call>{{"name": "open_door", "arguments": {{"colour": "{colour}"}}}}</tool_call>'
        )
        steps = [env.step(text) for text in ("<tool_call>{</tool_call>", call, "Done.")]
        env.close()
        assert "a tool call is" in steps[0]["observations"][0]["content"]
        assert ("Gold." in steps[1]["observations"][0]["content"]) == seed % 2
        return [(step["reward"], step["done"]) for step in steps]

    gate.open_when(32)
    with ThreadPoolExecutor(32) as threads:
        for seed, steps in enumerate(threads.map(play, range(32))):
            assert steps == [(0, False), (0, False), (seed % 2, True)]
    wait_until(lambda: not shard.metric("slots_used"))


def test_one_of_skyrls_own_envs_gives_the_same_through_a_shard(shards):
    extras = {"reward_spec": {"ground_truth": "4"}, "max_turns": 3}
    remote = make(shards.start("skyrl_gym:gsm8k_multi_turn").url, **extras)
    direct = skyrl_gym.make("gsm8k_multi_turn", env_config={}, extras=extras)
    assert remote.init(PROMPT) == direct.init(PROMPT)
    for text in ("#### 3", "#### 4"):
        expected = direct.step(text)
        assert remote.step(text) == expected | {"reward": pytest.approx(expected["reward"])}


def test_a_loss_or_a_failure_is_raised(shards):
    shard = shards.start("tests.llm.games:Counting", "--no-replay")
    env = make(shard.url)
    env.init(PROMPT)
    shard.kill_worker()
    with pytest.raises(envshard.EpisodeLost):
        env.step("1")
    with pytest.raises(envshard.EnvError, match="negative"):
        make(shard.url, options={"first": -1}).init(PROMPT)
    unreachable = make(f"http://127.0.0.1:{free_port()}", timeout=0.5)
    with pytest.raises(envshard.Unavailable):
        unreachable.init(PROMPT)
    with pytest.raises(ValueError, match="needs a `target`"):
        skyrl_gym.make("shard", env_config={}, extras={})
