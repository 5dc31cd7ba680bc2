"""Who holds a shard's slots, how much one client may hold, and what the shard's log says."""

import json
import logging
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

import envshard
from tests.support.envs import ANY
from tests.support.shards import ENVIRON, wait_until

pytestmark = pytest.mark.slow

ODD_NAME = "ada\n[bold]\x1b[2J"


def status(shard, *flags, token=""):
    command = sys.executable, "-c", "from envshard.cli.main import main; main()", "status"
    environ = {**ENVIRON, "ENVSHARD_TOKEN": token}
    return subprocess.check_output([*command, shard.url, *flags], env=environ, text=True)


def test_the_holders_show_in_an_error_and_with_the_token_in_status_as_text(shards):
    shard = shards.start("CartPole-v1", "--slots", 5, token="t").ready()
    with (
        envshard.connect(shard.url, token="t", name=ODD_NAME) as first,
        envshard.connect(shard.url, token="t", timeout=2) as second,
    ):
        held = first.vector(3), second.vector(1)
        with pytest.raises(envshard.CapacityError) as error:
            second.vector(2)
        assert f"held by {ODD_NAME!r} (3), '" in str(error.value)
        assert re.search(rf"@.*:{os.getpid()}' \(1\); raise spec.shards", str(error.value))
        assert re.search(r"ada \[bold\]\\x1b\[2J +3 +connected", status(shard, token="t"))
        assert json.loads(status(shard, "--json"))[0]["clients"] is None
        assert "ada" not in shard.get("/metrics") + shard.get("/healthz")
        del held


def test_the_error_says_when_a_departed_clients_slots_will_be_free(shards):
    shard = shards.start("CartPole-v1", "--slots", 2, "--lease", 500)
    killed = f"""import envshard, os
envs = envshard.connect({shard.url!r}, name="run-1").vector(2)
os._exit(0)"""
    subprocess.run([sys.executable, "-c", killed], env=ENVIRON, check=True)
    expected = r"'run-1' \(2, departed, for (49\d|500) s more\); wait for that lease"
    with (
        envshard.connect(shard.url, timeout=2) as pool,
        pytest.raises(envshard.CapacityError, match=expected),
    ):
        pool.vector(1)


def test_a_client_at_its_cap_is_told_so_and_keeps_nobody_else_waiting(shards):
    shard = shards.start("CartPole-v1", "--slots", 4, "--slots-per-client", 2).ready()
    with (
        envshard.connect(shard.url, timeout=2) as greedy,
        envshard.connect(shard.url) as other,
        ThreadPoolExecutor() as threads,
    ):
        envs = greedy.vector(2)
        with pytest.raises(envshard.CapacityError, match=r"may hold 2 on a shard.*slotsPerClient"):
            greedy.vector(1)
        envs.close()
        first = other.vector(2)
        waiting = threads.submit(other.vector, 2)
        wait_until(lambda: shard.metric("slots_wanted") == 2)
        assert greedy.vector(2).num_envs == 2 and not waiting.done()
        first.close()


@pytest.mark.parametrize(
    ("name", "error"), [("", ValueError), ("x" * 201, ValueError), (1, TypeError)]
)
def test_a_bad_name_is_refused(name, error):
    with pytest.raises(error, match="name must"):
        envshard.connect("http://127.0.0.1:1", name=name)


def test_errors_refused_tokens_and_waits_are_logged_as_text_and_at_a_bounded_rate(shards, capfd):
    shard = shards.start(ANY, "--slots", 1, "--kwargs", '{"id": "Puppet"}', token="t").ready()
    with envshard.connect(shard.url, token="t", name=ODD_NAME, timeout=2) as pool:
        env = pool.env()
        for _ in range(30):
            with pytest.raises(envshard.EnvError):
                env.reset(options={"do": ("fail",)})
            with suppress(OSError):
                shard.get("/v1/env")
        with pytest.raises(envshard.CapacityError):
            pool.env()
    log = capfd.readouterr().err
    failure = r"slot 0 failed: 'Raised at tests/support/envs.py:.* RuntimeError: told to fail'"
    assert len(re.findall(failure, log)) == 10
    assert log.count("refused a request with no token from 127.0.0.1") == 10
    assert f"{ODD_NAME!r} waits for 1 slots; 1 of 1 are in use" in log


class Chatty:
    def close(self):
        print("unfinished", end="")

    def reset(self, seed=None):
        self.output = sys.stdout  # It must not stand in a snapshot's way.
        return 0, {}

    def step(self, action):
        print("begun", end=" ")
        print(f"and ended {action}\nsecond line")
        logging.warning("logged %s", action)
        return 0, 0.0, False, False, {}


@pytest.mark.parametrize("concurrency", [1, 4])
def test_what_an_env_prints_or_logs_carries_its_shard_and_slot(capfd, concurrency):
    with envshard.local(
        f"{__name__}:Chatty", shards=1, concurrency=concurrency, snapshots="step"
    ) as pool:
        envs = pool.vector(3)
        envs.reset()
        before = pool.stats.waited_seconds
        envs.step(list("abc"))
        assert pool.stats.waited_seconds > before > 0 and envs.save()
    printed = capfd.readouterr()
    for slot, action in enumerate("abc"):
        label = f"[local-0 slot {slot}] [{pool._session.core.id}-{slot}]"
        own = [line for line in printed.out.splitlines() if line.startswith(label)]
        assert own == [
            f"{label} begun and ended {action}",
            f"{label} second line",
            f"{label} unfinished",
        ]
        assert f"{label} WARNING:root:logged {action}\n" in printed.err


def test_both_tokens_are_accepted_while_one_replaces_the_other(shards):
    second = {"ENVSHARD_SECOND_TOKEN": "new"}
    shard = shards.start("CartPole-v1", "--two-tokens", token="old", variables=second)
    for token in ("old", "new"):
        envshard.connect(shard.url, token=token).close()
    with pytest.raises(envshard.AuthError):
        envshard.connect(shard.url, token="other")
    wait_until(lambda: not {"old", "new"} & set(shard.worker.environ().values()))
