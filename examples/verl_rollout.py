"""One group of rollouts through verl's agent loop, built as verl builds it. Needs verl and torch.

python examples/verl_rollout.py

A script stands in for verl's inference server, so it runs on a CPU.
"""

import asyncio
import os
import random
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import hydra
from doors import COLOURS
from omegaconf import OmegaConf
from transformers import AutoTokenizer
from verl.experimental.agent_loop.agent_loop import DictConfigWrap
from verl.utils.dataset.rl_dataset import RLHFDataset
from verl.workers.rollout.replica import TokenOutput

HERE = Path(__file__).parent
TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"


class ScriptedServer:
    def __init__(self, tokenizer: Any, script: Callable[[str], str]) -> None:
        self.tokenizer, self.script = tokenizer, script

    async def generate(self, prompt_ids: list[int], **_: Any) -> TokenOutput:
        text = self.script(self.tokenizer.decode(prompt_ids)) + self.tokenizer.eos_token
        ids = self.tokenizer.encode(text, add_special_tokens=False)
        return TokenOutput(token_ids=ids, log_probs=[-1.0] * len(ids))


def agent_loop(server: ScriptedServer, response_length: int = 256, **settings: Any) -> Any:
    rollout = {"prompt_length": 2048, "response_length": response_length}
    config = OmegaConf.create({"actor_rollout_ref": {"rollout": rollout}, "data": {}})
    return hydra.utils.instantiate(
        OmegaConf.load(HERE / "verl_agent.yaml")[0],
        trainer_config=DictConfigWrap(config),
        server_manager=server,
        tokenizer=server.tokenizer,
        dataset_cls=RLHFDataset,
        data_config=DictConfigWrap(config.data),
        **{"processor": None, "hf_model_type": "qwen2"} | settings,  # The tokenizer's chat format.
    )


def open_some_door(transcript: str) -> str:
    if "<tool_response>" in transcript:
        return "Done."
    call = f'{{"name": "open_door", "arguments": {{"colour": "{random.choice(COLOURS)}"}}}}'
    return f"<tool_call>{call}</tool_call>"


async def main() -> None:
    server = ScriptedServer(AutoTokenizer.from_pretrained(TOKENIZER), open_some_door)
    row = {"raw_prompt": [{"role": "user", "content": "Find the prize."}], "uid": "a group"}
    outputs = await asyncio.gather(*(agent_loop(server).run({}, **row) for _ in range(8)))
    print(server.tokenizer.decode(outputs[0].prompt_ids + outputs[0].response_ids))
    print("rewards", [output.reward_score for output in outputs])


if __name__ == "__main__":
    up = Path(sys.executable).with_name("envshard"), "up", "doors:Doors", "--shards=1", "--port=0"
    with subprocess.Popen(up, cwd=HERE, stdout=subprocess.PIPE, text=True) as shards:
        try:
            os.environ["ENVSHARD_TARGET"] = shards.stdout.readline().strip()
            asyncio.run(main())
        finally:
            shards.terminate()
