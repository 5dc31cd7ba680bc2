import asyncio
import re
import subprocess
import sys
from itertools import compress

import pytest
from datasets import Dataset
from omegaconf import OmegaConf
from transformers import AutoTokenizer, Idefics3Processor
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil
from verl.experimental.agent_loop.agent_loop import AgentLoopBase
from verl.utils.dataset.rl_dataset import RLHFDataset
from verl_rollout import TOKENIZER, ScriptedServer, agent_loop

import envshard
from envshard.adapters.content import images_in
from tests.support.shards import ENVIRON, ROOT, free_port, wait_until

SEEING = "HuggingFaceTB/SmolVLM-256M-Instruct"
COUNTING = "tests.llm.games:Counting"
ROW = {"raw_prompt": [{"role": "user", "content": "Play."}], "index": 3, "extra_info": {}}


@pytest.fixture(scope="module")
def tokenizer():
    return AutoTokenizer.from_pretrained(TOKENIZER)


@pytest.fixture(scope="module")
def shard(module_shards):
    return module_shards.start(COUNTING)


def count_on(transcript):
    return str(int(re.findall(r"(\d+)\.<\|im_end\|>", transcript)[-1]) + 1)


def play(tokenizer, url, rows, script=count_on, **settings):
    async def main():
        loops = [
            agent_loop(ScriptedServer(tokenizer, script), target=url, **settings) for _ in rows
        ]
        assert isinstance(loops[0], AgentLoopBase)
        return await asyncio.gather(
            *(each.run({}, **r) for each, r in zip(loops, rows, strict=True))
        )

    return asyncio.run(main())


def test_the_tokens_are_the_transcript_and_only_the_models_are_unmasked(tokenizer, shard):
    (output,) = play(tokenizer, shard.url, [ROW | {"extra_info": {"options": {"first": 4}}}])
    texts = "Play.\n\nCount on from 4.", "5", "Now 5.", "6", "Now 6.", "7"
    messages = [{"role": ("user", "assistant")[n % 2], "content": t} for n, t in enumerate(texts)]
    transcript = tokenizer.apply_chat_template(messages, tokenize=False).rstrip()
    assert tokenizer.decode(output.prompt_ids + output.response_ids) == transcript
    own = tokenizer.decode(list(compress(output.response_ids, output.response_mask)))
    assert own == "5<|im_end|>6<|im_end|>7<|im_end|>"
    assert output.response_logprobs == [-float(each) for each in output.response_mask]
    assert (output.reward_score, output.num_turns) == (3, 6)
    wait_until(lambda: not shard.metric("slots_used"))


@pytest.mark.parametrize(("limit", "reward"), [(1, 0), (2, 1), (12, 1), (25, 2)])
def test_the_response_length_holds_and_only_what_is_kept_acts(tokenizer, shard, limit, reward):
    row = ROW | {"options": {"first": 4}}
    (output,) = play(tokenizer, shard.url, [row], response_length=limit)
    assert len(output.response_ids) == len(output.response_mask) <= limit
    assert (output.reward_score, output.response_mask[-1]) == (reward, 1)


def test_a_group_shares_its_start_and_another_group_of_that_row_has_another(tokenizer, shard):
    group = [ROW | {"priority": member, "uid": "a"} for member in range(4)]
    rows = [*group, ROW | {"uid": "b"}, ROW | {"seed": 77}]
    *members, other, seeded = play(tokenizer, shard.url, rows, max_turns=1)
    assert len({tuple(each.prompt_ids) for each in members}) == 1
    assert other.prompt_ids != members[0].prompt_ids
    assert "from 77." in tokenizer.decode(seeded.prompt_ids) and seeded.reward_score == 1


def test_a_lost_episode_is_played_again_a_bounded_number_of_times(tokenizer, shards):
    shard, kills = shards.start(COUNTING, "--no-replay"), [1]

    def deadly(transcript):
        if "Now" in transcript and kills[0]:
            kills[0] -= 1
            shard.kill_worker()
        return count_on(transcript)

    (output,) = play(tokenizer, shard.url, [ROW], deadly)
    assert output.reward_score == 3 and tokenizer.decode(output.response_ids).count("Now") == 2
    kills[0] = 3
    with pytest.raises(envshard.EpisodeLost):
        play(tokenizer, shard.url, [ROW], deadly, attempts=2)
    assert kills == [1]


def test_a_failure_is_raised_and_never_scored(tokenizer, shard):
    with pytest.raises(envshard.EnvError, match="the first number is negative"):
        play(tokenizer, shard.url, [ROW | {"options": {"first": -1}}])
    with pytest.raises(envshard.Unavailable, match="refused"):
        play(tokenizer, f"http://127.0.0.1:{free_port()}", [ROW], timeout=0.5)


def test_the_example_plays_a_group_with_tools():
    command = sys.executable, ROOT / "examples/verl_rollout.py"
    printed = subprocess.check_output(command, env=ENVIRON, text=True)
    found = re.search(r"<tool_response>\n(Gold|Nothing)", printed)[1]  # By the first of the group.
    assert f"rewards [{float(found == 'Gold')}" in printed
    assert re.search(r"rewards \[([01]\.0(, )?){8}\]", printed)


