"""Both hosts whose calls overlap keep every promise of the serial one."""

import asyncio
import json
import sqlite3
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import httpx
import pytest

import envshard
from envshard import aio
from tests.support.envs import Gate
from tests.support.proxy import Proxy
from tests.support.shards import ENVIRON, free_port, until, wait_until
from tests.support.waiting import alone

pytestmark = pytest.mark.slow

WAITING = "tests.support.waiting:"
PUPPETS = {"loop": WAITING + "AsyncPuppet", "threads": WAITING + "ThreadPuppet"}
DICE = {"loop": WAITING + "AsyncDice", "threads": WAITING + "SlowDice"}


@pytest.fixture(scope="module", params=PUPPETS)
def host(request):
    return request.param


@pytest.fixture(scope="module")
def shard(module_shards, host):
    flags = "--concurrency", 512, "--client-kwargs", "*"
    return module_shards.start(PUPPETS[host], *flags).ready()


def run(url, test):
    async def main():
        async with aio.connect(url) as pool:
            await test(pool)

    asyncio.run(main())


def test_a_vectors_resets_steps_and_calls_are_all_inside_at_once(shard):
    with envshard.connect(shard.url) as pool:
        envs, gate = pool.vector(100), Gate()
        gate.open_when(100)
        envs.reset(options={"do": gate.action})
        gate.open_when(100)
        assert envs.step([gate.action] * 100)[0].tolist() == [1] * 100
        gate.open_when(100)
        assert envs.call(*gate.action) == (None,) * 100


def test_a_reply_never_waits_for_another_slots_call(shard):
    with envshard.connect(shard.url) as pool:
        envs, gate = pool.vector(3), Gate()
        envs.reset()
        envs.send([gate.action, 0, gate.action])
        assert envs.recv(1)[4]["env_id"].tolist() == [1]
        gate.open_when(2)
        assert envs.recv()[0].tolist() == [1, 1]


def test_episodes_and_their_calls_overlap(shard):
    async def test(pool):
        gate = Gate()
        async with pool.group(20) as group:
            gate.open_when(20)
            steps = [each.step(gate.action) for each in group[:10]]
            await asyncio.gather(*steps, *(each.call(*gate.action) for each in group[10:]))
        async with pool.group(1) as group:
            await group[0].step(0), await group[0].call("set_level", level=3)
            with pytest.raises(envshard.EnvError, match="told to fail"):
                await group[0].call("fail")
            assert await group[0].call("level") == 3
            async with group[0].fork() as branch:
                assert (await branch.step(0))[:2] == (2, 4.0)

    run(shard.url, test)


def test_json_episodes_overlap(shard):
    gate, url = Gate(), f"{shard.url}/v1/episodes"

    def play(_):
        started = httpx.post(url, json={"kwargs": {"length": 1}}, timeout=60).json()
        body = {"action": {"meet": gate.action[1]}}
        return httpx.post(f"{url}/{started['id']}/step", json=body, timeout=60)

    gate.open_when(8)
    with ThreadPoolExecutor(8) as threads:
        assert [each.json()["terminated"] for each in threads.map(play, range(8))] == [True] * 8


def test_no_more_calls_run_than_the_concurrency_and_status_says_that_it_is_full(shards, host):
    shard, gate = shards.start(PUPPETS[host], "--concurrency", 3), Gate()

    def status():
        command = Path(sys.executable).with_name("envshard"), "status", shard.url, "--json"
        (row,) = json.loads(subprocess.check_output(command, env=ENVIRON))
        return row["calls_running"], row["concurrency"], row["limit"]

    with envshard.connect(shard.url) as pool:
        envs = pool.vector(5)
        envs.reset()
        envs.send([gate.action], env_id=[0])
        gate.wait_for(1)
        assert status() == (1, 3, "none")
        envs.send([gate.action] * 4, env_id=[1, 2, 3, 4])
        gate.wait_for(2)
        wait_until(lambda: shard.metric("busy_ratio") > 0.9)
        assert status() == (3, 3, "concurrency")
        gate.release()
        gate.open_when(2)
        assert envs.recv()[0].tolist() == [1] * 5


def test_a_full_cpu_is_busy_however_few_calls_run(shards, host):
    shard = shards.start(PUPPETS[host], "--concurrency", 100)
    with envshard.connect(shard.url) as pool:
        envs = pool.vector(1)
        envs.reset()
        envs.send([("hang",)])
        wait_until(lambda: shard.metric("busy_ratio") > 0.2)
        assert shard.metric("concurrency_ratio") < 0.02


