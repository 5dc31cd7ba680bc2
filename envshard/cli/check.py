"""`envshard check`: tries an env on a local shard, recovery included."""

import json
import logging
import math
import re
import time
from collections.abc import Callable
from typing import Any

import psutil

import envshard
from envshard.cli import flags
from envshard.cli.actions import AsJson, Choices, sampler
from envshard.cli.running import one_line
from envshard.wire import values

_EPISODES = 6
_MAX_STEPS = 300
_MAX_SECONDS = 5.0  # For one episode.
_INSTANCES = 4
_BASE_MIB = 200  # An idle shard, and room for its buffers.

_MANIFEST = """\
apiVersion: envshard.dev/v1alpha1
kind: EnvShardSet
metadata:
  name: {name}
spec:
  shards: 4  # Each asks for one core, below.
  # image: one that holds envshard and your env
  env:
    id: {env}
    kwargs: {kwargs}
    replayable: {replayable}
  slotsPerShard: 64  # The memory below is for this many envs.
  resources:
    requests: {{cpu: "1", memory: {memory}Mi}}
"""


def check(
    env: flags.Env, kwargs: flags.Kwargs = "{}", action: Choices = None, as_json: AsJson = False
) -> None:
    """Say whether an env can be served and replayed, and what it costs."""
    arguments = flags.parse_kwargs(kwargs)
    logging.getLogger("envshard").setLevel(logging.ERROR)  # The worker is killed on purpose.
    with envshard.local(env, shards=1, kwargs=arguments, timeout=600) as pool:
        envs = pool.vector(1, autoreset_mode="Disabled", on_lost="raise")
        sample = sampler(envs, action)
        report: dict[str, Any] = {"env": env, "servable": True, **_costs(pool, envs, sample)}
        problem = _find_lasting_state(pool, envs, sample) or _try_recovery(envs, sample)
    report |= {"replayable": problem is None, "problem": problem}
    report["manifest"] = _MANIFEST.format(
        name=_set_name(env),
        env=json.dumps(env),
        kwargs=json.dumps(arguments),
        replayable=json.dumps(problem is None),
        memory=math.ceil(max(_BASE_MIB, report["shard_mib"]) + 64 * report["instance_mib"]),
    )
    if as_json:
        print(json.dumps(report))
        return
    print(f"# {one_line(env)} can be served.")
    print(
        f"# It is not replayable: {one_line(problem)}."
        if problem
        else "# A later episode replays on a fresh instance."
    )
    print("# A step takes {step_ms:.3g} ms, with the round trip.".format(**report))
    print("# An instance takes {instance_ms:.3g} ms and {instance_mib:.2f} MiB.".format(**report))
    print(report["manifest"], end="")


def _play(
    envs: envshard.RemoteVectorEnv,
    seed: int | None,
    actions: Callable[[], Any],
    steps: int = _MAX_STEPS,
) -> tuple[list[Any], list[bytes]]:
    """One episode's actions, and its results without their infos."""
    taken: list[Any] = []
    results = [values.encode(envs.reset(seed=seed)[0])]
    deadline = time.monotonic() + _MAX_SECONDS if steps == _MAX_STEPS else math.inf
    while len(taken) < steps and time.monotonic() < deadline:
        taken.append(actions())
        *result, _ = envs.step(taken[-1])
        results.append(values.encode(result))
        if result[2][0] or result[3][0]:
            break
    return taken, results


def _costs(
    pool: envshard.Pool, envs: envshard.RemoteVectorEnv, sample: Callable[[], Any]
) -> dict[str, float]:
    steps, seconds = 0, 0.0

    def timed() -> Any:
        stamps.append(time.perf_counter())
        return sample()

    for episode in range(_EPISODES):
        stamps: list[float] = []
        steps += len(_play(envs, None if episode else 0, timed)[0])
        seconds += time.perf_counter() - stamps[0]
    before, began = _shard_mib(), time.perf_counter()
    more = pool.vector(_INSTANCES)
    making = time.perf_counter() - began
    more.reset()
    grown = max(0.0, _shard_mib() - before)
    more.close()
    return {
        "step_ms": 1000 * seconds / steps,
        "instance_ms": 1000 * making / _INSTANCES,
        "instance_mib": grown / _INSTANCES,
        "shard_mib": before,
    }


def _find_lasting_state(
    pool: envshard.Pool, used: envshard.RemoteVectorEnv, sample: Callable[[], Any]
) -> str | None:
    """Several episodes, since state such as a reward normaliser's may show in only a few."""
    fresh = pool.vector(1, autoreset_mode="Disabled")
    for seed in range(1, _EPISODES):
        actions, results = _play(used, seed, sample)
        if _play(fresh, seed, iter(actions).__next__, len(actions))[1] != results:
            return (
                "a fresh instance gave other results for the same seed and actions: the env keeps "
                "state across resets or draws from something that its seed does not set"
            )
    return None


def _try_recovery(envs: envshard.RemoteVectorEnv, sample: Callable[[], Any]) -> str | None:
    _play(envs, None, sample)
    envs.reset()
    for process in psutil.Process().children(recursive=True):
        if "envpod.worker" in process.cmdline():
            process.kill()
            break
    try:
        envs.step(sample())
    except envshard.EpisodeLost:
        return "an unseeded episode did not replay, so the env has a generator other than np_random"
    return None


def _shard_mib() -> float:
    children = psutil.Process().children(recursive=True)
    return sum(child.memory_info().rss for child in children) / 2**20


def _set_name(env: str) -> str:
    last = env.rpartition(":")[2]
    words = re.findall(r"[a-z0-9]+", re.sub(r"-v\d+$", "", last.lower()))
    return "-".join(words).lstrip("0123456789-")[:52].rstrip("-") or "env"
