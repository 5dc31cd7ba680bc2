import asyncio
import json
import os
import shutil
from contextlib import closing

import pytest
import yaml

import envshard
import envshard.recording
from envshard.sandbox import Terminal
from tests.recording.commands import run_cli
from tests.sandbox.confined.conftest import RUNTIME, only_on

TEXT, JSON = "/logs/verifier/reward.txt", "/logs/verifier/reward.json"


def reward_of(script, *commands, **options):
    terminal = Terminal()
    terminal.reset(tests={"test.sh": script}, **options)
    try:
        for command in commands:
            terminal.bash(command)
        return terminal.get_reward()
    finally:
        terminal.close()


def test_the_reward_is_read_as_harbor_reads_it():
    assert reward_of(f"echo ' 0.5' >{TEXT}") == 0.5
    assert reward_of(f"""echo 0 >{TEXT}; echo '{{"reward": 1, "style": 0}}' >{JSON}""") == 1
    assert reward_of(f"""echo '{{"passed": 0.25}}' >{JSON}""") == 0.25


@pytest.mark.parametrize("script", ["true", f": >{TEXT}", f"echo nan >{TEXT}", f"echo [] >{JSON}"])
def test_no_reward_is_a_loss_even_if_the_agent_left_one(script):
    with pytest.raises(envshard.LoseEpisode, match="no single reward") as lost:
        reward_of(script, f"mkdir -p /logs/verifier; echo 1 >{TEXT}")
    assert lost.value.cause == "crash"


@pytest.mark.parametrize("head", ["", "#!/bin/bash\n", "\ufeff#!/bin/bash\r\n# \u00e9\r\n"])
def test_a_script_runs_in_bash_however_it_was_saved(head):
    ending = "\r\n" if "\r" in head else "\n"
    assert reward_of(f"{head}[[ $A == 1 ]] && echo 1 >{TEXT}{ending}", test_env={"A": "1"}) == 1


def test_any_script_of_the_tests_runs_with_windows_endings_and_data_is_left_alone():
    files = {
        "test.sh": f"# caf\xe9\r\n/tests/check && bash /tests/more.bash >{TEXT}\r\n".encode(
            "cp1252"
        ),
        "check": {"text": "#!/usr/bin/env python\r\npass\r\n", "mode": 0o755},
        "more.bash": "wc -c </tests/data\r\n",
        "data": "a\r\n",
    }
    with closing(Terminal()) as terminal:
        terminal.reset(tests=files)
        assert terminal.get_reward() == 3


def test_a_recorded_episode_opens_again_and_tells_what_its_tests_printed(tmp_path):
    task = {"name": "sum", "tests": {"test.sh": f"echo got $(cat answer); echo 0 >{TEXT}"}}

    async def play():
        async with envshard.aio.local(
            Terminal, shards=1, sandbox_runtime=RUNTIME, record=tmp_path
        ) as pool:
            episode = await pool.episode(options=task)
            await episode.call("bash", "echo 41 >answer")
            await episode.call("get_reward")
        (recorded,) = envshard.recording.open(tmp_path)
        async with envshard.aio.local(Terminal, shards=1, sandbox_runtime=RUNTIME) as pool:
            again = await pool.restore(recorded.checkpoint(recorded.length))
            await again.call("get_reward")
            return recorded.options["name"], await again.call("test_output")

    assert asyncio.run(play()) == ("sum", "got 41\n")


def test_an_early_reward_does_not_stand_if_the_tests_are_killed():
    hog = "python -c \"import time; x = b'a' * 2**28; time.sleep(99)\""
    with pytest.raises(envshard.LoseEpisode) as lost:
        reward_of(f"echo 1 >{TEXT}; {hog}", memory="64Mi")
    assert lost.value.cause == "memory"


def test_a_long_command_runs_and_read_only_folders_do_not_stop_the_tests():
    write = f"cat >big <<END\n{'x' * 300_000}\nEND\nmkdir -p /logs /tests/a; chmod 555 /logs /tests"
    assert reward_of(f"wc -c <big >{TEXT}", write) == 300_001


