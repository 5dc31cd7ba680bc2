"""Connections that drop, go silent, or lead somewhere new."""

import os
import signal
import subprocess
import sys

import pytest

import envshard
from envshard.core.recovery import fleet
from envshard.core.shards import link
from tests.support.envs import Gate
from tests.support.proxy import Proxy
from tests.support.shards import ENVIRON, free_port, wait_until

pytestmark = pytest.mark.slow

PUPPET = "tests.support.envs:Puppet"


@pytest.fixture(scope="module")
def shard(module_shards):
    flags = "--no-replay", "--lease", 3, "--client-kwargs", "journal"
    return module_shards.start(PUPPET, *flags).ready()


@pytest.fixture
def impatient(monkeypatch):
    """The same rules on a shorter clock. The simulation and the soak use the real one."""
    for module in (fleet, link):
        monkeypatch.setattr(module, "QUIET_SECONDS", 0.3)
        monkeypatch.setattr(module, "SILENT_SECONDS", 1.5)


@pytest.mark.parametrize("direction", ["up", "down"])
def test_a_step_runs_once_wherever_the_connection_is_cut(shard, tmp_path, direction):
    with Proxy(shard.port) as proxy, envshard.connect(proxy.url) as pool:
        env = pool.env(kwargs={"journal": str(tmp_path / "journal")})
        env.reset()
        for step in range(15):
            proxy.cut_after(step, direction)
            assert env.step(step)[0] == step + 1
        assert (tmp_path / "journal").read_text().split() == [str(step) for step in range(15)]
        assert proxy.cuts == 15
        assert pool.stats.reconnects and not pool.stats.lost


def test_connecting_and_resuming_wait_for_no_timer(shard, monkeypatch):
    monkeypatch.setattr("envshard.core.pool._TICK_SECONDS", 10_000)
    with Proxy(shard.port) as proxy, envshard.connect(proxy.url) as pool:
        envs = pool.vector(2)
        envs.reset()
        proxy.cut_after(0, "down")
        assert envs.step([0, 0])[0].tolist() == [1, 1] and pool.stats.reconnects == 1


def test_a_paused_trainer_resumes_by_itself(shard):
    with Proxy(shard.port) as proxy, envshard.connect(proxy.url) as pool:
        env = pool.env()
        env.reset()
        proxy.cut()
        wait_until(lambda: pool.stats.reconnects)
        assert env.step(0)[0] == 1


def test_a_stream_that_goes_silent_is_dialled_again(shard, impatient):
    with Proxy(shard.port) as proxy, envshard.connect(proxy.url) as pool:
        env = pool.env()
        env.reset()
        proxy.silence()
        assert env.step(0)[0] == 1
        assert pool.stats == envshard.Stats(reconnects=1)


def test_a_slow_step_is_waited_for(shard, impatient):
    with envshard.connect(shard.url) as pool:
        env = pool.env()
        env.reset()
        assert env.step(("sleep", 3))[0] == 1
        assert pool.stats == envshard.Stats()


def test_a_probe_between_the_end_of_a_slow_step_and_its_reply_does_not_end_the_stream(
    shard, impatient, monkeypatch
):
    probed, gate, has_lied = fleet.Fleet.probed, Gate(), []

    def probed_as_the_call_ends(self, link, health):
        if health.call_seconds > 2 and not has_lied:
            has_lied.append(True)
            health.call_seconds = 0.0
            gate.open_when(1)
        probed(self, link, health)

    monkeypatch.setattr(fleet.Fleet, "probed", probed_as_the_call_ends)
    with envshard.connect(shard.url) as pool:
        env = pool.env()
        env.reset()
        assert env.step(gate.action)[0] == 1
        assert pool.stats == envshard.Stats()


def test_a_killed_clients_envs_are_closed_after_the_lease(shard, tmp_path):
    journal = tmp_path / "journal"
    code = f"""
import envshard, os
env = envshard.connect("{shard.url}").env(kwargs={{"journal": "{journal}"}})
os.kill(os.getpid(), 9)
"""
    assert subprocess.run([sys.executable, "-c", code], env=ENVIRON).returncode == -9
    wait_until(journal.exists)
    assert shard.metric("slots_used") == 0


