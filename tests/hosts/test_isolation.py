"""A process for each instance: what goes wrong there costs one episode, and leaves nothing."""

import asyncio
import ctypes
import multiprocessing
import os
import re
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import httpx
import psutil
import pytest
from gymnasium.vector import AutoresetMode

import envshard
from envshard import aio
from tests.support.compare import Twins
from tests.support.shards import is_gone, kill_worker, local_shard, until, wait_until
from tests.support.stateful import note, stateful

pytestmark = pytest.mark.slow

ISOLATED = "--isolation", "process"


class Reckless:
    def __init__(self, log=os.devnull):
        self.log = log

    def reset(self, seed=None):
        self.steps = 0
        return 0, {}

    def step(self, action):
        self.steps += 1
        found = getattr(self, action)() if action else None
        return self.steps, 0.0, False, False, {"found": found}

    def segfault(self):
        ctypes.string_at(0)

    def hang(self):
        ctypes.PyDLL(None).sleep(600)  # With the GIL held.

    def swell(self):
        self.held = b"x" * (200 * 2**20)

    def feed_a_child(self):
        subprocess.run([sys.executable, "-c", "import time; x = b'x' * 2**28; time.sleep(600)"])

    def exit(self):
        os._exit(3)

    def give_up(self):
        raise envshard.LoseEpisode("the grader is down", cause="memory")

    def litter(self):
        """A child in a session of its own, an orphan, and a folder that it cannot write to."""
        child = subprocess.Popen(["sleep", "600"], start_new_session=True)
        orphan = subprocess.check_output("setsid sleep 600 >/dev/null & echo $!", shell=True)
        (folder := Path(tempfile.mkdtemp(), "locked")).mkdir()
        (folder / "file").touch()
        folder.chmod(0o500)
        return [os.getpid(), child.pid, int(orphan)], os.environ["TMPDIR"]

    def pid(self):
        return os.getpid()

    def speak(self):
        print("hello")

    def close(self):
        note(self.log, "closed")


class AsyncReckless(Reckless):
    async def step(self, action):
        await asyncio.sleep(0)
        return super().step(action)


RECKLESS, ASYNC = f"{__name__}:Reckless", f"{__name__}:AsyncReckless"


@pytest.mark.parametrize(("env", "concurrency"), [(RECKLESS, None), (RECKLESS, 8), (ASYNC, None)])
def test_each_fault_costs_one_of_32_episodes_with_its_own_cause(env, concurrency):
    faults = {"segfault": "crash", "hang": "timeout", "swell": "memory", "exit": "crash"}
    settings = {"step_timeout": 3, "instance_memory": "100Mi", "concurrency": concurrency}

    async def main():
        async with aio.local(
            env, shards=1, replayable=False, isolation="process", **settings
        ) as pool:
            group, actions = await pool.group(32), [*faults, *[None] * 28]
            steps = (each.step(action) for each, action in zip(group, actions, strict=True))
            results = await asyncio.gather(*steps, return_exceptions=True)
            assert [each.cause for each in results[:4]] == [*faults.values()]
            assert "SIGSEGV" in str(results[0]) and "code 3" in str(results[3])
            assert [(await each.step(None))[0] for each in group[4:]] == [2] * 28
            assert (pool.stats.lost, pool.stats.recreated_workers) == (4, 0)

    asyncio.run(main())


def test_a_childs_memory_counts_and_a_vector_says_why_it_lost_an_env():
    with envshard.local(RECKLESS, shards=1, isolation="process", instance_memory="100Mi") as pool:
        envs = pool.vector(3)
        envs.reset()
        with pytest.warns(RuntimeWarning, match="is lost"):
            info = envs.step([None, "feed_a_child", "segfault"])[4]
        assert info["envshard_lost_cause"].tolist() == [None, "memory", "crash"]


def test_an_instance_that_is_killed_between_calls_is_recovered():
    with envshard.local(RECKLESS, shards=1, isolation="process") as pool:
        env = pool.env()
        env.reset()
        (instance := psutil.Process(env.step("pid")[4]["found"])).kill()
        wait_until(lambda: is_gone(instance))
        assert (env.step(None)[0], pool.stats.replayed, pool.stats.recreated_workers) == (2, 1, 0)


