"""What a shard keeps has a bound, whatever its clients do."""

import asyncio
import json
import socket
import time
from contextlib import suppress

import httpx
import pytest
from starlette.responses import Response

from envpod import server
from envpod.api import episodes as table
from envpod.api.guard import Guard
from envpod.settings import Settings
from envshard import aio
from envshard.protocol import messages as m
from tests.recovery.simulation import Wire, hello, new_shard
from tests.support.envs import Puppet
from tests.support.shards import until


class Counted(Puppet):
    alive = 0

    def __init__(self, task=0):
        super().__init__(length=1)
        Counted.alive += 1
        time.sleep(0.011)  # Only an instance that is slow to make is kept.

    def reset(self, *, seed=None, options=None):
        return super().reset()[0], {"alive": Counted.alive}

    def close(self):
        Counted.alive -= 1


@pytest.fixture(scope="module")
def shard(module_shards):
    flags = "--slots", 16, "--client-kwargs", "task"
    return module_shards.start(f"{__name__}:Counted", *flags, token="t").ready()


def test_instances_never_outnumber_the_slots(shard):
    async def main():
        async with aio.connect(shard.url, token="t") as pool:

            async def play(task):
                async with pool.episode(kwargs={"task": task}) as episode:
                    return episode.info["alive"]

            assert max(await asyncio.gather(*map(play, range(1000)))) == 16

    asyncio.run(main())


def greeted(settings, clock=lambda: 0):
    shard, wire = new_shard(Counted, settings, "worker", clock), Wire(None)
    shard.receive(wire, [hello()])
    return shard, wire


def test_a_spare_instance_is_closed_when_it_has_been_idle():
    now = 0
    shard, wire = greeted(Settings("counted", idle=10), lambda: now)
    for items in ([m.Open(1, b"\x80", True), m.Describe(1, 1, False)], [m.Close(1)]):
        shard.receive(wire, items)
        shard.scheduler.work()
    for now, alive in ((9, 1), (10, 0)):  # noqa: B007 (the clock reads it)
        shard.expire()
        shard.scheduler.work()
        assert Counted.alive == alive


def test_repeated_and_withdrawn_requests_do_not_pile_up_behind_a_slow_call():
    shard, wire = greeted(Settings("counted"))
    for slot in range(1, 1000):
        asked = m.Describe(slot, 1, False)
        shard.receive(wire, [m.Open(slot, b"\x80", False), asked, asked, m.Close(slot)])
    assert len(wire.client.jobs) < 100


@pytest.mark.parametrize("large", ["action", "keys"])
def test_all_that_an_ended_episode_keeps_counts_towards_the_cap(shards, monkeypatch, large):
    length = 1 if large == "action" else 100
    shard = shards.start("tests.support.envs:Puppet", "--kwargs", json.dumps({"length": length}))
    monkeypatch.setattr(table, "_ENDED_BYTES", 100_000)

    async def main():
        episodes = table.Episodes(shard.ready().url, None, 900, "test")
        for name in range(10):
            await episodes.start(name, None, None)
            for step in range(length):
                await episodes.step(name, "x" * 50_000 * (large == "action"), f"{step:255}")
        kept = [*episodes._ended.values()]
        await episodes.close()
        return sum(len(repr((entry.last, entry.keys))) for entry in kept)

    assert 0 < asyncio.run(main()) < 100_000


@pytest.mark.parametrize(("path", "status"), [("/healthz", b"405"), ("/v1/episodes", b"401")])
def test_without_the_token_no_body_is_waited_for(shard, path, status):
    with socket.create_connection(("127.0.0.1", shard.port), timeout=60) as sock:
        sock.sendall(f"POST {path} HTTP/1.1\r\nHost: x\r\nContent-Length: 9999\r\n\r\n".encode())
        assert sock.recv(12) == b"HTTP/1.1 " + status


@pytest.mark.parametrize(
    "body",
    [
        iter([bytes(2**20)] * 17),  # Chunked, so that it declares no length.
        ('{"options": {"a": "\\"", "b": ' + "[" * 100 + "]" * 100 + "}}").encode("utf-16"),
        ('{"options": {"\u2200": ' + "[" * 100 + "]" * 100 + "}}").encode("utf-32-le"),
    ],
    ids=["chunked", "utf-16", "utf-32"],
)
def test_the_limits_hold_however_the_body_is_encoded(shard, body):
    headers = {"Authorization": "Bearer t", "Content-Type": "application/json"}
    with httpx.Client(headers=headers, timeout=60, trust_env=False) as http:
        assert http.post(f"{shard.url}/v1/episodes", content=body).status_code == 413


HEAD = b"POST / HTTP/1.1\r\nHost: x\r\nContent-Length: 2\r\n\r\n"


def test_a_half_sent_request_ends_and_a_slow_answer_does_not(monkeypatch):
    monkeypatch.setattr(server, "REQUEST_SECONDS", 0.5)

    async def main():
        answer = asyncio.Event()

        async def slow(scope, receive, send):
            await answer.wait()
            await Response()(scope, receive, send)

        listener, streams = socket.create_server(("127.0.0.1", 0)), []
        sockets = [socket.create_connection(listener.getsockname()) for _ in range(4)]
        for sock, sent in zip(sockets, [HEAD + b"{}", b"", HEAD[:20], HEAD + b"{"], strict=True):
            sock.sendall(sent)
            streams.append(await asyncio.open_connection(sock=sock))
        async with server.serving(Guard(slow, []), listener) as connections:
            for reader, _ in streams[1:]:
                with suppress(ConnectionResetError):
                    await reader.read()  # To its end.
            await until(lambda: len(connections) == 1)
            answer.set()
            assert await streams[0][0].readline() == b"HTTP/1.1 200 OK\r\n"

    asyncio.run(main())