def test_a_shard_that_goes_silent_is_given_up(shards):
    servers = [shards.start(PUPPET) for _ in range(2)]
    with envshard.connect([each.url for each in servers], min_shards=2) as pool:
        envs = pool.vector(4)
        envs.reset()
        servers[0].signal_all(signal.SIGSTOP)
        assert envs.step([0] * 4)[0].tolist() == [1] * 4
        assert pool.stats.replayed == 2
        servers[0].signal_all(signal.SIGCONT)
        wait_until(lambda: [shard.used for shard in pool.shards] == [0, 4])


def test_a_successor_at_the_same_address_is_used_only_if_it_serves_the_same_env(shards):
    port, gate = free_port(), Gate()
    first = shards.start(PUPPET, port=port)
    with envshard.connect(first.url) as pool:
        envs = pool.vector(1)
        envs.reset(), envs.step([0])
        envs.send([gate.action])
        gate.wait_for(1)
        first.kill()
        second = shards.start(PUPPET, port=port)
        gate.open_when(1)
        assert envs.recv()[0].tolist() == [2]
        second.kill()
        shards.start(PUPPET, "--kwargs", '{"length": 9}', port=port)
        with pytest.raises(envshard.Unavailable, match=r"kwargs {'length': 9}"):
            envs.step([0])


def test_the_wait_for_a_shard_has_an_end(shards):
    only = shards.start(PUPPET, port=free_port())
    with envshard.connect(only.url, wait_timeout=1) as pool:
        envs = pool.vector(1)
        envs.reset(), envs.step([0])
        only.kill()
        with pytest.raises(envshard.Unavailable, match=r"no shard for env 0 after .*refused"):
            envs.get_attr("level")
        shards.start(PUPPET, port=only.port)
        wait_until(lambda: pool.shards)
        assert envs.step([0])[0].tolist() == [2]


def test_a_lease_does_not_run_out_behind_a_long_step(shards):
    shard, gate = shards.start(PUPPET, "--no-replay", "--lease", 0), Gate()
    with Proxy(shard.ready().port) as proxy, envshard.connect(proxy.url) as pool:
        envs = pool.vector(2)
        envs.reset()
        envs.send([gate.action, ("sleep", 1)])
        gate.wait_for(1)
        proxy.cut()
        gate.release()
        assert envs.recv()[0].tolist() == [1, 1]
        assert pool.stats == envshard.Stats(reconnects=1)


def test_without_replay_a_fresh_env_still_gets_its_settings(shard):
    with envshard.connect(shard.url) as pool:
        env = pool.env()
        env.reset(), env.set_wrapper_attr("level", 5)
        shard.kill_worker()
        with pytest.warns(RuntimeWarning, match="not replayable"):
            assert env.reset()[1]["envshard_lost"]
        assert env.step(0)[1] == 6


VANISHING = f"""
import pathlib, subprocess, sys, envshard
from tests.support.shards import Shards, wait_until
journal = pathlib.Path(sys.argv[1])
subprocess.check_call(["ip", "link", "set", "lo", "up"])
with Shards() as shards:
    shard = shards.start("{PUPPET}", "--lease", 1, "--client-kwargs", "journal")
    env = envshard.connect(shard.url).env(kwargs={{"journal": str(journal)}})
    subprocess.check_call(["ip", "link", "set", "lo", "down"])
    wait_until(journal.exists, timeout=90)
"""


def test_a_client_whose_network_vanishes_loses_its_slots(tmp_path):
    """In a network namespace of its own, so that loopback can go away with no FIN or RST."""
    journal, unshare = tmp_path / "journal", ["unshare", "-rn" if os.geteuid() else "-n"]
    subprocess.check_call([*unshare, sys.executable, "-c", VANISHING, journal], env=ENVIRON)
    assert journal.read_text() == "closed\n"


@pytest.mark.parametrize("length", [20, 110], ids=["in its headers", "in its body"])
def test_a_probe_whose_answer_is_cut_says_nothing_of_the_shard(shards, length):
    shard = shards.start("CartPole-v1", "--no-replay").ready()
    with Proxy(shard.port) as proxy, envshard.connect(proxy.url) as pool:
        env = pool.env()
        env.reset()
        proxy.cut_after(length, "down")
        proxy.cut()
        env.step(0)
        assert (proxy.cuts, pool.stats.lost) == (1, 0)
