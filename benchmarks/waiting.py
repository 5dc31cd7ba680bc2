"""Envs whose steps wait, on the loop host and on the thread host."""

import asyncio
import random
import time
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack
from functools import partial
from typing import Any

import psutil

from benchmarks.envs import AsyncJudged, Judged
from benchmarks.measure import compare, python, row, running
from envshard import aio

Step = Callable[[str], Awaitable[Any]]

_EPISODES, _STEPS, _ROUNDS = 256, 4, 3


async def _rate(steps: Sequence[Step], seed: int = 0) -> float:
    """The sum of the episodes' own rates. With one seed, every contender waits the same times."""

    async def play(number: int, step: Step) -> float:
        rng, began = random.Random(seed * len(steps) + number), time.perf_counter()
        for _ in range(_STEPS):
            await step(f"{rng.uniform(0.5, 2):.3f}")
        return _STEPS / (time.perf_counter() - began)

    return sum(await asyncio.gather(*map(play, range(len(steps)), steps)))


async def _beside_peers(kind: str, url: str) -> None:
    from openenv import GenericEnvClient

    env = AsyncJudged if kind == "async" else Judged
    async with AsyncExitStack() as stack:
        opening = aio.local(env, shards=2, kwargs={"url": url}, concurrency=_EPISODES // 2)
        pool = await stack.enter_async_context(opening)
        plain: list[Step] = [env(url).step for _ in range(_EPISODES)]
        if env is Judged:
            threads = stack.enter_context(ThreadPoolExecutor(_EPISODES))
            plain = [partial(asyncio.get_running_loop().run_in_executor, threads, s) for s in plain]
        server = stack.enter_context(running(*python("benchmarks.openenv_server", kind, url)))
        theirs, base_url = [], f"http://127.0.0.1:{int(server.stdout.readline())}"
        for _ in range(_EPISODES):
            client = await stack.enter_async_context(GenericEnvClient(base_url=base_url))
            await client.reset()
            theirs.append(lambda action, client=client: client.step({"action": action}))
        contenders = {
            "EnvShard": [(await pool.episode()).step for _ in range(_EPISODES)],
            "plain asyncio": plain,
            "OpenEnv's server": theirs,
        }
        rates: dict[str, list[float]] = {name: [] for name in contenders}
        for seed in range(_ROUNDS):
            for name, steps in contenders.items():
                rates[name].append(await _rate(steps, seed))
    work = f"256 {kind} episodes that wait 0.5 to 2 s for HTTP"
    compare(work, rates, {"plain asyncio": "0.95x", "OpenEnv's server": "1.0x"})


def judged() -> None:
    with running(*python("benchmarks.judge")) as judge:
        url = f"http://127.0.0.1:{int(judge.stdout.readline())}"
        for kind in ("async", "blocking"):
            asyncio.run(_beside_peers(kind, url))


async def _sleep_in_crowds(env: str, count: int, work: str, target: str) -> None:
    def resident() -> int:
        return sum(each.memory_info().rss for each in psutil.Process().children(recursive=True))

    async with aio.local(env, shards=2, slots=count // 2, concurrency=count // 2) as pool:
        before = resident()
        steps = [
            each.step for each in await asyncio.gather(*(pool.episode() for _ in range(count)))
        ]
        shares = [await _rate(steps) / count for _ in range(_ROUNDS)]
        grown = (resident() - before) / count / 1024
    row(work, "share of the ideal", shares, "{:.1%}", target)
    row(work, "memory for each, in the shard", [grown], "{:.1f} KiB")


def crowds() -> None:
    for env, count, kind, target in (
        ("AsyncSleeper", 8192, "async", "80%"),
        ("Sleeper", 1024, "threaded", "90%"),
    ):
        work = f"{count:,} {kind} episodes of 1 s steps"
        asyncio.run(_sleep_in_crowds(f"benchmarks.envs:{env}", count, work, target))


SECTIONS = judged, crowds
