"""Systems, libraries and peers that are not quite the ones we test on."""

import socket
import subprocess
import sys
import threading

import pytest

from envshard.local_shards.source import listen
from envshard.net.http import Route
from tests.support.shards import ENVIRON

AS_WINDOWS = """
import os, select, selectors, socket, sys
import asyncio, concurrent.futures.thread, gymnasium, logging, numpy.random, secrets
del os.register_at_fork, select.epoll, select.poll
selectors.DefaultSelector, socket.socket.sendmsg = selectors.SelectSelector, None
sys.modules["resource"] = sys.modules["fcntl"] = None
import envshard

with envshard.connect(sys.argv[1]) as pool:
    env = pool.env()
    env.reset()
    print(env.step(bytes(10**6))[0])

async def open_pool():
    await envshard.aio.connect(sys.argv[1])

for attempt in (lambda: envshard.local("CartPole-v1"), lambda: asyncio.run(open_pool())):
    try:
        attempt()
    except envshard.EnvShardError as error:
        print(str(error).partition(";")[0])
"""


def python(source, *arguments):
    command = sys.executable, "-c", source, *arguments
    return subprocess.run(command, env=ENVIRON, capture_output=True, text=True)


def test_without_what_windows_lacks_the_blocking_client_works_and_the_rest_says_why(shards):
    ran = python(AS_WINDOWS, shards.start("tests.support.envs:Puppet").url)
    needs = "needs Linux or macOS"
    assert ran.stdout == f"1\na local shard {needs}\nthe asyncio client {needs}\n", ran.stderr


def test_a_worker_does_not_load_the_system_calls_that_only_linux_has():
    ran = python("import sys, envpod.worker.main; print(*sys.modules)")
    loaded = ran.stdout.split()
    assert "envshard.sandbox" in loaded, ran.stderr
    assert "envshard.sandbox.inside.linux" not in loaded


@pytest.mark.parametrize(
    ("change", "name"),
    [
        ("import random; del random._inst", "_inst"),
        ("import numpy.random as r; r.mtrand._rand = r.RandomState()", "_rand"),
        ("import gymnasium as g; del g.vector.VectorEnv._add_info", "_add_info"),
    ],
)
def test_a_private_name_that_has_changed_fails_at_start(change, name):
    ran = python(
        f"{change}\nfrom envpod.worker.patches import global_random; global_random.install()"
    )
    assert name in ran.stderr.splitlines()[-1] and "upgrade EnvShard" in ran.stderr


@pytest.mark.parametrize(("host", "in_a_pod"), [("::", False), ("0.0.0.0", True)])
def test_a_listener_on_every_address_takes_both_families(monkeypatch, host, in_a_pod):
    if in_a_pod:
        monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "unused")
    with listen(host, 0) as listener:
        assert listener.family == socket.AF_INET6
        assert not listener.getsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY)
        socket.create_connection(("127.0.0.1", listener.getsockname()[1])).close()


def test_an_upgrade_that_was_not_understood_is_refused():
    with socket.create_server(("127.0.0.1", 0)) as listener:

        def answer():
            with listener.accept()[0] as sock:
                sock.recv(4096)
                sock.sendall(b"HTTP/1.1 101 OK\r\nSec-WebSocket-Accept: cached\r\n\r\n")

        threading.Thread(target=answer).start()
        with pytest.raises(ConnectionError, match="Sec-WebSocket-Accept"):
            Route(f"http://127.0.0.1:{listener.getsockname()[1]}").open_stream(None)
