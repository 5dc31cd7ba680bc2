"""Faults of an env, and of the way in which a trainer starts it, on the hosts that they concern."""

import asyncio
import dataclasses
import fcntl
import logging
import multiprocessing
import os
import random
import re
import signal
import subprocess
import sys
import threading
import time
from random import randrange
from types import SimpleNamespace

import psutil
import pytest

import envshard
from envpod import vitals
from envpod.settings import Settings
from envpod.worker.hosts.timing import Call, Timer
from envshard import aio
from envshard.net.http import Route
from envshard.net.metrics import read_metrics
from tests.support.shards import ENVIRON, is_gone, kill_worker, local_shard, until, wait_until

pytestmark = pytest.mark.slow

PRIZE = 1


class Panic(BaseException):
    pass


class Doer:
    """An action is a method's name and its arguments, and the observation is its result."""

    def __init__(self, shared=None):
        self.shared = shared

    def reset(self, seed=None):
        return 0, {}

    def step(self, action):
        return getattr(self, action[0])(*action[1:]), 0.0, False, False, {}

    def panic(self):
        raise Panic("in Rust")

    def clock(self):
        return time.perf_counter()

    def hang(self):
        signal.pause()

    def variable(self, name):
        return os.environ.get(name)

    def prize(self):
        return PRIZE, randrange(10**9)

    def pid(self):
        return os.getpid()

    def log(self):
        logging.getLogger("game").info("an info line")

    def count(self):
        with self.shared["value"].get_lock():
            self.shared["value"].value += 1
        self.shared["queue"].put("counted")
        self.shared["table"]["seen"] = True


class AsyncDoer(Doer):
    async def step(self, action):
        if action[0] == "stick":
            await asyncio.to_thread(threading.Event().wait)
        return super().step(action)


@pytest.mark.parametrize(
    ("env", "settings"),
    [(Doer, {}), (Doer, {"concurrency": 2}), (AsyncDoer, {}), (Doer, {"isolation": "process"})],
)
def test_a_base_exception_is_the_envs_error(env, settings):
    with envshard.local(env, shards=1, **settings) as pool:
        one = pool.env()
        one.reset()
        with pytest.raises(envshard.EnvError, match="Panic: in Rust"):
            one.step(["panic"])
        assert pool.stats.recreated_workers == 0


def test_a_hang_is_named_though_the_replay_fails_and_a_kill_is_not_the_episodes_doing():
    async def main():
        async with (
            aio.local(Doer, shards=1, step_timeout=1, snapshots="never") as pool,
            pool.group(2) as group,
        ):
            await asyncio.gather(*(each.step(["clock"]) for each in group))
            steps = group[0].step(["hang"]), group[1].step(["clock"])
            hung, other = await asyncio.gather(*steps, return_exceptions=True)
            assert (hung.cause, other.cause) == ("timeout", "shard") and "timeout" in str(hung)
        async with aio.local(Doer, shards=1, replayable=False) as pool, pool.episode() as episode:
            step = asyncio.create_task(episode.step(["hang"]))
            url = pool.shards[0].url
            await until(lambda: read_metrics(Route(url))["calls_running"])
            kill_worker(local_shard(pool))
            (lost,) = await asyncio.gather(step, return_exceptions=True)
            assert lost.cause == "shard"

    asyncio.run(main())


def test_threads_that_an_async_env_leaves_hanging_count_as_stuck():
    async def main():
        async with aio.local(AsyncDoer, shards=1, slots=4, step_timeout=0.5) as pool:
            async with pool.group(2) as group:
                await asyncio.gather(*(e.step(["stick"]) for e in group), return_exceptions=True)
            await until(lambda: pool.stats.recreated_workers)

    asyncio.run(main())


@pytest.mark.parametrize(
    ("seconds", "own", "others", "ticks"),
    [
        (0.25, 0, 0, 8),  # It hangs.
        (0.25, 0, 0.25, 8),  # It hangs on a busy shard.
        (0.25, 0.001, 0.249, 80),  # It queues, or polls for ever.
        (60, 0, 0, 4),  # The shard is frozen again and again.
        (1.5, 1.5, 0, 2),  # It blocks the others.
    ],
)
def test_only_a_calls_own_time_counts(seconds, own, others, ticks):
    timer = Timer(Settings("", step_timeout=1.999), now=0)
    calls = [Call(SimpleNamespace(heartbeat=[0, vitals.CALLING, 0]), None, 0) for _ in range(2)]
    calls[0].ran = calls[1].ran = 0
    for tick in range(1, ticks + 1):
        ran = dict(zip(calls, (tick * own, tick * others), strict=True))
        late = [call for call, _ in timer.tick(tick * seconds, calls, ran.get)]
        assert (calls[0] in late) == (tick == ticks)


