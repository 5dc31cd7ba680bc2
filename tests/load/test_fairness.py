"""No client is starved, and no fault of one makes the shard useless to the others."""

import asyncio
import math
import resource
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import msgspec
import numpy as np
import pytest
from websockets.sync.client import connect

import envshard
from envshard import aio
from envshard.formats import RELEASE, values
from envshard.formats.entries import Reset
from envshard.protocol import VERSION
from tests.support.envs import Gate, Puppet
from tests.support.shards import ENVIRON, free_port, until, wait_until

pytestmark = pytest.mark.slow

PUPPET = "tests.support.envs:Puppet"
HELLO = "hello", VERSION, RELEASE


def test_all_the_clients_that_came_during_one_env_call_are_taken_in_after_it(shards):
    shard, gate = shards.start(PUPPET), Gate()
    with envshard.connect(shard.url) as busy, ThreadPoolExecutor(24) as threads:
        envs = busy.vector(3)
        envs.reset()
        envs.send([gate.action] * 3)
        gate.wait_for(1)
        before = shard.worker.parent().num_fds()
        greeted = threading.Barrier(25)

        def join():
            with connect(shard.url.replace("http", "ws") + "/v1/stream", proxy=None) as stream:
                stream.send(msgspec.msgpack.encode([[*HELLO, f"{id(stream):016}", []]]))
                greeted.wait(60)
                return msgspec.msgpack.decode(stream.recv(60))[0][0]

        joining = [threads.submit(join) for _ in range(24)]
        greeted.wait(60)
        wait_until(lambda: shard.worker.parent().num_fds() <= before)  # All were passed on.
        gate.release()
        gate.wait_for(1)  # The next call holds the worker, so nobody else can be let in.
        assert [each.result() for each in joining] == ["welcome"] * 24
        gate.release()
        gate.wait_for(1)
        gate.release()


def test_after_a_death_the_episodes_under_way_go_ahead_of_another_clients_new_ones(shards):
    shard = shards.start("CartPole-v1", "--slots", 4)

    async def main():
        async with aio.connect(shard.url) as newcomer:
            # Its loop is held up, so the newcomer is sure to reach the new worker first.
            ready, resume = threading.Event(), threading.Event()

            async def train():
                async with aio.connect(shard.url, wait_timeout=20) as pool:
                    running = await pool.group(4, seed=0)
                    ready.set()
                    resume.wait()
                    await running[0].step(1)
                    return pool.stats.lost, queued.done()

            training = asyncio.create_task(asyncio.to_thread(asyncio.run, train()))
            await until(ready.is_set)
            queued = asyncio.ensure_future(newcomer.group(4))
            await until(lambda: shard.metric("slots_wanted") == 4)
            shard.kill_worker()
            await until(lambda: newcomer.stats.recreated_workers and shard.metric("slots_wanted"))
            resume.set()
            assert await training == (0, False)
            await queued

    asyncio.run(main())


class Scored(Puppet):
    def mean_score(self):
        return 1 / self.steps


def test_a_call_that_needed_a_step_of_an_old_episode_does_not_prevent_recovery(shards):
    shard = shards.start(f"{__name__}:Scored", "--kwargs", '{"length": 3}', "--snapshots=never")
    with envshard.connect(shard.url) as pool:
        envs = pool.vector(2)
        envs.reset(seed=0)
        envs.step([0, 0])
        envs.call("mean_score")
        envs.set_attr("level", 7)
        for _ in range(40):
            envs.step([0, 0])
        shard.kill_worker()
        with pytest.warns(RuntimeWarning, match="without its calls of .*mean_score"):
            assert envs.step([0, 0])[1].tolist() == [8, 8]
        assert (pool.stats.replayed, pool.stats.lost) == (2, 0)


def test_a_generator_position_out_of_range_is_refused(shards):
    shard, pack = shards.start("tests.support.envs:Dice").ready(), msgspec.msgpack.encode
    state = np.random.RandomState(0).get_state(legacy=False)
    state["state"]["pos"] = 2**31 - 2
    start = pack([[], values.encode((1, None, state)), None])
    reset = ["replay", 1, 1, False, [Reset(start=start)]]
    with connect(shard.url.replace("http", "ws") + "/v1/stream", proxy=None) as stream:
        stream.send(pack([[*HELLO, "c" * 16, []], ["open", 1, b"\x80", False], reset]))
        items = (item for message in stream for item in msgspec.msgpack.decode(message))
        assert "out of range" in next(item for item in items if item[0] == "failed")[4]
    with pytest.raises(envshard.ProtocolError, match="out of range"):
        values.decode(pack(["generator", msgspec.msgpack.decode(values.encode(state))]))


def test_a_worker_with_no_descriptor_left_is_replaced_and_the_log_says_why(shards, capfd):
    shard = shards.start("CartPole-v1").ready()
    shard.worker.rlimit(resource.RLIMIT_NOFILE, (3, 3))
    with envshard.connect(shard.url) as pool:
        pool.env().reset()
    assert "the worker ran out of file descriptors" in capfd.readouterr().err


def test_a_shard_with_two_addresses_is_waited_for_when_it_dies(shards):
    shard = shards.start("CartPole-v1", port=free_port()).ready()
    with envshard.connect([shard.url, f"http://localhost:{shard.port}"]) as pool:
        env = pool.env()
        env.reset()
        shard.kill()
        wait_until(lambda: pool.stats.recreated_workers)
        shards.start("CartPole-v1", port=shard.port)
        env.step(0)
        assert pool.stats.replayed == 1


def test_an_infinite_timeout_is_none():
    forever = dict.fromkeys(("step_timeout", "timeout", "wait_timeout"), math.inf)
    with envshard.local("CartPole-v1", shards=1, concurrency=2, **forever) as pool:
        assert pool.env().reset()[0].shape == (4,)


def test_every_shard_of_up_learns_that_opentinkers_round_is_over():
    port, _ = free_port(), free_port()
    command = sys.executable, "-c", "from envshard.cli.main import main; main()", "up"
    flags = "tests.support.envs:GuessingGame", "--shards=2", "--slots=2", f"--port={port}"
    with (
        subprocess.Popen([*command, *flags], env=ENVIRON, stdout=subprocess.PIPE, text=True) as up,
        httpx.Client(timeout=60, trust_env=False) as http,
    ):
        try:
            urls = up.stdout.readline().strip().split(",")
            for round_ in range(3):
                http.post(f"{urls[0]}/stats/reset", params={"job_id": "a&b"}).raise_for_status()
                for game in range(4):  # All are abandoned.
                    body = {"instance_id": f"{round_}-{game}", "job_id": "a&b"}
                    http.post(f"{urls[game % 2]}/reset", json=body).raise_for_status()
        finally:
            up.terminate()
