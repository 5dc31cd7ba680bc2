"""What snapshots cost, and what they save."""

import asyncio
import ctypes
import time
from functools import partial
from typing import Any

import numpy as np
import psutil

import envshard
from benchmarks.measure import MANY_SLICES, interleave, race, row, stepper
from envshard import aio


def cost() -> None:
    for name, count in (("CartPole-v1", 64), ("HalfCheetah-v5", 16)):
        with (
            envshard.local(name, shards=2) as usual,
            envshard.local(name, shards=2, snapshots="never") as plain,
        ):
            contenders = {"on": stepper(usual.vector(count)), "off": stepper(plain.vector(count))}
            on, off = race(contenders, MANY_SLICES).values()
        costs, figure = 1 - np.divide(on, off), 'cost of the default, against `snapshots="never"`'
        row(f"{name.partition('-')[0]}, {count} envs", figure, costs, "{:.1%}", "under 3%")


def _seconds_to_recover(pool: envshard.Pool, envs: Any) -> float:
    """The other shard is idle and ready, so this is the rebuild, and not a shard's start."""
    while len(pool.shards) < 2:
        time.sleep(0.05)
    (pid,) = envs.call("pid")
    began = time.perf_counter()
    psutil.Process(pid).kill()
    envs.step([0])
    return time.perf_counter() - began


def depth() -> None:
    start = partial(envshard.local, "benchmarks.envs:Idle", shards=2)
    with start() as young_pool, start() as old_pool:
        cases = {}
        for pool, steps in ((old_pool, 100_000), (young_pool, 1_000)):
            envs = pool.vector(1, read_only=["pid"])
            envs.reset()
            for _ in range(steps):
                envs.step([0])
            cases[steps] = partial(_seconds_to_recover, pool, envs)
        late, early = interleave(cases, rounds=9).values()
    figure = f"recovery at step 100,000, against step 1,000 ({1000 * np.median(early):.0f} ms)"
    row("one episode", figure, np.divide(late, early), "{:.2f}x", "at most 2x")


def held() -> None:
    """From the resident memory's peaks, since the steps kept for errors' `actions` come and go."""
    count, peaks = 16, []
    with envshard.local("benchmarks.envs:Idle", shards=2) as pool:
        before = _resident_kib()
        envs, actions = pool.vector(count), np.zeros(count, int)
        envs.reset()
        for _ in range(200):
            for _ in range(5000):
                envs.step(actions)
            peaks.append((_resident_kib() - before) / count)
    work, figure = (
        "16 episodes of 1,000,000 steps",
        "client's peak for each slot",
    )
    row(work, f"{figure}, steps 100,000 to 300,000", [max(peaks[20:60])], "{:,.0f} KiB")
    row(work, f"{figure}, steps 800,000 to 1,000,000", [max(peaks[160:])], "{:,.0f} KiB", "flat")


def _resident_kib() -> float:
    ctypes.CDLL(None).malloc_trim(0)
    return psutil.Process().memory_info().rss / 1024


def fork() -> None:
    async def seconds(action: Any) -> float:
        began = time.perf_counter()
        result = await action()
        elapsed = time.perf_counter() - began
        if isinstance(result, aio.Episode):
            await result.close()
        return elapsed

    async def main() -> None:
        kwargs = {"max_turns": 1000}
        start = partial(aio.local, "textarena:GuessTheNumber-v0-hardcore", shards=2, kwargs=kwargs)
        async with start() as pool, start(snapshots="never") as plain:
            deep, shallow = await pool.episode(seed=1), await plain.episode(seed=1)
            secret = await deep.call("game_number")
            guesses = [f"[{n}]" for n in range(1, 101) if n != secret][:50]
            steps = [await seconds(partial(shallow.step, guess)) for guess in guesses]
            for guess in guesses:
                await deep.step(guess)
            forks = [1000 * await seconds(deep.fork) for _ in range(21)][1:]
        figure = f"time for a fork (a plain step takes {1000 * np.median(steps):.2f} ms)"
        row("TextArena's GuessTheNumber at depth 50", figure, forks, "{:.1f} ms", "under 10 ms")

    asyncio.run(main())


SECTIONS = cost, depth, held, fork
