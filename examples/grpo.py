"""GRPO-style rollouts: groups of episodes that start alike, scored against each other.

python examples/grpo.py [--target k8s://NAMESPACE/NAME] [--endpoint URL --model NAME]

It needs `pip install textarena`.
"""

import argparse
import asyncio
import os
import random
import statistics
from collections.abc import Awaitable, Callable

from number_game import ENV, scripted_move

import envshard

Policy = Callable[[str, random.Random], Awaitable[str]]


async def scripted(transcript: str, rng: random.Random) -> str:
    return scripted_move(transcript, rng)


def chat_model(endpoint: str, model: str) -> Policy:
    """Any OpenAI-compatible server, such as vLLM. A key, if needed, is in OPENAI_API_KEY."""
    import openai

    client = openai.AsyncOpenAI(base_url=endpoint, api_key=os.environ.get("OPENAI_API_KEY", "none"))

    async def policy(transcript: str, rng: random.Random) -> str:
        messages = [{"role": "user", "content": transcript}]
        reply = await client.chat.completions.create(model=model, messages=messages)
        return reply.choices[0].message.content or ""

    return policy


async def play(episode: envshard.aio.Episode, policy: Policy, rng: random.Random) -> float | None:
    total = 0.0
    try:
        while not episode.done:
            _, reward, *_ = await episode.step(await policy(episode.observation, rng))
            total += reward
    except envshard.EpisodeLost:
        return None  # Left out: a failure is no reward.
    return total


async def rollout(pool: envshard.aio.Pool, policy: Policy, seed: int, size: int) -> None:
    async with pool.group(size, seed=seed) as episodes:
        plays = (
            play(each, policy, random.Random(f"{seed}/{i}")) for i, each in enumerate(episodes)
        )
        rewards = [reward for reward in await asyncio.gather(*plays) if reward is not None]
    if rewards:
        mean, spread = statistics.mean(rewards), statistics.pstdev(rewards) + 1e-6
        advantages = [round((reward - mean) / spread, 2) for reward in rewards]
        print(f"group {seed}: rewards {[round(r, 2) for r in rewards]} advantages {advantages}")


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", help="shards that serve the game (default: start two here)")
    parser.add_argument("--endpoint", help="such as http://localhost:8000/v1")
    parser.add_argument("--model", default="default")
    parser.add_argument("--groups", type=int, default=4)
    parser.add_argument("--size", type=int, default=8)
    args = parser.parse_args()
    policy = chat_model(args.endpoint, args.model) if args.endpoint else scripted
    opening = (
        envshard.aio.connect(args.target) if args.target else envshard.aio.local(ENV, shards=2)
    )
    async with opening as pool:
        await asyncio.gather(
            *(rollout(pool, policy, seed, args.size) for seed in range(args.groups))
        )


if __name__ == "__main__":
    asyncio.run(main())
