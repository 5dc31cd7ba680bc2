"""Whether time and memory depend on how long an episode has run."""

import time
import tracemalloc

import numpy as np
import psutil
from gymnasium.vector import SyncVectorEnv

import envshard
from benchmarks.envs import Idle
from benchmarks.measure import interleave, row
from envshard.rollout import Collector, View


def million() -> None:
    """The last tenth is interleaved with the first of a new episode, as machines drift."""
    with envshard.local("benchmarks.envs:Idle", shards=1) as pool:
        old, new = pool.env(), pool.env()
        old.reset(), new.reset()

        def seconds(env: envshard.RemoteEnv, steps: int) -> float:
            began = time.perf_counter()
            for _ in range(steps):
                env.step(0)
            return time.perf_counter() - began

        def resident() -> float:
            family = [psutil.Process(), *psutil.Process().children(recursive=True)]
            return sum(each.memory_info().rss for each in family) / 2**20

        seconds(old, 200_000)
        before = resident()
        seconds(old, 700_000)
        grown = resident() - before
        ratios = [seconds(old, 20_000) / seconds(new, 20_000) for _ in range(5)]
    work = "one episode of 1,000,000 steps"
    row(work, "time for a step, last tenth against first", ratios, "{:.2f}x", "1x")
    row(work, "memory gained from step 200,000 to 900,000", [grown], "{:.1f} MiB", "0")


def views() -> None:
    def policy(_: object) -> np.ndarray:
        return np.zeros(1, int)

    def collector(steps: int) -> Collector:
        wanted = {"frames": View("obs", "-3:0"), "last": View("action", -1)}
        made = Collector(SyncVectorEnv([Idle]), views=wanted)
        for _ in range(steps // 100):
            made.collect(policy, 100)
        return made

    def held(steps: int) -> tuple[Collector, int]:
        tracemalloc.start()
        made = collector(steps)
        ours = tracemalloc.take_snapshot().filter_traces(
            [tracemalloc.DomainFilter(True, np.lib.tracemalloc_domain)]
        )
        tracemalloc.stop()
        return made, sum(trace.size for trace in ours.traces)

    def at_step_100() -> float:
        young = iter([collector(100) for _ in range(20)])
        return seconds(young)

    def seconds(collectors: object) -> float:
        began = time.perf_counter()
        for each in collectors:
            each.collect(policy, 100)
        return time.perf_counter() - began

    (_, early), (old, late) = held(100), held(100_000)
    times = interleave({"late": lambda: seconds([old] * 20), "early": at_step_100})
    ratios = [a / b for a, b in zip(*times.values(), strict=True)]
    work = "views, step 100,000 against step 100"
    row(work, "time for a step", ratios, "{:.2f}x", "1x")
    row(work, f"memory in arrays ({early} bytes)", [late / early], "{:.2f}x", "1x")


SECTIONS = million, views
