"""Envs as people wrap them, through the interfaces that trainers call, and over a slow link."""

import itertools
import multiprocessing
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces, wrappers

import envshard
from benchmarks.measure import compare, race, rate, running
from envshard.net import compression
from envshard.rollout import Collector

_LIMIT = "two vectors that move no data"
_SPACE, _NEAR, _FAR = "envshard-bench", "192.168.76.1", "192.168.76.2"
_INSIDE = f"ip netns exec {_SPACE}"


def _normalised() -> gym.Env[Any, Any]:
    env = wrappers.ClipAction(wrappers.RecordEpisodeStatistics(gym.make("Walker2d-v5")))
    return wrappers.NormalizeReward(wrappers.NormalizeObservation(env))


def _stacked() -> gym.Env[Any, Any]:
    env = wrappers.MaxAndSkipObservation(gym.make("ale_py:ALE/Breakout-v5", frameskip=1), 4)
    return wrappers.FrameStackObservation(wrappers.GrayscaleObservation(env), 4)


class Robot(gym.Env[Any, Any]):
    """It has two cameras, which see noise, and physics that takes about 0.1 ms."""

    _camera = spaces.Box(0, 255, (256, 256, 3), np.uint8)
    observation_space = spaces.Dict(left=_camera, right=_camera)
    action_space = spaces.Box(-1, 1, (7,))

    def __init__(self) -> None:
        self._picture = self._camera.sample()

    def reset(self, **_: Any) -> Any:
        return self.step(None)[0], {}

    def step(self, action: Any) -> Any:
        self._picture[0] = sum(n for n in range(4000)) % 256
        return {"left": self._picture.copy(), "right": self._picture.copy()}, 0.0, False, False, {}


_WORK: dict[str, tuple[Callable[[], Any], int]] = {
    "CartPole": (partial(gym.make, "CartPole-v1"), 64),
    "FrozenLake": (partial(gym.make, "FrozenLake-v1"), 64),
    "HalfCheetah": (partial(gym.make, "HalfCheetah-v5"), 16),
    "Hopper": (partial(gym.make, "Hopper-v5"), 16),
    "Humanoid": (partial(gym.make, "Humanoid-v5"), 16),
    "normalised Walker2d": (_normalised, 16),
    "MiniGrid": (partial(gym.make, "minigrid:MiniGrid-DoorKey-8x8-v0"), 32),
    "ALE/Pong": (partial(gym.make, "ale_py:ALE/Pong-v5"), 16),
    "stacked Breakout": (_stacked, 16),
    "a robot with two cameras": (Robot, 16),
}


def _stepping(envs: Any) -> Callable[[], object]:
    single = getattr(envs, "single_action_space", envs.action_space)  # SB3's has only the second.
    space = gym.vector.utils.batch_space(single, envs.num_envs)
    actions = itertools.cycle([space.sample() for _ in range(64)])
    envs.reset()
    return lambda: envs.step(next(actions))


def _half(make: Callable[[], Any], count: int, cpu: int, pipe: Any) -> None:
    os.sched_setaffinity(0, {cpu})
    step = _stepping(gym.vector.SyncVectorEnv([make] * count, copy=False))
    while os.read(pipe.fileno(), 1) == b"!":
        step()
        os.write(pipe.fileno(), b"!")