@pytest.mark.parametrize("how", ["timeout", "crash", "close", "worker", "shard"])
def test_nothing_of_an_env_is_left(shards, how):
    shard = shards.start(RECKLESS, *ISOLATED, "--no-replay", "--step-timeout", 2)
    with envshard.connect(shard.url) as pool:
        env, other = pool.env(), pool.env()
        env.reset(), other.reset()
        (pids, folder), spared = env.step("litter")[4]["found"], other.step("litter")[4]["found"]
        left = [*map(psutil.Process, pids)]
        if how in ("timeout", "crash"):
            with pytest.raises(envshard.EpisodeLost):
                env.step("hang" if how == "timeout" else "segfault")
        else:
            {"close": env.close, "worker": shard.kill_worker, "shard": shard.process.kill}[how]()
        wait_until(lambda: all(map(is_gone, left)) and not os.path.exists(folder))
        if how not in ("worker", "shard"):
            assert os.listdir(spared[1]) and not any(is_gone(psutil.Process(p)) for p in spared[0])


class Daemon(Reckless):
    def litter(self):
        orphan = subprocess.check_output("setsid sleep 600 >/dev/null & echo $!", shell=True)
        return subprocess.Popen(["/bin/sleep", "600"], start_new_session=True, env={}).pid, int(
            orphan
        )


@pytest.mark.parametrize("context", ["spawn", "fork"])
def test_without_isolation_no_child_outlives_a_killed_shard_either(context):
    with envshard.local(Daemon, shards=1, context=context) as pool:
        env = pool.env()
        env.reset()
        left = [*map(psutil.Process, env.step("litter")[4]["found"])]
        local_shard(pool).kill()
        wait_until(lambda: all(map(is_gone, left)))


def test_closing_an_episode_in_a_call_ends_the_call_and_closes_the_env(tmp_path):
    class Sleeper(Reckless):
        def step(self, action):
            note(self.log, "began")
            signal.pause()

    async def main():
        kwargs = {"log": str(log := tmp_path / "log")}
        async with aio.local(Sleeper, shards=1, isolation="process") as pool:
            episode = await pool.episode(kwargs=kwargs)
            step = asyncio.create_task(episode.step(None))
            await until(log.exists)
            step.cancel()
            await episode.close()
            await until(lambda: log.read_text() == "began\nclosed\n")

    asyncio.run(main())


class Stalled:
    def __init__(self, log=None):
        self.log = log

    def reset(self, seed=None):
        return 0, {}

    def step(self, action):
        note(self.log, os.getpid())
        signal.pause()


class AsyncStalled(Stalled):
    async def step(self, action):
        note(self.log, os.getpid())
        await asyncio.Event().wait()


@pytest.mark.parametrize("env", ["Stalled", "AsyncStalled"])
def test_closing_an_episode_in_a_call_is_not_logged_as_a_failure(shards, tmp_path, capfd, env):
    shard, log = (
        shards.start(f"{__name__}:{env}", *ISOLATED, "--client-kwargs", "log"),
        tmp_path / "log",
    )

    async def main():
        async with aio.connect(shard.url) as pool:
            episode = await pool.episode(kwargs={"log": str(log)})
            step = asyncio.create_task(episode.step(None))
            await until(lambda: log.exists() and log.read_text())
            instance = psutil.Process(int(log.read_text()))
            step.cancel()
            await episode.close()
            await until(lambda: is_gone(instance))

    asyncio.run(main())
    assert not re.search("failed|Traceback", capfd.readouterr().err)


SLOW_IMPORT = """
import os, pathlib, signal, threading
threading.Thread(target=threading.Event().wait, daemon=True).start()  # So nothing is forked.
if (stall := pathlib.Path(__file__).with_name("stall")).exists():
    stall.write_text(str(os.getpid()))
    signal.pause()

class Env:
    def reset(self, seed=None):
        return 0, {}
    def step(self, action): ...
"""


def test_closing_an_episode_whose_process_is_starting_logs_nothing(shards, tmp_path, capfd):
    (tmp_path / "slow_import.py").write_text(SLOW_IMPORT)
    release, stall = (sys.executable, tmp_path), tmp_path / "stall"
    shard = shards.start("slow_import:Env", *ISOLATED, release=release).ready()
    stall.touch()

    async def main():
        async with aio.connect(shard.url) as pool:
            opening = asyncio.ensure_future(pool.episode())
            await until(stall.read_text)
            instance = psutil.Process(int(stall.read_text()))
            opening.cancel()
            await until(lambda: is_gone(instance))
            stall.unlink()
            await pool.episode()  # By now the shard has dealt with the end of the first.

    asyncio.run(main())
    assert not re.search("failed|Traceback", capfd.readouterr().err)