def test_tests_that_hang_are_a_timeout():
    with pytest.raises(envshard.LoseEpisode) as lost:
        reward_of("sleep 99", test_timeout=0.2)
    assert lost.value.cause == "timeout"


def test_the_agents_processes_end_before_the_tests_unless_they_are_kept():
    script, start = f"pgrep -c sleep >{TEXT}", "sleep 99 &"
    assert (reward_of(script, start), reward_of(script, start, keep_processes=True)) == (0, 1)


def test_a_shard_overlaps_calls_and_refuses_by_name():
    task = {"instruction": "Go.", "files": {"x": {"base64": "/w==", "mode": 0o700}}}
    refused = [
        ({"memory": "3Gi"}, "sandbox_memory"),
        ({"disk": "2Gi"}, "sandbox_disk"),
        ({"image": "ghcr.io/team/other"}, "sandbox_images"),
        ({"image": "ghcr.io/team-b/task"}, "sandbox_images"),
        ({"files": "/etc"}, "map names to contents"),
        ({"tests": {"a.sh": ""}}, "test.sh"),
        ({"task": "{"}, "not JSON"),
        ({"collect": [{"command": "a", "timeout": 0}]}, "timeout"),
        ({"healthcheck": {"command": []}}, "healthcheck.command"),
        ({"artifacts": ["a\0"]}, "artifacts"),
        ({"verifier": {}}, "needs tests"),
        ({"comand_timeout": 1}, "comand_timeout"),
    ]

    async def play():
        allowed = {"sandbox_images": ["ghcr.io/team/task"]}
        async with envshard.aio.local(
            "envshard.sandbox:Terminal", shards=1, sandbox_runtime=RUNTIME, **allowed
        ) as pool:
            assert [tool["function"]["name"] for tool in pool.tools] == ["bash"]
            waiting, other = await pool.group(2, options={"task": json.dumps(task)})
            assert waiting.observation == "Go."
            endless = asyncio.ensure_future(waiting.call("bash", "sleep 999"))
            assert await other.call("bash", "stat -c %a,%s x") == "700,1\n"
            endless.cancel()
            for options, said in refused:
                with pytest.raises(envshard.EnvError, match=said):
                    await pool.episode(options=options)

    asyncio.run(play())


@pytest.mark.timeout(600)
@only_on("native")
def test_check_advises_a_sandbox():
    action = json.dumps({"tool": "bash", "arguments": {"command": "echo hi >a"}})
    ran = run_cli("check", "envshard.sandbox:Terminal", "--action-json", action)
    spec = yaml.safe_load(ran.stdout)["spec"]
    assert (spec["env"].get("snapshots"), spec["sandbox"]) == (None, {"enabled": True})


def test_both_outputs_come_in_their_order_and_the_agents_time_runs_out():
    with closing(Terminal()) as terminal:
        terminal.reset(agent_timeout=0.5)
        assert terminal.bash("echo 1; echo 2 >&2; ls /logs").split()[:3] == ["1", "2", "agent"]
        assert terminal.bash("echo a; sleep 99") == "a\n[the time for this task is up]"
        assert terminal.bash("echo b") == "[the time for this task is up]"


@only_on("native")
def test_on_a_full_disk_the_largest_writer_has_passed_a_limit_and_another_is_lost():
    with closing(Terminal()) as large, closing(Terminal()) as small:
        large.reset(), small.reset()
        with open("/tmp/filler", "wb") as filler:
            os.unlink("/tmp/filler")
            os.posix_fallocate(filler.fileno(), 0, shutil.disk_usage("/tmp").free - 9 * 2**20)
            assert large.bash("head -c 20M /dev/zero >a").endswith("passed the disk limit]")
            assert small.bash("echo 1 >a; cat a") == "1\n"
            os.posix_fallocate(filler.fileno(), filler.seek(0, 2), shutil.disk_usage("/tmp").free)
            assert small.bash("cat a") == "1\n"
            with pytest.raises(envshard.LoseEpisode, match="disk was full") as lost:
                small.bash("echo 2 >b; true")
    assert lost.value.cause == "shard"