@contextmanager
def _limit(make: Callable[[], Any], count: int) -> Iterator[Callable[[], None]]:
    pipes, halves = [], []
    for cpu in sorted(os.sched_getaffinity(0))[:2]:
        ours, theirs = multiprocessing.Pipe()
        pipes.append(ours)
        halves.append(multiprocessing.Process(target=_half, args=(make, count // 2, cpu, theirs)))
        halves[-1].start()

    def step() -> None:
        for each in pipes:
            os.write(each.fileno(), b"!")
        for each in pipes:
            os.read(each.fileno(), 1)

    try:
        yield step
    finally:
        for each in halves:
            each.kill()


def _race(work: str, steps: dict[str, Any], count: int, targets: dict[str, str]) -> None:
    compare(
        work, race({name: partial(rate, each, count) for name, each in steps.items()}, 2), targets
    )


def untuned() -> None:
    for name, (make, count) in _WORK.items():
        with _limit(make, count) as limit, envshard.local(make, shards=2) as pool:
            steps = {"ours": _stepping(pool.vector(count)), _LIMIT: limit}
            steps["SyncVectorEnv"] = _stepping(gym.vector.SyncVectorEnv([make] * count))
            _race(f"{name}, {count} envs", steps, count, {_LIMIT: "0.95x, or 0.9x with images"})


def _reading(step: Callable[[], Any]) -> Callable[[], object]:
    """A lent batch is paged in as it is read, which a trainer does and a benchmark may not."""
    return lambda: [each.max() for each in step()[0].values()]


def read() -> None:
    with envshard.local(Robot, shards=2) as pool:
        steps = {"ours": _reading(_stepping(pool.vector(16)))}
        steps["SyncVectorEnv"] = _reading(_stepping(gym.vector.SyncVectorEnv([Robot] * 16)))
        _race("the same robot, with every pixel read", steps, 16, {})


def _monitored(name: str) -> Any:
    from stable_baselines3.common.monitor import Monitor

    return Monitor(gym.make(name))


def _collecting(envs: Any, seconds: float = 0, **arguments: Any) -> Callable[[], object]:
    """The policy waits that long for each env."""
    collector, actions = Collector(envs, **arguments), envs.action_space.sample()

    def policy(inputs: Any) -> Any:
        if seconds:
            time.sleep(seconds * len(inputs["obs"]))
        return actions[: len(inputs["obs"])]

    return lambda: collector.collect(policy, 16)


def interfaces() -> None:
    from stable_baselines3.common.vec_env import DummyVecEnv

    from envshard.adapters.sb3 import ShardVecEnv

    for name, count in (("CartPole-v1", 64), ("Hopper-v5", 16)):
        make, work = partial(_monitored, name), f"{name[:-3]} in `Monitor`, {count} envs"
        sync = partial(gym.vector.SyncVectorEnv, [make] * count)
        with envshard.local(make, shards=2) as pool:
            steps = {"ours": _stepping(ShardVecEnv(pool, count))}
            steps["DummyVecEnv"] = _stepping(DummyVecEnv([make] * count))
            _race(f"{work}, for SB3", steps, count, {"DummyVecEnv": "1.5x"})
            steps = {"ours": _stepping(pool.vector(count, autoreset_mode="SameStep"))}
            steps["SyncVectorEnv"] = _stepping(sync(autoreset_mode="SameStep"))
            _race(f"{work}, same-step", steps, count, {"SyncVectorEnv": "1.4x"})
            steps = {"ours": _collecting(pool.vector(count)), "SyncVectorEnv": _collecting(sync())}
            _race(f"{work}, in a `Collector`", steps, 16 * count, {"SyncVectorEnv": "1.4x"})
    with envshard.local("Humanoid-v5", shards=2) as pool:
        seconds = 1 / rate(_stepping(pool.vector(32)), 32)
        steps = {"ours": _collecting(pool.vector(32), seconds, overlap=True)}
        steps["no overlap"] = _collecting(pool.vector(32), seconds)
        work = "Humanoid, 32 envs, `overlap=True`, a policy that waits as long"
        _race(work, steps, 16 * 32, {"no overlap": "1.7x"})


def _run(script: str) -> None:
    subprocess.run(["sh", "-ec", script], check=True)


class UncompressedRobot(Robot):
    def __init__(self) -> None:
        super().__init__()
        compression.Compressor.shrink = lambda _, pieces: pieces


@contextmanager
def _far_away(env: str) -> Iterator[Callable[[], object]]:
    """In a PID namespace too, so that the shards cannot share memory with the trainer."""
    apart = *_INSIDE.split(), "unshare", "--pid", "--fork", "--kill-child", "--mount-proc"
    up = Path(sys.executable).with_name("envshard"), "up", env, "--shards", 2, "--port", 0
    with running(*apart, *up, "--host", _FAR) as shards:
        assert shards.stdout
        try:
            with envshard.connect(shards.stdout.readline().strip().split(",")) as pool:
                yield _stepping(pool.vector(16))
        finally:
            shards.kill()  # `unshare` ignores anything milder.


def link() -> None:
    """The shards are in a network namespace of their own. It needs root."""
    shaped = f"{_INSIDE} tc qdisc replace dev far root tbf rate 1gbit burst 256kb latency 50ms"
    plain = f"{_INSIDE} tc qdisc replace dev far root pfifo"
    _run(f"ip netns add {_SPACE}")
    try:
        _run(f"""ip link add {_SPACE} type veth peer name far netns {_SPACE}
        ip addr add {_NEAR}/30 dev {_SPACE}; ip link set {_SPACE} up
        {_INSIDE} sh -c 'ip addr add {_FAR}/30 dev far; ip link set far up; ip link set lo up'""")
        with _far_away("ale_py:ALE/Pong-v5") as step:

            def over(script: str) -> float:
                _run(script)
                return rate(step, 16)

            rates = race({"ours": partial(over, shaped), "no limit": partial(over, plain)}, 2)
        compare("ALE/Pong, 16 envs, over 1 Gbit/s", rates, {"no limit": "0.9x"})
        _run(shaped)
        with (
            _far_away(f"{__name__}:Robot") as ours,
            _far_away(f"{__name__}:UncompressedRobot") as theirs,
        ):
            steps = {"ours": ours, "no compression": theirs}
            _race("the robot's noise, over 1 Gbit/s", steps, 16, {"no compression": "0.95x"})
    finally:
        _run(f"ip netns del {_SPACE}")


SECTIONS = untuned, read, interfaces, link
