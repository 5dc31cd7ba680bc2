"""Vectors of real envs on two local shards, beside the peers."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import gymnasium
import psutil
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

import envshard
from benchmarks import measure
from benchmarks.measure import compare, interleave, python, race, row, running, stepper
from envshard.core.history.log import Log
from envshard.net import shared_memory
from tests.support.certificates import issue
from tests.support.nginx import nginx
from tests.support.shards import Shards

# Ray probes an outside address when it starts, so it gets a network with nothing but loopback.
_ISOLATED = (
    "unshare",
    "-rn" if os.geteuid() else "-n",
    "sh",
    "-c",
    'ip link set lo up && exec "$@"',
    "sh",
)


_BARE = "a bare loop"


def _bare(count: int) -> tuple[object, ...]:
    return python("benchmarks.runner", "bare", "CartPole-v1", count)


def _ask(*runners: Any) -> float:
    for runner in runners:
        print(file=runner.stdin, flush=True)
    answers = (
        next(line for line in runner.stdout if line.startswith("rate ")) for runner in runners
    )
    return sum(float(answer.split()[1]) for answer in answers)


def _beside_peers(
    work: str, env: str, count: int, targets: dict[str, str], native: dict[str, Any]
) -> None:
    makers = [partial(gymnasium.make, env)] * count
    with ExitStack() as stack:
        enter = stack.enter_context
        forked = enter(closing(AsyncVectorEnv(makers)))
        contenders: dict[str, Callable[[], float]] = {
            "EnvShard": stepper(enter(envshard.local(env, shards=2)).vector(count)),
            "AsyncVectorEnv": stepper(forked),
            "SyncVectorEnv": stepper(SyncVectorEnv(makers)),
        }
        if "the limit" in targets:
            half = python("benchmarks.runner", "sync", env, count // 2)
            contenders["the limit"] = partial(_ask, enter(running(*half)), enter(running(*half)))
        if _BARE in targets:
            contenders[_BARE] = partial(_ask, enter(running(*_bare(count))))
        if "Ray actors" in targets:
            ray = running(
                *_ISOLATED, *python("benchmarks.runner", "ray", env, count), ends_with_input=True
            )
            contenders["Ray actors"] = partial(_ask, enter(ray))
        contenders |= {name: stepper(make(), forked.action_space) for name, make in native.items()}
        rates = race(contenders)
    compare(work, rates, targets)
    measure.RATES[work] = {name: statistics.median(each) for name, each in rates.items()}


def _envpool(env: str, count: int, **settings: Any) -> Any:
    import envpool

    return envpool.make_gymnasium(env, num_envs=count, **settings)


def pair() -> None:
    _beside_peers("CartPole, 2 envs", "CartPole-v1", 2, {"AsyncVectorEnv": "1.2x", _BARE: ""}, {})


def cartpole() -> None:
    targets = {
        "AsyncVectorEnv": "7x",
        "Ray actors": "4x",
        "SyncVectorEnv": "1.25x",
        "the limit": "",
    }
    targets[_BARE] = ""
    native = {
        "EnvPool": partial(_envpool, "CartPole-v1", 64),
        "Gymnasium's native vector": partial(gymnasium.make_vec, "CartPole-v1", 64),
    }
    _beside_peers("CartPole, 64 envs", "CartPole-v1", 64, targets, native)


def pong() -> None:
    whole_frames = {"img_height": 210, "img_width": 160, "gray_scale": False, "stack_num": 1}
    native = {
        "EnvPool": partial(_envpool, "Pong-v5", 16, repeat_action_probability=0.25, **whole_frames)
    }
    targets = {"AsyncVectorEnv": "1.3x", "SyncVectorEnv": "1.6x", "the limit": "0.80x"}
    _beside_peers("ALE/Pong, 16 envs", "ale_py:ALE/Pong-v5", 16, targets, native)


def cheetah() -> None:
    native = {"EnvPool": partial(_envpool, "HalfCheetah-v5", 16)}
    targets = {"AsyncVectorEnv": "1.5x", "SyncVectorEnv": "1.2x"}
    _beside_peers("HalfCheetah, 16 envs", "HalfCheetah-v5", 16, targets, native)


def uncompiled() -> None:
    for count in (2, 64, 1024):
        runner = python("benchmarks.runner", "local", "CartPole-v1", count)
        with (
            running("env", "ENVSHARD_NO_EXTENSIONS=1", *runner, ends_with_input=True) as plain,
            running(*runner, ends_with_input=True) as compiled,
        ):
            rates = race({"plain": partial(_ask, plain), "compiled": partial(_ask, compiled)})
        compare(f"CartPole, {count:,} envs, uncompiled", rates, {})


def thousand() -> None:
    makers = [partial(gymnasium.make, "CartPole-v1")] * 1024
    with envshard.local("CartPole-v1", shards=2) as pool:
        ours, theirs = stepper(pool.vector(1024)), stepper(SyncVectorEnv(makers))
        with running(*_bare(1024)) as bare:
            rates = race({"EnvShard": ours, "SyncVectorEnv": theirs, _BARE: partial(_ask, bare)})
    compare("CartPole, 1,024 envs", rates, {"SyncVectorEnv": "1.55x"})


def native() -> None:
    with envshard.local("CartPole-v1", shards=2, slots=2048, vectorized=True) as pool:
        envs = pool.vector(4096)
        rates = race(
            {
                "EnvShard": stepper(envs),
                "EnvPool": stepper(_envpool("CartPole-v1", 4096), envs.action_space),
                "the same in one process": stepper(gymnasium.make_vec("CartPole-v1", 4096)),
            }
        )
    compare("Gymnasium's native CartPole, 4,096 envs", rates, {"EnvPool": "8x"})
    kwargs = {"task_id": "HalfCheetah-v5"}
    with envshard.local("envpool:make_gymnasium", shards=2, kwargs=kwargs, vectorized=True) as pool:
        envs = pool.vector(64)
        theirs = stepper(_envpool("HalfCheetah-v5", 64), envs.action_space)
        rates = race({"EnvShard": stepper(envs), "EnvPool in process": theirs})
    compare("EnvPool's HalfCheetah in shards, 64 envs", rates, {"EnvPool in process": "0.8x"})


@patch.object(shared_memory, "IS_AVAILABLE", False)
def encrypted() -> None:
    """With no shared memory, as between machines."""
    for work, env, count in (
        ("CartPole, 64 envs", "CartPole-v1", 64),
        ("CartPole, 1,024 envs", "CartPole-v1", 1024),
        ("ALE/Pong, 16 envs", "ale_py:ALE/Pong-v5", 16),
    ):
        with Shards() as shards, tempfile.TemporaryDirectory() as folder:
            ca = issue(Path(folder))
            plain = [shards.start(env).url for _ in range(2)]
            sealed = [
                f"https://127.0.0.1:{shards.start(env, f'--tls={folder}').port}" for _ in plain
            ]
            with (
                envshard.connect(sealed, min_shards=2, ca=ca) as ours,
                envshard.connect(plain, min_shards=2) as theirs,
            ):
                pools = {"TLS": ours, "plain text": theirs}
                rates = race({name: stepper(pool.vector(count)) for name, pool in pools.items()})
        compare(f"{work}, with TLS", rates, {"plain text": "0.9x"})


def journaling() -> None:
    """Against shards that take no checksums or starting states, and a client with no journal."""
    with (
        envshard.local("CartPole-v1", shards=2) as pool,
        envshard.local("CartPole-v1", shards=2, replayable=False) as bare,
    ):
        step_bare = stepper(bare.vector(64))

        def without() -> float:
            with patch.object(Log, "cut", Log.clear):
                return step_bare()

        contenders = {"on": stepper(pool.vector(64)), "off": without}
        on, off = race(contenders, measure.MANY_SLICES).values()
    costs = [1 - a / b for a, b in zip(on, off, strict=True)]
    row("CartPole, 64 envs", "cost of journaling", costs, "{:.0%}", "under 15%")


def stall() -> None:
    with envshard.local("CartPole-v1", shards=2) as pool:
        envs = pool.vector(64)
        play = stepper(envs)

        def kill_and_step() -> float:
            while [shard.used for shard in pool.shards] != [32, 32]:
                play()
            shard = next(each for each in psutil.Process().children() if "envpod" in each.cmdline())
            for process in [shard, *shard.children()]:
                process.kill()
            began = time.perf_counter()
            envs.step(envs.action_space.sample())
            return time.perf_counter() - began

        (stalls,) = interleave({"stall": kill_and_step}).values()
        assert pool.stats.replayed == 32 * (measure.ROUNDS + 1)
    row("CartPole, 64 envs", "stall after a shard is killed", stalls, "{:.2f} s", "under 0.5 s")


def proxied() -> None:
    def kill_and_step() -> float:
        with Shards() as shards, tempfile.TemporaryDirectory() as folder:
            victim, other = (shards.start("CartPole-v1") for _ in range(2))
            with (
                nginx(Path(folder), [victim], [other]) as urls,
                envshard.connect(urls, min_shards=2) as pool,
            ):
                stepper(envs := pool.vector(64))()
                victim.kill()
                began = time.perf_counter()
                envs.step(envs.action_space.sample())
                assert pool.stats.replayed == 32
                return time.perf_counter() - began

    (stalls,) = interleave({"stall": kill_and_step}, warm=False).values()
    row("CartPole, 64 envs", "the same stall behind nginx", stalls, "{:.2f} s", "under 2 s")


def startup() -> None:
    memory = []

    def first_observation() -> float:
        began = time.perf_counter()
        with envshard.local("CartPole-v1", shards=2) as pool:
            pool.vector(2).reset()
            seconds = time.perf_counter() - began
            shard = next(each for each in psutil.Process().children() if "envpod" in each.cmdline())
            memory.append(
                sum(each.memory_info().rss for each in [shard, *shard.children()]) / 2**20
            )
        return seconds

    def imports() -> float:
        began = time.perf_counter()
        subprocess.check_call([sys.executable, "-c", "import gymnasium, fastapi, uvicorn"])
        return time.perf_counter() - began

    ours, theirs = interleave({"local": first_observation, "imports": imports}).values()
    figure = (
        f"time against importing gymnasium, fastapi and uvicorn ({statistics.median(theirs):.2f} s)"
    )
    ratios = [a / b for a, b in zip(ours, theirs, strict=True)]
    row("`local()` to the first observation", figure, ratios, "{:.2f}x", "at most 3x")
    row("an idle shard", "resident memory", memory[1:], "{:.0f} MiB")


SECTIONS = (
    pair,
    cartpole,
    thousand,
    uncompiled,
    pong,
    cheetah,
    native,
    encrypted,
    journaling,
    stall,
    proxied,
    startup,
)
