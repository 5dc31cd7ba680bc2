"""verl's shape: one coroutine for each sample, in several processes. A group shares only its seed.

PYTHONPATH=examples envshard up number_game:NumberGame --shards 2 &
python examples/verl_style.py http://127.0.0.1:8000,http://127.0.0.1:8001
"""

import asyncio
import random
import sys
from concurrent.futures import ProcessPoolExecutor
from functools import partial

from number_game import scripted_move

import envshard

Sample = tuple[int, int]  # A group's seed, and a member's number.


async def agent_loop(pool: envshard.aio.Pool, sample: Sample) -> float | None:
    rng, total = random.Random(str(sample)), 0.0
    episode = await pool.episode(seed=sample[0])
    try:
        while not episode.done:
            total += (await episode.step(scripted_move(episode.observation, rng)))[1]
    except envshard.EpisodeLost:
        return None  # Left out: a failure is no reward.
    finally:
        await episode.close()
    return total


def worker(target: str, samples: list[Sample]) -> dict[Sample, float | None]:
    async def run() -> list[float | None]:
        async with envshard.aio.connect(target) as pool:  # One pool for each process and loop.
            return await asyncio.gather(*(agent_loop(pool, sample) for sample in samples))

    return dict(zip(samples, asyncio.run(run()), strict=True))


def main(target: str, groups: int = 4, size: int = 8, workers: int = 3) -> None:
    samples = [(seed, member) for seed in range(groups) for member in range(size)]
    rewards: dict[Sample, float | None] = {}
    with ProcessPoolExecutor(workers) as processes:
        for part in processes.map(
            partial(worker, target), [samples[i::workers] for i in range(workers)]
        ):
            rewards |= part
    for seed in range(groups):
        scores = [rewards[seed, member] for member in range(size)]
        print(f"group {seed}: rewards {[round(score, 2) for score in scores if score is not None]}")


if __name__ == "__main__":
    main(sys.argv[1])
