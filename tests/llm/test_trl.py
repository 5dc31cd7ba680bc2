import asyncio
import copy
import gc
import multiprocessing
import pickle
import re
import subprocess
import sys
import typing
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import pytest
import tiny_model
import torch
from datasets import Dataset
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL.Image import Image
from transformers.utils import get_json_schema
from trl import GRPOConfig, GRPOTrainer

import envshard
from envpod.worker.envs.libraries import tool_schemas
from envshard.adapters import trl_tools
from envshard.adapters.trl import environment_factory, log_losses
from envshard.formats import values
from examples.doors import Doors
from tests.llm import games
from tests.support.envs import Gate, Notebook
from tests.support.shards import ENVIRON, ROOT, local_shard, wait_until

HAZARDOUS, ROLLOUTS = "tests.llm.games:Hazardous", 8
PROMPT = [{"role": "user", "content": tiny_model.PROMPT}]


@pytest.fixture(scope="module")
def model():
    torch.set_num_threads(1)
    return tiny_model.build()


@pytest.fixture
def train(model, tmp_path):
    """Returns each rollout's reward and messages, over two steps."""

    def run(factory, steps=2, rows=True, seeded=True, **columns):
        seen = []

        def record(completions, environments, **_):
            seen.extend(zip([each.get_reward() for each in environments], completions, strict=True))
            return [None] * len(completions)

        config = GRPOConfig(
            str(tmp_path),
            max_steps=steps,
            learning_rate=1e-4,
            per_device_train_batch_size=ROLLOUTS,
            num_generations=4,
            max_completion_length=96,
            max_tool_calling_iterations=1,
            save_strategy="no",
            report_to="none",
            logging_steps=1,
            use_cpu=True,
            bf16=False,
        )
        data = [{"prompt": PROMPT, "seed": seed, **columns} for seed in range(8)]
        data = data if seeded else [{"prompt": PROMPT}] * 8
        network, tokenizer = copy.deepcopy(model)
        dataset = Dataset.from_list(data) if rows else None
        trainer = GRPOTrainer(
            network,
            [record, log_losses],
            config,
            dataset,
            processing_class=tokenizer,
            environment_factory=factory,
        )
        trainer.train()
        assert all(each.isfinite().all() for each in network.parameters())
        run.log = trainer.state.log_history
        return seen

    return run


def test_the_rewards_are_those_of_the_same_class_in_process_also_through_a_kill(train, tmp_path):
    expected = train(Doors)
    assert {reward for reward, _ in expected} == {0, 1}
    (fuse := tmp_path / "fuse").touch()
    with envshard.local(HAZARDOUS, shards=2) as pool:
        assert train(environment_factory(pool)) == expected
        assert train(environment_factory(pool), fuse=str(fuse)) == expected
        assert pool.stats.recreated_workers and pool.stats.replayed and not pool.stats.lost


def test_a_batchs_steps_overlap(train):
    calls = sum(len(messages) > 1 for _, messages in train(Doors, steps=1))
    gate = Gate()
    gate.open_when(calls)
    with envshard.local(HAZARDOUS, shards=1, concurrency=ROLLOUTS) as pool:
        seen = train(environment_factory(pool), steps=1, gate=gate.action[1])
    assert calls > ROLLOUTS // 2 and None not in [reward for reward, _ in seen]


def test_lost_rollouts_are_left_out_and_no_message_mentions_them(train, tmp_path):
    (fuse := tmp_path / "fuse").touch()
    with envshard.local(HAZARDOUS, shards=1, replayable=False) as pool:
        seen = train(environment_factory(pool), fuse=str(fuse))
        assert [reward is None for reward, _ in seen] == [True] * ROLLOUTS + [False] * ROLLOUTS
    assert [each["envshard_lost_shard"] for each in train.log[:2]] == [ROLLOUTS, 0]
    said = {each["content"] for _, messages in seen for each in messages if each["role"] == "tool"}
    assert "" in said and said <= {"", "Gold.", "Nothing."}


