"""What a process for each instance costs."""

import time
from contextlib import closing
from functools import partial

import gymnasium
import psutil
from gymnasium.vector import AsyncVectorEnv

import envshard
from benchmarks.measure import compare, race, row, stepper

_INSTANCES = 32


def isolated() -> None:
    for env in ("CartPole-v1", "HalfCheetah-v5", "ale_py:ALE/Pong-v5"):
        name = env.rpartition("/")[2][:-3]
        with (
            closing(AsyncVectorEnv([partial(gymnasium.make, env)] * 16)) as forked,
            envshard.local(env, shards=2, isolation="process") as pool,
        ):
            rates = race({"EnvShard": stepper(pool.vector(16)), "AsyncVectorEnv": stepper(forked)})
        compare(f"{name}, 16 isolated envs", rates, {"AsyncVectorEnv": "1.2x"})


def _shards_mib() -> float:
    """Proportional, so that a page which processes share counts once."""
    children = psutil.Process().children(recursive=True)
    return sum(each.memory_full_info().pss for each in children) / 2**20


def instance() -> None:
    with envshard.local("benchmarks.torch_env:Tensors", shards=1, isolation="process") as pool:
        envs, times, before = [], [], _shards_mib()
        for _ in range(_INSTANCES):
            began = time.perf_counter()
            envs.append(pool.env())
            envs[-1].reset(), envs[-1].step(0)
            times.append(1000 * (time.perf_counter() - began))
        added = (_shards_mib() - before) / _INSTANCES
    work = "an isolated instance of an env that imports torch"
    row(work, "time to its first step", times, "{:.0f} ms", "under 50 ms")
    row(work, "memory that it adds", [added], "{:.1f} MiB", "under 15 MiB")


SECTIONS = isolated, instance