@pytest.mark.parametrize("own", [None, "/the/trainers/own"])
def test_the_env_has_the_trainers_own_python_path_and_log_level(own, monkeypatch, caplog, capfd):
    monkeypatch.setenv("PYTHONPATH", own) if own else monkeypatch.delenv("PYTHONPATH", False)
    with caplog.at_level(logging.INFO, "game"), envshard.local(Doer, shards=1) as pool:
        env = pool.env()
        env.reset(), env.step(["log"])
        assert env.step(["variable", "PYTHONPATH"])[0] == own
    assert re.search(r"\[local-0 slot 0] \[\w+-0] an info line", capfd.readouterr().err)


@pytest.mark.parametrize("settings", [{}, {"isolation": "process"}, {"snapshots": "step"}], ids=str)
def test_forked_workers_see_the_trainer_as_it_stood_also_after_a_restart(monkeypatch, settings):
    monkeypatch.setitem(globals(), "PRIZE", 7)
    lock, before = threading.Lock(), {*psutil.Process().children(recursive=True)}
    with envshard.local(lambda: lock and Doer(), shards=1, context="fork", **settings) as pool:
        monkeypatch.setitem(globals(), "PRIZE", 8)
        for kill in (lambda pid: os.kill(pid, signal.SIGKILL), lambda _: local_shard(pool).kill()):
            with pool.env() as env:
                env.reset(seed=3)
                kill(env.call("pid"))
                assert env.step(["prize"])[0] == (7, random.Random(3).randrange(10**9))
    wait_until(lambda: all(map(is_gone, {*psutil.Process().children(recursive=True)} - before)))


def test_objects_of_multiprocessing_stay_shared():
    context = multiprocessing.get_context("spawn")
    with context.Manager() as manager:
        shared = {"value": context.Value("i"), "queue": context.Queue(), "table": manager.dict()}
        with envshard.local(Doer, shards=2, kwargs={"shared": shared}) as pool:
            envs = pool.vector(2)
            envs.reset(), envs.step([["count"]] * 2)
            assert (shared["value"].value, shared["table"]["seen"]) == (2, True)
            assert shared["queue"].get(timeout=60) == "counted"


RANK = """
import multiprocessing, envshard
class Game:
    def reset(self, seed=None):
        return "made", {}
    def step(self, action): ...
def rank():
    with envshard.local(Game, shards=1, snapshots="step") as pool:
        (env := pool.env()).reset()
        print(pool.restore(env.save()).reset()[0])
if __name__ == "__main__":
    multiprocessing.get_context("spawn").Process(target=rank).start()
"""


def test_a_rank_that_was_spawned_serves_a_class_of_its_script(tmp_path):
    (script := tmp_path / "train.py").write_text(RANK)
    assert subprocess.check_output([sys.executable, script], env=ENVIRON, text=True) == "made\n"


class Exclusive(Doer):
    """The first instance holds its lock until a second has failed to get it."""

    def __init__(self, folder, index=0):
        self.file = open(f"{folder}/{index}", "w")  # noqa: SIM115
        try:
            fcntl.flock(self.file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            open(f"{folder}/collided", "w").close()
            raise
        wait_until(lambda: os.path.exists(f"{folder}/collided"))

    def close(self):
        self.file.close()


def test_shards_whose_first_instances_want_one_lock_both_start(tmp_path):
    with envshard.local(Exclusive, shards=2, kwargs={"folder": str(tmp_path)}) as pool:
        assert pool.vector(2, kwargs=[{"index": 0}, {"index": 1}]).reset()[0] == (0, 0)


@dataclasses.dataclass
class Config:
    size: int = 3


def test_an_error_says_what_became_of_a_config_object():
    def make(config=None):
        return Doer(config and config.size)

    words = r"no attribute 'size'.*kwargs\['config'\] was a Config and arrived as a dict"
    with envshard.local(make, shards=1) as pool, pytest.raises(envshard.EnvError, match=words):
        pool.vector(1, kwargs={"config": Config()})


def test_a_tool_may_name_types_that_only_a_type_checker_imports():
    class Typed:
        def reset(self, **row: "Row") -> None: ...  # noqa: F821

        def look(self, where: "list[Place]", times: int) -> "View":  # noqa: F821
            """Look."""

    with envshard.local(Typed, shards=1) as pool:
        found = pool.tools[0]["function"]["parameters"]["properties"]
    assert [each["type"] for each in found.values()] == ["array", "integer"]
