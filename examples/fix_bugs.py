"""GRPO groups on bug-fixing tasks, with a sandbox for each episode.

python examples/fix_bugs.py [--target k8s://NAMESPACE/NAME] [--endpoint URL --model NAME]

The tasks' image, python:3.11-slim, is pulled at first use.
"""

import argparse
import asyncio
import json
import os
import random
import statistics
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

import envshard
from envshard.adapters.harbor import rows

TASKS = Path(__file__).with_name("bugs")
MAX_TURNS = 8

Row = dict[str, Any]
Agent = Callable[[envshard.aio.Episode, Row, random.Random], Awaitable[None]]


async def scripted(episode: envshard.aio.Episode, row: Row, rng: random.Random) -> None:
    """Looks at the code, and half of the time knows the solution."""
    await episode.call("bash", "cat *.py")
    if rng.random() < 0.5:
        await episode.call("bash", (TASKS / row["name"] / "solution/solve.sh").read_text())


def chat_model(endpoint: str, model: str, tools: list[Any]) -> Agent:
    """Any OpenAI-compatible server, such as vLLM. A key, if needed, is in OPENAI_API_KEY."""
    import openai

    client = openai.AsyncOpenAI(base_url=endpoint, api_key=os.environ.get("OPENAI_API_KEY", "none"))

    async def agent(episode: envshard.aio.Episode, row: Row, rng: random.Random) -> None:
        chat = [*row["prompt"]]
        for _ in range(MAX_TURNS):
            reply = await client.chat.completions.create(model=model, messages=chat, tools=tools)
            chat.append(message := reply.choices[0].message)
            if not message.tool_calls:
                return
            for call in message.tool_calls:
                try:
                    arguments = json.loads(call.function.arguments)
                    said, *_ = await episode.step(
                        {"tool": call.function.name, "arguments": arguments}
                    )
                except (ValueError, envshard.InvalidAction) as error:
                    said = error
                chat.append({"role": "tool", "tool_call_id": call.id, "content": str(said)})

    return agent


async def play(episode: envshard.aio.Episode, agent: Agent, row: Row, member: int) -> float | None:
    try:
        await agent(episode, row, random.Random(f"{row['name']}/{member}"))
        return await episode.call("get_reward")
    except envshard.EpisodeLost:
        return None  # Left out: a failure is no reward.


async def rollout(pool: envshard.aio.Pool, agent: Agent, row: Row, size: int) -> None:
    async with pool.group(size, options=row["options"]) as episodes:
        plays = (play(each, agent, row, member) for member, each in enumerate(episodes))
        rewards = [reward for reward in await asyncio.gather(*plays) if reward is not None]
    if rewards:
        mean, spread = statistics.mean(rewards), statistics.pstdev(rewards) + 1e-6
        advantages = [round((reward - mean) / spread, 2) for reward in rewards]
        print(f"{row['name']}: rewards {rewards} advantages {advantages}")


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", help="shards that serve Terminal (default: start two here)")
    parser.add_argument("--endpoint", help="such as http://localhost:8000/v1")
    parser.add_argument("--model", default="default")
    parser.add_argument("--size", type=int, default=8)
    args = parser.parse_args()
    if args.target:
        opening = envshard.aio.connect(args.target)
    else:
        opening = envshard.aio.local("envshard.sandbox:Terminal", shards=2)
    async with opening as pool:
        agent = chat_model(args.endpoint, args.model, pool.tools) if args.endpoint else scripted
        await asyncio.gather(*(rollout(pool, agent, row, args.size) for row in rows(TASKS)))


if __name__ == "__main__":
    asyncio.run(main())
