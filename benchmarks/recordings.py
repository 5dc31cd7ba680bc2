"""What recording costs a trainer, and whether a long recording reads as fast as a short one."""

import asyncio
import html
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from typing import Any
from urllib.request import ProxyHandler, build_opener

import psutil

import envshard
from benchmarks.measure import SECONDS, interleave, row, running, stepper
from envshard.recording import Record

_ENVSHARD = Path(sys.executable).with_name("envshard")
_SIZES = 10_000, 1_000_000
_TURNS = 20


def _row_of_cost(
    work: str, every: int, on: Callable[[], float], off: Callable[[], float], target: int = 10
) -> None:
    """Each turn begins untimed, so that it is charged for its own writing and no other."""
    turns = {play: lambda play=play: sum([play() for _ in range(6)][2:]) for play in (on, off)}
    costs = [1 - a / b for a, b in zip(*interleave(turns, rounds=15).values(), strict=True)]
    row(work, f"cost of recording, `every={every}`", costs, "{:.0%}", f"under {target}%")


async def _play_text(pool: envshard.aio.Pool) -> float:
    async def play() -> None:
        async with pool.episode() as episode:
            for _ in range(_TURNS):
                await episode.step("go")

    count, began = 0, time.perf_counter()
    while (now := time.perf_counter()) < began + SECONDS:
        count += len(await asyncio.gather(*(play() for _ in range(64))))
    return count / (now - began)


def recording() -> None:
    with tempfile.TemporaryDirectory() as folder:
        for work, env, count, every, target in (
            ("HalfCheetah, 16 envs", "HalfCheetah-v5", 16, 1, 10),
            ("CartPole, 64 envs", "CartPole-v1", 64, 100, 10),
            ("Pong with its frames, 16 envs", "ale_py:ALE/Pong-v5", 16, 1, 15),
        ):
            with (
                envshard.local(env, shards=2, record=Record(folder, every)) as on,
                envshard.local(env, shards=2) as off,
            ):
                both = stepper(on.vector(count)), stepper(off.vector(count))
                _row_of_cost(work, every, *both, target)
        with asyncio.Runner() as runner:

            async def start(record: Any) -> envshard.aio.Pool:
                return await envshard.aio.local("benchmarks.envs:Text", shards=2, record=record)

            pools = [runner.run(start(record)) for record in (folder, False)]
            on, off = (lambda pool=pool: runner.run(_play_text(pool)) for pool in pools)
            _row_of_cost(f"text env, 64 episodes of {_TURNS} steps", 1, on, off)
            for pool in pools:
                runner.run(pool.close())


def _record(folder: str, count: int) -> None:
    """A round has 32 groups of 8, all of one of 100 tasks."""
    with envshard.local("CartPole-v1", shards=2, record=Record(folder, every=100)) as pool:
        envs = pool.vector(256, kwargs={"max_episode_steps": 1})
        for number in range(count // 256):
            seeds = [32 * number + at // 8 for at in range(256)]
            envs.reset(seed=seeds, options={"name": f"task-{number % 100}"})
            envs.step(envs.action_space.sample())


def _export_mib(folder: str) -> float:
    """It is polled, since a child's `ru_maxrss` starts at that of this much larger process."""
    with tempfile.TemporaryDirectory() as scratch:
        command, peak = (_ENVSHARD, "export", folder, f"{scratch}/out"), 0
        export = psutil.Popen(command, stdout=subprocess.DEVNULL)
        while export.poll() is None:
            peak = max(peak, export.memory_info().rss)
            time.sleep(0.02)
        assert export.returncode == 0 and os.path.getsize(f"{scratch}/out")
    return peak / 2**20


def viewing() -> None:
    get = build_opener(ProxyHandler({})).open

    def milliseconds(urls: Iterator[str]) -> float:
        began = time.perf_counter()
        get(next(urls)).read()
        return 1000 * (time.perf_counter() - began)

    with ExitStack() as stack:
        folders = [stack.enter_context(tempfile.TemporaryDirectory()) for _ in _SIZES]
        views: dict[str, list[Callable[[], float]]] = {}
        for folder, count in zip(folders, _SIZES, strict=True):
            _record(folder, count)
            began = time.perf_counter()
            url = stack.enter_context(running(_ENVSHARD, "view", folder)).stdout.readline().strip()
            dots = re.findall(r'/(episodes\?[^"]*since[^"]*)"><circle', get(url).read().decode())
            seconds = time.perf_counter() - began
            row(
                f"a recording of {count:,} episodes",
                "time to its first page",
                [seconds],
                "{:.1f} s",
            )
            some = [
                each for each in islice(envshard.recording.open(folder), 2000) if each.has_steps
            ]
            paths = {
                "the curves": [""],
                "the tasks": ["tasks", "tasks?sort=equal"],
                "the groups": [f"groups?page={page}" for page in range(1, 9)],
                "a task's groups": [f"groups?task=task-{number}" for number in range(30)],
                "a point's episodes": [html.unescape(each) for each in dots],
                "all episodes by return": [
                    f"episodes?sort=total_reward&page={n}" for n in (1, 10**9)
                ],
                "an episode": [f"episodes/{each.id}" for each in some],
                "a group": [f"groups/{each.group}" for each in some],
            }
            for name, own in paths.items():
                urls = cycle([url + path for path in own])
                views.setdefault(name, []).append(partial(milliseconds, urls))
        work = "a recording of a million episodes, against one of 10,000"
        for name, (small, large) in views.items():
            first = large()
            short, long = interleave({"short": small, "long": large}).values()
            ratios = [a / b for a, b in zip(long, short, strict=True)]
            figure = f"time for {name} ({min(short):.0f} ms; {first:.0f} ms the first time)"
            row(work, figure, ratios, "{:.2f}x", "at most 3x")
        short_mib, long_mib = map(_export_mib, folders)
        figure = f"peak memory of `export` ({short_mib:.0f} MiB)"
        row(work, figure, [long_mib / short_mib], "{:.2f}x", "flat")


SECTIONS = recording, viewing
