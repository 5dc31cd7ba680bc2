import asyncio
import base64
import io
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
import skyrl_gym
from datasets import Dataset
from omegaconf import OmegaConf
from PIL import Image
from skyrl.train.config import SkyRLTrainConfig
from skyrl.train.dataset import PromptDataset
from skyrl.train.generators import SkyRLGymGenerator
from transformers import AutoTokenizer
from verl_rollout import TOKENIZER

import envshard
from tests.support.envs import Gate
from tests.support.shards import ROOT, free_port, wait_until

PROMPT = [{"role": "user", "content": "Play."}]

skyrl_gym.register("shard", "envshard.adapters.skyrl:ShardTextEnv")
skyrl_gym.register("strict", "envshard.adapters.skyrl:ShardTextEnv", kwargs={"fault_reward": -1})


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


def test_with_no_seed_column_each_rollout_gets_a_seed_of_its_own(shards):
    shard = shards.start("tests.llm.games:Seeded")
    assert len({str(make(shard.url).init(PROMPT)[0]) for _ in range(8)}) == 8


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


class Engine:
    """Stands in for the inference engines."""

    def __init__(self, tokenizer, script):
        self.tokenizer, self.script = tokenizer, script

    async def generate(self, given, **_):
        texts = [self.script(self.tokenizer.decode(ids)) for ids in given["prompt_token_ids"]]
        ids = [self.tokenizer.encode(text + self.tokenizer.eos_token) for text in texts]
        return {"responses": texts, "response_ids": ids, "stop_reasons": ["stop"] * len(texts)}

    async def finish_session(self, _):
        pass


@pytest.fixture
def generate(tmp_path, monkeypatch):
    """Runs SkyRL's own config, dataset and generator, with the lines of our docs."""
    docs = (ROOT / "docs/llm-trainers.md").read_text().partition("## SkyRL")[2]
    if "doors" not in skyrl_gym.envs.registration.registry:
        exec(re.sub(r"(?m)^(-.*|\+)", "", re.search(r"```diff\n(.*?)```", docs, re.S)[1]))
    overrides = re.search(r"environment\.env_class=.*", docs)[0].split()
    tokenizer = AutoTokenizer.from_pretrained(TOKENIZER)

    def run(shard, rows, script, *more, members=1):
        monkeypatch.setenv("ENVSHARD_TARGET", shard.url)
        config = SkyRLTrainConfig.from_cli_overrides([*overrides, *more])
        Dataset.from_list(rows).to_parquet(path := str(tmp_path / f"{id(rows)}.parquet"))
        dataset = PromptDataset(path, tokenizer, 512, num_workers=1)
        taken = [dataset[at] for at in range(len(rows)) for _ in range(members)]
        prompts, classes, extras, _ = zip(*taken, strict=True)
        classes = [each or config.environment.env_class for each in classes]
        engine = Engine(tokenizer, script)
        made = SkyRLGymGenerator(config.generator, config.environment.skyrl_gym, engine, tokenizer)
        batch = {"prompts": [*prompts], "env_classes": classes, "env_extras": [*extras]}
        return asyncio.run(made.generate(batch))

    return run


def bash(command):
    return f'<tool_call>{{"name": "bash", "arguments": {{"command": "{command}"}}}}</tool_call>'


def test_32_rows_of_its_dataset_are_32_problems_and_a_group_shares_one(shards, generate):
    rows = [{"prompt": PROMPT, "seed": seed} for seed in range(32)]
    output = generate(shards.start("reasoning_gym:leg_counting"), rows, lambda _: "4", members=2)
    questions = [*map(tuple, output["prompt_token_ids"])]
    assert len({*questions}) == 32 and questions[::2] == questions[1::2]


def test_a_tool_class_is_scored_at_the_length_limit_and_when_it_hangs(shards, generate):
    shard = shards.start("tests.llm.games:Shell", "--no-replay", "--step-timeout", 1)
    rows, turns = [{"prompt": PROMPT}], []
    output = generate(
        shard, rows, lambda t: turns.append(t) or bash("ls"), "generator.max_input_length=400"
    )
    assert output["stop_reasons"] == ["length"] and sum(output["rewards"][0]) == len(turns) > 1
    moves = iter(["ls", "loop"] * 2)
    for name, reward in (("doors", 0), ("strict", -1)):
        output = generate(shard, rows, lambda _: bash(next(moves)), f"environment.env_class={name}")
        assert sum(output["rewards"][0]) == reward
        assert output["rollout_metrics"]["environment/envshard_lost_timeout"] == 1
    with pytest.raises(envshard.EpisodeLost):
        generate(shard, rows, lambda _: shard.kill_worker() or bash("ls"))
    with pytest.warns(RuntimeWarning, match="generator.max_turns"):
        generate(shard, rows, lambda _: bash("ls"), "generator.max_turns=1")


def test_the_metrics_of_its_own_env_arrive(shards, generate):
    row = {"prompt": PROMPT, "reward_spec": {"ground_truth": "4"}}
    both = [row, row | {"env_class": "gsm8k_multi_turn"}]
    shard = shards.start("skyrl_gym:gsm8k_multi_turn")
    remote, local = (generate(shard, [each], lambda _: "#### 3") for each in both)
    assert remote["response_ids"] == local["response_ids"]
    assert remote["env_metrics"][0].items() > local["env_metrics"][0].items() > {}.items()


def test_an_image_is_a_data_url(shards):
    env = make(shards.start("tests.llm.games:Browser").url)
    (message,), _ = env.init(PROMPT)
    (reply,) = env.step('<tool_call>{"name": "look"}</tool_call>')["observations"]
    for content, colour in ((message["content"], (255, 0, 0)), (reply["content"], (0, 0, 255))):
        assert [each["type"] for each in content] == ["text", "image_url", "text"]
        data = base64.b64decode(content[1]["image_url"]["url"].partition(",")[2])
        assert Image.open(io.BytesIO(data)).getpixel((0, 0)) == colour