@pytest.mark.parametrize("direction", ["up", "down"])
def test_each_step_runs_once_wherever_the_connection_is_cut(shard, tmp_path, direction):
    journal = tmp_path / "journal"
    with Proxy(shard.port) as proxy, envshard.connect(proxy.url) as pool:
        envs = pool.vector(4, kwargs={"journal": str(journal)})
        envs.reset()
        for step in range(8):
            proxy.cut_after(12 * step, direction)
            actions = [("sleep", 0.004 * row + step / 1e6) for row in range(4)]
            assert envs.step(actions)[0].tolist() == [step + 1] * 4
        lines = journal.read_text().splitlines()
        assert len(lines) == len(set(lines)) == 32 and pool.stats.reconnects > 3


def test_each_slot_has_its_own_global_generators_also_through_a_kill_and_a_drain(shards, host):
    port, flags = free_port(), ("--concurrency", 64)
    first = shards.start(DICE[host], *flags)

    async def test(pool):
        episodes = await asyncio.gather(*(pool.episode(seed=seed) for seed in range(40)))
        seen = [[episode.observation] for episode in episodes]
        for turn in range(6):
            steps = asyncio.gather(*(episode.step("go") for episode in episodes))
            if turn == 2:
                first.kill_worker()
            for own, result in zip(seen, await steps, strict=True):
                own.append(result[:2])
            if turn == 3:
                shards.start(DICE[host], *flags, port=port)
                await until(lambda: len(pool.shards) == 2)
                first.process.terminate()
                await until(lambda: first.process.poll() == 0)
        assert seen == [alone(seed, ["go"] * 6) for seed in range(40)]
        assert (pool.stats.replayed, pool.stats.moved, pool.stats.lost) == (40, 40, 0)

    run([first.url, f"http://127.0.0.1:{port}"], test)


def test_the_replays_of_several_slots_overlap(shard):
    with envshard.connect(shard.url) as pool:
        envs, gate = pool.vector(10), Gate()
        envs.reset()
        gate.open_when(10)
        envs.step([gate.action] * 10)
        gate.open_when(10)
        shard.kill_worker()
        assert envs.step([0] * 10)[0].tolist() == [2] * 10


@pytest.mark.parametrize("crash", ["segfault", "in another thread"])
def test_one_of_500_calls_crashes_the_worker_and_only_its_episode_is_lost(shard, host, crash):
    action = ("segfault",) if crash == "segfault" else ("in_thread", "exit")

    async def test(pool):
        deadly, *rest = await pool.group(500)
        steps = [each.step(("sleep", 0.1)) for each in rest]
        steps.insert(250, deadly.step(("after", 0.02, *action)))
        results = await asyncio.gather(*steps, return_exceptions=True)
        lost = results.pop(250)
        assert isinstance(lost, envshard.EpisodeLost) and "ended a worker" in str(lost)
        assert [result[0] for result in results] == [1] * 499
        is_named = (host, crash) == ("loop", "segfault")
        assert pool.stats.lost == 1 and pool.stats.recreated_workers <= (2 if is_named else 6)

    run(shard.url, test)


def test_a_call_that_passes_the_timeout_loses_its_own_episode_and_ends_no_worker(shards, host):
    shard = shards.start(PUPPETS[host], "--concurrency", 8, "--step-timeout", 2)
    with envshard.connect(shard.url) as pool:
        envs, env, gate = pool.vector(2, on_lost="raise", read_only=["census"]), pool.env(), Gate()
        envs.reset(), env.reset(), env.step(0)
        before = env.get_wrapper_attr("level"), envs.call_on(0, "census")
        with pytest.raises(envshard.EpisodeLost, match=r"env 1 .* passed the step timeout of 2 s"):
            envs.step([0, gate.action])
        assert envs.recv()[0].tolist() == [1]
        with pytest.raises(envshard.EnvError, match=r"the call of env 0 passed the step timeout"):
            envs.call_on(0, *gate.action)
        envs.send([0], env_id=[0])
        assert envs.recv()[0].tolist() == [2]
        with pytest.raises(envshard.EnvError, match=r"the reset of env 0 passed the step timeout"):
            env.reset(options={"do": gate.action})
        env.reset(), envs.reset()
        gate.wait_for(3), gate.release()
        wait_until(lambda: (0, envs.call_on(0, "census")) == before)
        assert (pool.stats.lost, shard.metric("worker_restarts_total")) == (1, 0)


def test_a_call_that_outlives_its_closed_slot_leaks_nothing(shards, host, tmp_path):
    shard = shards.start(PUPPETS[host], "--concurrency", 8, "--client-kwargs", "journal")
    journal = tmp_path / "journal"
    with envshard.connect(shard.url) as pool:
        witness, gate = pool.vector(1), Gate()
        before = witness.call("census")
        envs = pool.vector(4, kwargs={"journal": str(journal)})
        envs.reset()
        envs.send([gate.action] * 4)
        gate.wait_for(4)
        envs.close()
        if host == "threads":  # A task is cancelled, but a thread has to finish.
            gate.release()
        wait_until(lambda: witness.call("census") == before)
        assert journal.read_text().count("closed") == 4