def from_its_dataset(rows, tokenizer, folder):
    Dataset.from_list(rows).to_parquet(path := str(folder / "rows.parquet"))
    config = OmegaConf.create({"cache_dir": str(folder), "filter_overlong_prompts": False})
    dataset = RLHFDataset(path, tokenizer, config)
    return [dataset[at] for at in range(len(rows))]


@pytest.mark.parametrize("column", ["seed", "topic", "extra_info"])
def test_32_rows_of_its_dataset_are_32_questions(tokenizer, shards, tmp_path, column):
    shard, prompt = shards.start("reasoning_gym:leg_counting"), ROW["raw_prompt"]
    cells = [{"index": at} if column == "extra_info" else at for at in range(32)]
    rows = from_its_dataset(
        [{"prompt": prompt, column: each} for each in cells], tokenizer, tmp_path
    )
    rows = [row | {"uid": "a"} for row in rows]
    group = [rows[0] | {"priority": member} for member in range(3)]
    outputs = play(tokenizer, shard.url, rows + group, lambda _: "4")
    questions = [tuple(each.prompt_ids) for each in outputs]
    assert len({*questions}) == 32 and questions[32:] == questions[:1] * 3


def bash(command):
    return f'<tool_call>{{"name": "bash", "arguments": {{"command": "{command}"}}}}</tool_call>'


def test_a_hang_gets_the_fault_reward_and_a_killed_shard_is_played_again(tokenizer, shards):
    shard = shards.start("tests.llm.games:Shell", "--no-replay", "--step-timeout", 1)
    moves = iter(["ls", "kill", "ls", "loop"])

    def script(_):
        if (move := next(moves)) == "kill":
            shard.kill_worker()
        return bash(move)

    (output,) = play(tokenizer, shard.url, [ROW], script, fault_reward=-1)
    counts = output.extra_fields["reward_extra_info"]
    assert (output.reward_score, output.num_turns) == (-1, 4)
    assert [name for name in counts if counts[name]] == [
        "envshard_lost_timeout",
        "envshard_lost_shard",
    ]


def test_a_hang_gets_the_lowest_return_so_far(tokenizer, shards):
    shard = shards.start("tests.llm.games:Costly", "--step-timeout", 1)
    moves = iter([bash("ls"), bash("ls"), "Done.", bash("loop")])
    outputs = [play(tokenizer, shard.url, [ROW], lambda _: next(moves))[0] for _ in range(2)]
    assert [each.reward_score for each in outputs] == [-2, -2]


def test_staleness_and_routing_are_those_of_the_last_turn(tokenizer, shard):
    class Updating(ScriptedServer):
        step = 4

        async def generate(self, prompt_ids, **given):
            output, self.step = await super().generate(prompt_ids, **given), self.step + 1
            output.extra_fields = {"min_global_steps": self.step, "max_global_steps": self.step}
            output.routed_experts = [[[self.step]]] * (len(prompt_ids) + len(output.token_ids))
            return output

    async def main():
        return await agent_loop(Updating(tokenizer, count_on), target=shard.url).run({}, **ROW)

    fields = (output := asyncio.run(main())).extra_fields
    assert (fields["min_global_steps"], fields["max_global_steps"]) == (5, 7)
    assert output.routed_experts == [[[7]]] * len(output.prompt_ids + output.response_ids)
    assert fields["turn_scores"] == [1, 1, 1]


def test_images_reach_a_model_that_has_a_processor(tokenizer, shards, monkeypatch):
    def read_unscaled(messages, **_):
        return [image for each in messages for image in images_in(each["content"])], None, None

    # verl scales a prompt's images with torchvision, which has no build for this torch.
    monkeypatch.setattr(RLHFDataset, "_process_multi_modal_info", read_unscaled)
    words = AutoTokenizer.from_pretrained(SEEING)
    pictures = Idefics3ImageProcessorPil.from_pretrained(SEEING, do_image_splitting=False)
    processor = Idefics3Processor(pictures, words, 64, words.chat_template)
    shard, sent = shards.start("tests.llm.games:Browser"), []

    class Looking(ScriptedServer):
        async def generate(self, prompt_ids, image_data, **given):
            sent.append((prompt_ids.count(processor.image_token_id), len(image_data)))
            return await super().generate(prompt_ids, **given)

    async def main():
        moves = iter(['<tool_call>{"name": "look"}</tool_call>', "Done."])
        server = Looking(processor.tokenizer, lambda _: next(moves))
        settings = {"processor": processor, "hf_model_type": "idefics3", "target": shard.url}
        return await agent_loop(server, **settings).run({}, **ROW)

    images = asyncio.run(main()).multi_modal_data["images"]
    assert [each.getpixel((0, 0)) for each in images] == [(255, 0, 0), (0, 0, 255)]
    assert sent == [(processor.image_seq_len, 1), (2 * processor.image_seq_len, 2)]
    with pytest.raises(ValueError, match="no processor"):
        play(tokenizer, shard.url, [ROW])
