"""With no settings, a copy has its background processes, and the latest files."""

import asyncio

import pytest

import envshard
from tests.sandbox.confined.conftest import RUNTIME, only_on
from tests.sandbox.images import busybox_image

TERMINAL = "envshard.sandbox:Terminal"
COUNTER = """
import socket
server, log = socket.create_server(("", 80)), open("log", "a", buffering=1)
for count in range(1, 99):
    log.write(f"{count}\\n")
    with server.accept()[0] as client:
        client.send(b"%d" % count)
"""
START, ASK = "python counter.py & echo $! >pid; until [ -s log ]; do :; done", "cat </dev/tcp/0/80"


def test_a_server_keeps_its_memory_its_number_and_its_files(shards):
    server = shards.start(TERMINAL)
    look = "cat secret log; ls -R; stat -c %u secret"

    async def play():
        async with envshard.aio.connect(server.url) as pool:
            episode = await pool.episode(options={"files": {"counter.py": COUNTER, "old/a": ""}})
            for command in ("date +%N; /bin/true", f"date +%N >secret; {START}", ASK, "sleep 0.2"):
                await episode.call("bash", command)
            await episode.call("bash", "date +%N | tee -a secret; chown 7 secret; mv old new")
            assert await episode.call("bash", ASK) == "2"
            await episode.call("upload", {"late": "x"})
            files, saved = await episode.call("bash", look), await episode.save()
            fork = await episode.fork()
            for _ in range(2):
                server.kill_worker()
                assert await episode.call("bash", look) == files
            for each in (episode, fork, await pool.restore(saved)):
                assert await each.call("bash", look) == files
                assert await each.call("bash", f"{ASK}; kill $(cat pid)") == "3"
                await each.call("bash", "while kill -0 $(cat pid); do :; done")
                assert "refused" in await each.call("bash", ASK)

    asyncio.run(play())


@only_on("native")
def test_a_server_that_answers_otherwise_is_a_loss(shards):
    server = shards.start(TERMINAL)
    chancy = COUNTER.replace('b"%d" % count', "str(__import__('time').time()).encode()")

    async def play():
        async with envshard.aio.connect(server.url) as pool:
            episode = await pool.episode(options={"files": {"counter.py": chancy}})
            for command in (START, ASK):
                await episode.call("bash", command)
            server.kill_worker()
            with pytest.raises(envshard.EpisodeLost, match="gave another result") as lost:
                await episode.call("bash", "true")
            assert lost.value.cause == "shard"

    asyncio.run(play())


@pytest.mark.parametrize("daemon", ["", "(sleep 0.5; exec httpd -f -h /tmp) &"])
def test_what_an_entrypoint_did_is_there_in_a_fork(tmp_path, daemon):
    script = f'#!/bin/sh\necho $RANDOM$RANDOM >/tmp/made\n{daemon}\nexec "$@"\n'.encode()
    options = {"image": busybox_image(tmp_path, {"start": script}, Entrypoint=["/start"])}
    look = "wget -qO- 127.0.0.1/made" if daemon else "cat /tmp/made"
    options |= {"entrypoint": True, "healthcheck": {"command": look}}

    async def play():
        mode = "auto" if daemon else "step"  # With no daemon, it leaves no process to save.
        async with envshard.aio.local(
            TERMINAL, shards=1, sandbox_runtime=RUNTIME, snapshots=mode
        ) as pool:
            episode = await pool.episode(options=options)
            return [await each.call("bash", look) for each in (await episode.fork(), episode)]

    first, second = asyncio.run(play())
    assert first == second and int(first)


def test_a_copy_has_a_moved_log_a_job_that_is_under_way_and_odd_files(shards):
    server = shards.start(TERMINAL)
    job = "(for n in $(seq 6); do echo $n >>job; sleep 0.5; done; echo >done; sleep 99) &"
    odd = r"""python -c "import os; os.setxattr('.', b'user.\xff', b'1')" """
    odd += "; touch -d @99999999999 /dev/shm/a"

    async def play():
        async with envshard.aio.connect(server.url) as pool:
            moved = await pool.episode(options={"files": {"counter.py": COUNTER}})
            for command in (odd, START, "sleep 0.2", "mv log old"):
                assert await moved.call("bash", command) == ""
            copy = await moved.fork()
            await copy.call("bash", f"{ASK}; until grep -q 2 old; do :; done")
            assert await copy.call("bash", "ls; cat old") == "counter.py\nold\npid\n1\n2\n"
            busy = await pool.episode()
            await busy.call("bash", job)
            await asyncio.sleep(1.2)  # The model thinks.
            await busy.call("bash", "true")
            said = await (await busy.fork()).call("bash", "until [ -e done ]; do :; done; cat job")
            assert said.split() == [*"123456"]

    asyncio.run(play())