def test_an_env_that_lets_a_cancellation_out_fails_only_its_episode(shard):
    with envshard.connect(shard.url) as pool, pool.env() as env:
        env.reset()
        with pytest.raises(envshard.EnvError, match="CancelledError"):
            env.step(("cancel",))
        assert env.reset()[0] == 0 and pool.stats == envshard.Stats()


def test_the_worker_is_replaced_once_half_of_its_threads_are_stuck(shards):
    shard, gate = shards.start(PUPPETS["threads"], "--concurrency", 4, "--step-timeout", 2), Gate()
    with envshard.connect(shard.url) as pool:
        envs = pool.vector(3)
        envs.reset()
        with pytest.warns(RuntimeWarning, match="step timeout"):
            assert envs.step([gate.action, gate.action, 0])[3].tolist() == [True, True, False]
        wait_until(lambda: "2 threads stuck" in shard.get("/healthz"))
        assert envs.step([0, 0, 0])[0].tolist() == [0, 0, 2]


def test_a_blocked_loop_replaces_the_worker_and_loses_the_episode_that_blocked_it(shards):
    shard = shards.start(PUPPETS["loop"], "--step-timeout", 2)
    with envshard.connect(shard.url) as pool:
        envs = pool.vector(3)
        envs.reset()
        with pytest.warns(RuntimeWarning, match="env 1 is lost.*step timeout"):
            observations = envs.step([("sleep", 0.1), ("hang",), 0])[0]
        assert observations.tolist() == [1, 0, 1] and pool.stats.recreated_workers == 2


class Ports(BaseHTTPRequestHandler):
    """Answers with the port that a request came from, which stays while a connection does."""

    protocol_version = "HTTP/1.1"

    def do_GET(self):
        self.server.paths.append(self.path)
        self.send_response(200)
        self.send_header("Content-Length", "5")
        self.end_headers()
        self.wfile.write(b"%5d" % self.client_address[1])


@pytest.mark.parametrize("name", ["Fetcher", "fetcher"])
def test_an_async_env_keeps_an_httpx_client_from_its_constructor_to_its_close(name):
    with ThreadingHTTPServer(("127.0.0.1", 0), Ports) as server:
        server.paths = []
        threading.Thread(target=server.serve_forever, daemon=True).start()
        kwargs = {"url": f"http://127.0.0.1:{server.server_port}"}
        with envshard.local(WAITING + name, shards=1, kwargs=kwargs) as pool:
            envs = pool.vector(2)
            envs.reset()
            ports = envs.step(["/a", "/b"])[0]
            assert envs.step(["/a", "/b"])[0] == envs.call("fetch", "/c") == ports
            assert len(set(ports)) == 2 and pool.env_info.concurrency == 1024
        assert server.paths.count("/closing") == 3  # With the one made at the start.
        server.shutdown()


@pytest.mark.parametrize("factory", ["async_puppet", "awaited_puppet"])
def test_an_async_env_is_recognised_behind_a_factory(factory):
    with envshard.local(WAITING + factory, shards=1) as pool:
        envs, gate = pool.vector(2), Gate()
        envs.reset()
        gate.open_when(2)
        assert envs.step([gate.action] * 2)[0].tolist() == [1, 1]


def test_a_blocking_env_keeps_a_sqlite_connection_from_its_constructor_to_its_close(tmp_path):
    with closing(sqlite3.connect(tmp_path / "db")) as db:
        db.execute("create table closed (total)")
        kwargs = {"path": str(tmp_path / "db")}
        with envshard.local(WAITING + "Ledger", shards=1, kwargs=kwargs, concurrency=2) as pool:
            envs = pool.vector(5)
            envs.reset(), envs.step([1, 2, 3, 4, 5])
            assert envs.step([10] * 5)[0] == envs.call("total") == (11, 12, 13, 14, 15)
        totals = db.execute("select total from closed where total order by total").fetchall()
    assert totals == [(11,), (12,), (13,), (14,), (15,)]


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"concurrency": 0}, "1 or more, not 0"),
        ({"concurrency": 2.5}, "an integer"),
        ({"concurrency": 2, "vectorized": True}, "all its rows in one call"),
    ],
)
def test_a_concurrency_that_makes_no_sense_is_refused(settings, reason):
    with pytest.raises(ValueError, match=reason):
        envshard.local("CartPole-v1", **settings)