@pytest.mark.parametrize("snapshots", ["never", "periodic", "step"])
def test_results_equal_a_local_vectors_through_a_kill_and_a_restore(snapshots):
    env, kinds = "tests.support.stateful:stateful", ("CartPole-v1", "ale_py:ALE/Pong-v5")
    with envshard.local(env, shards=1, isolation="process", snapshots=snapshots) as pool:
        for name, mode in zip(kinds, AutoresetMode, strict=False):
            with Twins(pool, 2, {"id": name, "max_episode_steps": 9}, mode, make=stateful) as twins:
                twins.step(12)
                kill_worker(local_shard(pool))
                twins.step(5)
                twins.remote = pool.restore(twins.remote.save())
                twins.play(episodes=2)


def test_forks_json_routes_output_and_metrics_work(shards, capfd):
    shard = shards.start(RECKLESS, *ISOLATED, variables={"ENVSHARD_NAME": "one"})

    async def main():
        async with aio.connect(shard.url) as pool, pool.episode() as episode:
            await episode.step("speak")
            async with episode.fork() as branch:
                assert await branch.call("pid") != await episode.call("pid")
                assert (await branch.step(None))[0] == 2

    asyncio.run(main())
    assert shard.metric("steps_total") == 2 and re.search(
        r"\[one slot 0] \[\w+-0] hello\n", capfd.readouterr().out
    )
    with httpx.Client(base_url=shard.url, trust_env=False) as api:
        episode = api.post("/v1/episodes").json()["id"]
        lost = api.post(f"/v1/episodes/{episode}/step", json={"action": "exit"})
    assert (lost.status_code, lost.json()["cause"]) == (410, "crash")


THREADED = """
import queue, threading
asked, answers = queue.Queue(), queue.Queue()
def double():
    while True:
        answers.put(2 * asked.get())
threading.Thread(target=double, daemon=True).start()

class Doubler:
    def reset(self, seed=None):
        return 0, {}
    def step(self, action):
        asked.put(action)
        return answers.get(), 0.0, False, False, {}
"""


def test_an_env_whose_import_starts_a_thread_gets_processes_that_have_it(tmp_path, monkeypatch):
    (tmp_path / "threaded.py").write_text(THREADED)
    monkeypatch.syspath_prepend(tmp_path)
    settings = {"isolation": "process", "snapshots": "step", "step_timeout": 20}
    with envshard.local("threaded:Doubler", shards=1, **settings) as pool:
        envs = pool.vector(2)
        envs.reset()
        assert envs.step([2, 3])[0] == (4, 6) == pool.restore(envs.save()).step([2, 3])[0]


@pytest.mark.parametrize("settings", [{}, {"concurrency": 4}, {"isolation": "process"}], ids=str)
def test_an_env_gives_its_episode_up_in_a_step_or_a_call(settings):
    with envshard.local(RECKLESS, shards=1, **settings) as pool:
        env = pool.env()
        for move in (env.step, env.call):
            env.reset()
            with pytest.raises(envshard.EpisodeLost, match="the grader is down") as lost:
                move("give_up")
            assert lost.value.cause == "memory"
        assert (pool.stats.lost, pool.stats.recreated_workers) == (2, 0)


SHARING = {
    "generator": "import numpy; rng = numpy.random.default_rng(); read = lambda: rng.random()",
    "file": "file = open(__file__, 'rb', 0); read = lambda: file.read(4)",
}
READER = """
class Reader:
    def reset(self, seed=None):
        return read(), {}
    def step(self, action): ...
"""


@pytest.mark.parametrize("kind", SHARING)
def test_instances_share_no_generator_or_file_of_their_module(tmp_path, monkeypatch, kind):
    (tmp_path / "reader.py").write_text(SHARING[kind] + READER)
    monkeypatch.syspath_prepend(tmp_path)
    with envshard.local("reader:Reader", shards=1, isolation="process") as pool:
        one, other = pool.vector(2).reset()[0]
    assert one == other == b"file" if kind == "file" else one != other


@pytest.mark.parametrize("context", ["spawn", "fork"])
def test_what_an_instance_has_written_arrives_when_it_is_closed(tmp_path, context):
    class Writer(Reckless):
        def reset(self, seed=None):
            self.file = open(tmp_path / "lines", "w")  # noqa: SIM115
            self.file.write("written")
            queue.put("put")
            return 0, {}

    (queue := multiprocessing.get_context("spawn").Queue()).put("first")
    with envshard.local(Writer, shards=1, isolation="process", context=context) as pool:
        with pool.env() as env:
            env.reset()
        assert (tmp_path / "lines").read_text() == "written"
        assert {queue.get(timeout=60) for _ in range(2)} == {"first", "put"}