@pytest.mark.parametrize("rows", [True, False])
def test_one_repeated_prompt_gets_a_new_start_for_each_batch_and_a_group_shares_it(train, rows):
    starts = []
    with envshard.local("tests.llm.games:Counting", shards=1) as pool:

        class Watched(environment_factory(pool)):
            def reset(self, **row):
                starts.append(super().reset(**row))
                return starts[-1]

        train(Watched, steps=3, rows=rows, seeded=False)
    batches = [{*starts[at : at + ROLLOUTS]} for at in range(0, len(starts), ROLLOUTS)]
    assert [*map(len, batches)] == [1] * 3 and len({*starts}) == 3


def test_resets_on_other_threads_have_no_batch_and_draw_their_own_starts():
    with envshard.local("tests.llm.games:Counting", shards=1) as pool, ThreadPoolExecutor(1) as one:
        envs = [make() for make in [environment_factory(pool)] * 20]
        assert len({one.submit(env.reset, prompt=PROMPT).result() for env in envs}) > 10


def test_a_hang_never_outscores_a_wrong_answer_with_negative_rewards():
    with envshard.local("tests.llm.games:Costly", shards=1, step_timeout=1) as pool:
        envs = [make() for make in [environment_factory(pool)] * 3]
        for env, commands in zip(envs, (["loop"], ["ls"], ["ls", "ls"]), strict=True):
            env.reset(prompt=PROMPT)
            for command in commands:
                asyncio.run(env.bash(command=command))
        assert [env.get_reward() for env in envs] == [-2, -1, -2]


def test_a_batch_is_scored_together():
    with envshard.local("tests.llm.games:Meeting", shards=1) as pool:
        envs = [make() for make in [environment_factory(pool)] * 3]
        for env in envs:
            env.reset(prompt=PROMPT)
        assert sorted(env.get_reward() for env in envs) == [0, 1, 2]


def test_with_seeds_by_row_and_no_dataset_it_says_how_to_add_seeds(train):
    with (
        envshard.local(HAZARDOUS, shards=1) as pool,
        pytest.raises(ValueError, match="`seed` column"),
    ):
        train(environment_factory(pool, seeds="row"), rows=False)


def test_the_model_is_shown_the_same_tools_as_in_process():
    with envshard.local(Notebook, shards=1) as pool:
        remote = environment_factory(pool)()
        assert get_json_schema(remote.write) == get_json_schema(Notebook().write)
        remote.reset(prompt=PROMPT, word="jam")
        assert remote.word == "jam"


def test_an_env_without_tools_gets_act_and_frees_its_slot(shards):
    shard = shards.start("tests.llm.games:Counting")
    with envshard.connect(shard.url, wait_timeout=0.5) as pool:
        factory = environment_factory(pool)
        one, other = factory(), factory()
        assert get_json_schema(one.act)["function"]["parameters"]["required"] == ["action"]
        row = {"prompt": PROMPT, "topic": "a"}
        assert one.reset(**row) == other.reset(**row) != other.reset(**row | {"topic": "b"})
        assert one.reset(**row, options={"first": 4}) == "Count on from 4."
        replies = [asyncio.run(one.act(action=move)) for move in ("5", "0", 7, "8")]
        assert replies == ["Now 5.", "Now 6.", "Now 7.", "The episode is over."]
        assert (one.get_reward(), one.moves) == (2, 3)
        with pytest.raises(AttributeError, match="private"):
            _ = one._moves
        with pytest.raises(envshard.EnvError, match="the first number is negative"):
            one.reset(**row, options={"first": -1})
        del other
        wait_until(lambda: gc.collect() >= 0 and not shard.metric("slots_used"))

        one.reset(**row)
        shard.kill()
        assert asyncio.run(one.act(action="1")) == ""
        with pytest.raises(envshard.Unavailable):
            one.get_reward()


def test_the_example_runs_through_a_kill():
    command = sys.executable, ROOT / "examples/train_trl.py", "--steps=2", "--kill-every=1"
    printed = subprocess.check_output(command, env=ENVIRON, text=True)
    assert re.search(r"step 2: reward 0\.\d+; [1-9]\d* episodes replayed, 0 lost", printed)


class Place:
    pass


