import json
import signal
import socket
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import yaml

import envshard
from tests.support.shards import ENVIRON, free_port, is_gone, wait_until

pytestmark = pytest.mark.slow

SCRIPTS = Path(sys.executable).parent


def call(name, *arguments, **options):
    command = [SCRIPTS / name, *map(str, arguments)]
    return subprocess.run(command, **{"env": ENVIRON, **options}, capture_output=True, text=True)


def report(*arguments):
    ran = call("envshard", *arguments, "--json")
    assert ran.returncode == 0, ran.stderr
    return json.loads(ran.stdout)


def test_run_draws_opaque_actions_from_the_given_ones():
    found = report(
        "run",
        "tests.support.envs:Dice",
        "--shards",
        1,
        "--envs",
        2,
        "--steps",
        13,
        "--action",
        "[1]",
    )
    assert (found["steps"], found["episodes"]) == (26, 4)


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("envshard run 127.0.0.1:8000", "http://127.0.0.1:8000"),
        ('envshard run CartPole-v1 --shards 1 --kwargs {"colour":1}', "colour"),
        ("envshard run tests.support.envs:Dice --shards 1", "--action VALUE"),
        ("envshard status k8s://cartpole", "k8s://NAMESPACE/NAME"),
        ("envpod serve CartPole-v1 --kwargs [1]", "JSON object"),
        ("envpod serve CartPole-v1 --host 0.0.0.0", "ENVSHARD_TOKEN or --no-auth"),
        ("envpod serve CartPole-v1 --concurrency 0", "1 or more"),
        ("envpod serve CartPole-v1 --isolation process --vectorized", "isolation cannot go with"),
        ("envshard up CartPole-v1 --shards 1 --instance-memory 1Gi", "needs isolation"),
        ("envshard deploy a --isolation process --instance-memory 512", "no size with a unit"),
        ("envpod serve no_such_module:make --port 0", "No module named 'no_such_module'"),
    ],
)
def test_an_expected_failure_is_one_line(command, cause):
    environ = {**ENVIRON, "ENVSHARD_LOG_LEVEL": "error"}
    ran = call(*command.split(), env=environ)
    assert ran.returncode == 1
    assert cause in ran.stderr and ran.stderr.count("\n") == 1


@pytest.mark.parametrize(
    ("arguments", "problem", "settings"),
    [
        ("CartPole-v1", None, {}),
        ("envs:normalized_rewards", "state across", {}),
        ("envs:OwnGenerator", "other than np_random", {}),
        ("stateful:Duel --action a", "seed does not set", {}),
        ("envs:Entropy --action a", "seed does not set", {"replayable": False}),
        ('stateful:waiter --action-json {"a":0}', None, {"concurrency": 64}),
        ("stateful:Repo --action pwd", "seed does not set", {"replayable": False}),
        ("stateful:Games --action a", "other than np_random", {}),
        ("stateful:Sharing --action a", None, {"isolation": "Process"}),
        ("stateful:vectors", None, {"vectorized": True}),
    ],
)
def test_check_says_whether_an_env_replays_and_which_settings_it_needs(
    arguments, problem, settings
):
    env, *rest = ("tests.support." * (":" in arguments) + arguments).split()
    found = report("check", env, *rest)
    assert found["problem"] is None if problem is None else problem in found["problem"]
    manifest = yaml.safe_load(found["manifest"])
    assert manifest["spec"]["env"] == {"id": env, "kwargs": {}, "replayable": True, **settings}
    assert found["step_ms"] > 0 and found["replayable"] == (problem is None)
    refusals = {"Entropy": "lock cannot be", "Repo": "temporary folder", "Games": "games cannot be"}
    refusals["Sharing"] = "no attribute 'place'"
    if words := refusals.get(env.rpartition(":")[2]):
        assert words in found["snapshot_problem"]
    else:
        assert found["snapshot_problem"] is None and found["snapshot_kib"] > 0


def test_check_notices_a_snapshot_that_leaves_state_out():
    ran = call("envshard", "check", "tests.support.stateful:Forgetful", "--action", "a")
    assert "# Snapshots do not work: a restored env went on otherwise" in ran.stdout


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_up_serves_consecutive_ports_until_it_is_stopped(stop):
    port, _ = free_port(), free_port()
    command = [
        SCRIPTS / "envshard",
        "up",
        "CartPole-v1",
        "--shards=2",
        f"--port={port}",
        "--slots=5",
    ]
    with subprocess.Popen(command, env=ENVIRON, stdout=subprocess.PIPE, text=True) as up:
        try:
            target = up.stdout.readline().strip()
            assert target == f"http://127.0.0.1:{port},http://127.0.0.1:{port + 1}"
            family = psutil.Process(up.pid).children(recursive=True)
            with envshard.connect(target, min_shards=2) as pool:
                envs = pool.vector(4)
                envs.reset()
                if stop is signal.SIGINT:
                    rows = [(r["state"], r["used"], r["slots"]) for r in report("status", target)]
                    assert rows == [("ready", 2, 5)] * 2
                else:
                    assert call("envshard", "status", target).stdout.count("2/5") == 2
        finally:
            up.send_signal(stop)
        assert up.wait(60) == 0
        wait_until(lambda: all(map(is_gone, family)))


def test_up_names_a_port_that_is_taken_and_leaves_nothing_running():
    port, _ = free_port(), free_port()
    with socket.create_server(("127.0.0.1", port + 1)):
        ran = call("envshard", "up", "CartPole-v1", "--shards", 2, "--port", port)
    assert ran.returncode == 1 and f"port {port + 1}" in ran.stderr
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.1", port))


def test_run_and_check_give_their_options_to_every_reset():
    game, options = "tests.support.envs:GuessingGame", ("--options", '{"secret": 3}', "--action", 3)
    assert report("run", game, "--shards=1", "--envs=2", "--steps=5", *options)["episodes"] == 10
    assert report("check", game, *options)["replayable"]


def test_a_misspelt_class_is_told_from_an_unknown_id():
    with pytest.raises(envshard.EnvError, match=r"has no 'Pupet'.*did you mean Puppet"):
        envshard.local("tests.support.envs:Pupet", shards=1)


def test_run_and_check_score_a_tool_class_by_its_get_reward():
    tools = "tests.support.stateful:Abacus", "--action-json", '{"tool": "add"}'
    found = report("run", *tools, "--shards=1", "--envs=2", "--steps=5")
    assert (found["episodes"], found["mean_return"]) == (2, 5)
    assert report("check", *tools)["settings"] == {}
