"""GRPO in TRL, on a game that runs on shards. Needs trl and torch.

python examples/train_trl.py [--target k8s://NAMESPACE/NAME] [--model NAME] [--kill-every STEPS]
"""

import argparse
import os
import random
import tempfile
from contextlib import suppress
from typing import Any

import psutil
import tiny_model
from datasets import Dataset
from transformers import TrainerCallback
from trl import GRPOConfig, GRPOTrainer

import envshard
from envshard.adapters.trl import environment_factory


class Progress(TrainerCallback):
    def __init__(self, pool: envshard.Pool, kill_every: int) -> None:
        self.pool, self.kill_every = pool, kill_every

    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **_: Any) -> None:
        if "reward" in logs:
            stats = self.pool.stats
            counts = f"{stats.replayed} episodes replayed, {stats.lost} lost"
            print(f"step {state.global_step}: reward {logs['reward']:.2f}; {counts}", flush=True)

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self.kill_every and state.global_step % self.kill_every == 0:
            with suppress(psutil.Error):
                own = [
                    child for child in psutil.Process().children() if "envpod" in child.cmdline()
                ]
                random.choice(own).kill()


def main(target: str | None, model: Any, steps: int, kill_every: int) -> None:
    os.environ["TRL_EXPERIMENTAL_SILENCE"] = "1"
    model, tokenizer = (model, None) if model else tiny_model.build()
    prompt = [{"role": "user", "content": tiny_model.PROMPT}]
    rows = Dataset.from_list([{"prompt": prompt, "seed": seed} for seed in range(1000)])
    config = GRPOConfig(
        tempfile.mkdtemp(),
        max_steps=steps,
        learning_rate=1e-3 if tokenizer else 1e-6,
        per_device_train_batch_size=32,
        num_generations=8,
        max_completion_length=40,  # One tool call is all that the game takes.
        max_tool_calling_iterations=1,
        logging_steps=min(10, steps),
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        gradient_checkpointing=False,
        bf16=False,
    )
    with envshard.connect(target) if target else envshard.local("doors:Doors", shards=2) as pool:
        trainer = GRPOTrainer(
            model,
            args=config,
            train_dataset=rows,
            processing_class=tokenizer,
            environment_factory=environment_factory(pool),  # In place of `Doors`.
            callbacks=[Progress(pool, 0 if target else kill_every)],
        )
        trainer.train()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--target", help="shards that serve doors:Doors (default: start two here)")
    parser.add_argument("--model", help="from the hub or a folder (default: build a tiny one)")
    parser.add_argument("--steps", type=int, default=60)
    parser.add_argument("--kill-every", type=int, default=0, help="kill a local shard this often")
    main(**vars(parser.parse_args()))