LEAVES = st.sampled_from(
    [int, float, str, bool, list, dict, typing.Any, Place, Image, typing.List, typing.Dict]  # noqa: UP006
) | st.lists(st.sampled_from([1, 2, "a", "b", True, None]), min_size=1, max_size=3).map(
    lambda choices: typing.Literal[tuple(choices)]
)
HINTS = st.recursive(
    LEAVES,
    lambda hints: st.one_of(
        hints.map(lambda each: list[each]),
        st.tuples(hints, hints).map(lambda pair: dict[pair]),
        st.tuples(hints, hints).map(lambda pair: tuple[pair]),
        st.tuples(hints, hints | st.none()).map(lambda pair: typing.Union[pair]),  # noqa: UP007
    ),
    max_leaves=4,
)
TEXTS = st.sampled_from(["Plain.", "Two  spaces,\n        two lines.", 'One (choices: ["a", "b"])'])


@settings(derandomize=True, max_examples=300, deadline=None)
@given(HINTS, HINTS, HINTS, TEXTS, st.booleans())
def test_a_tools_schema_is_the_local_classes_whatever_its_hints(first, second, result, text, says):
    def tool(self, where, how=None): ...

    tool.__annotations__ = {"where": first, "how": second, "return": result}
    tool.__doc__ = f"Do it.\n\nSlowly.\n\nArgs:\n    where: {text}\n    how: So.\n"
    tool.__doc__ += "\nReturns:\n    What\n    happened.\n" if says else ""
    method = tool.__get__(Place())
    sent = tool_schemas.schema("tool", method)["function"], tool_schemas.source(method)
    remote = trl_tools.describe(lambda self, **_: None, *values.decode(values.encode(sent)), None)
    assert get_json_schema(remote.__get__(Place())) == get_json_schema(method)


def test_32_rows_of_a_dataset_are_32_problems_and_seeds_may_be_fresh_or_by_row():
    rows = Dataset.from_list([{"prompt": PROMPT, "topic": str(each)} for each in range(32)])
    with envshard.local("reasoning_gym:leg_counting", shards=1) as pool:
        one, other = (environment_factory(pool)() for _ in range(2))
        questions = [one.reset(**row) for row in rows]
        assert len({*questions}) == 32 and [other.reset(**row) for row in rows] == questions
    with envshard.local("tests.llm.games:Counting", shards=1) as pool:
        fresh, alike = (environment_factory(pool, seeds=each)() for each in ("fresh", "row"))
        assert len({fresh.reset(prompt=PROMPT) for _ in range(20)}) > 10
        assert len({alike.reset(prompt=PROMPT) for _ in range(20)}) == 1


def test_a_hang_gets_the_fault_reward_and_a_killed_shard_none(shards, monkeypatch):
    shard = shards.start("tests.llm.games:Shell", "--no-replay", "--step-timeout", 1)
    monkeypatch.setenv("ENVSHARD_TARGET", shard.url)
    env, found = environment_factory(fault_reward=-1)(), []
    for command in ("fill", "loop", "kill"):
        env.reset(seed=0)
        asyncio.run(env.bash(command="ls"))
        if command == "kill":
            shard.kill_worker()
        asyncio.run(env.bash(command=command))
        found.append((env.get_reward(), env.lost_cause))
    assert found == [(1, None), (-1, "timeout"), (None, "shard")]
    assert shard.metric("tool_errors_total") == 1


def test_images_are_blocks_as_the_local_class_gives_them():
    def pixels(blocks):
        return [each.get("text") or each["image"].convert("RGB").tobytes() for each in blocks]

    with envshard.local("tests.llm.games:Browser", shards=1) as pool:
        env, local = environment_factory(pool)(), games.Browser()
        assert pixels(env.reset(seed=0)) == pixels(local.reset())
        assert pixels(asyncio.run(env.look())) == pixels(local.look())


def test_the_factory_works_in_a_spawned_process_after_its_shard_has_restarted():
    with envshard.local("tests.llm.games:Shell", shards=1) as pool:
        pickled = pickle.dumps(environment_factory(pool, fault_reward=-1))
        local_shard(pool).kill()
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as spawned:
            assert spawned.submit(games.play_pickled, pickled).result() == 1
