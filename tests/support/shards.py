"""Real `envpod` processes on loopback, and ways to hurt them."""

import asyncio
import json
import os
import socket
import subprocess
import sys
import time
import urllib.request
from contextlib import suppress
from pathlib import Path

import psutil

ROOT = Path(__file__).parents[2]
ENVIRON = {
    **{name: value for name, value in os.environ.items() if not name.startswith("ENVSHARD_")},
    "ENVSHARD_NO_EXTENSIONS": os.environ.get("ENVSHARD_NO_EXTENSIONS", ""),
    "PYTHONPATH": str(ROOT),
    "ENVSHARD_SNAPSHOT_KEY": "the tests' key",
    "OPENBLAS_NUM_THREADS": "1",
}


def release_0_4(folder):
    """Puts its source into the folder, from this repository's history."""
    archive = subprocess.check_output(["git", "archive", "9153d07"], cwd=ROOT)
    subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
    return folder


def wait_until(condition, timeout=60):
    deadline = time.monotonic() + timeout
    while not (found := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.01)
    return found


async def until(condition, timeout=60):
    async with asyncio.timeout(timeout):
        while not condition():
            await asyncio.sleep(0.01)


def is_gone(process):
    with suppress(psutil.NoSuchProcess):
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    return True


def processes(parent, module):
    """The live descendants of `parent` that run `python -m module`."""
    found = []
    for child in psutil.Process(parent).children(recursive=True):
        with suppress(psutil.Error):
            if child.cmdline()[1:3] == ["-m", module]:
                found.append(child)
    return found


def local_shard(pool, index=0):
    """The supervisor of a shard that `envshard.local` started."""
    port = int(pool.shards[index].url.rpartition(":")[2])
    for process in processes(os.getpid(), "envpod"):
        with suppress(psutil.Error):
            if any(each.laddr.port == port for each in process.net_connections("tcp")):
                return process
    raise AssertionError(f"nothing serves port {port}")


def kill_worker(supervisor):
    worker, *_ = processes(supervisor.pid, "envpod.worker")  # Isolated instances come after it.
    worker.kill()
    wait_until(lambda: is_gone(worker))


class Server:
    def __init__(self, arguments, token=None, port=0, release=None, variables=()):
        with socket.create_server(("127.0.0.1", port), backlog=2048) as listener:
            self.port = listener.getsockname()[1]
            python, folder = release or (sys.executable, ROOT)
            environ = {**ENVIRON, **dict(variables), "ENVSHARD_LISTEN_FD": str(listener.fileno())}
            environ["PYTHONPATH"] = str(folder)
            self.process = subprocess.Popen(
                [python, "-m", "envpod", *map(str, arguments)],
                env={**environ, "ENVSHARD_TOKEN": token or "", "ENVSHARD_LOG_LEVEL": "warning"},
                pass_fds=[listener.fileno()],
                cwd=folder,
            )
        self.pid = self.process.pid
        self.url = f"http://127.0.0.1:{self.port}"

    def get(self, path):
        with urllib.request.urlopen(self.url + path, timeout=60) as response:
            return response.read().decode()

    def ready(self):
        def is_ready():
            with suppress(urllib.error.HTTPError):
                return self.get("/readyz") and json.loads(self.get("/healthz")).get("serving", True)

        wait_until(is_ready)
        return self

    def metric(self, name):
        lines = self.get("/metrics").splitlines()
        return next(
            float(line.split()[1]) for line in lines if line.startswith(f"envshard_{name} ")
        )

    @property
    def worker(self):
        return processes(self.pid, "envpod.worker")[0]

    def kill_worker(self):
        kill_worker(self)

    def signal_all(self, number):
        with suppress(psutil.Error):
            parent = psutil.Process(self.pid)
            for process in [parent, *parent.children(recursive=True)]:
                with suppress(psutil.Error):
                    process.send_signal(number)

    def kill(self):
        if self.process.poll() is None:
            self.signal_all(9)
        self.process.wait()


class Shards:
    def __init__(self):
        self._servers = []

    def start(self, env, *flags, **options):
        """Returns at once. The port takes connections already."""
        return self._add(Server(["serve", env, *flags], **options))

    def gateway(self, servers, *flags, **options):
        return self._add(Server(["gateway", ",".join(s.url for s in servers), *flags], **options))

    def forget(self, server):
        self._servers.remove(server)

    def _add(self, server):
        self._servers.append(server)
        return server

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for server in self._servers:
            server.kill()


def free_port():
    """Below the range that the kernel hands out, so that it stays free until it is used."""
    for port in range(20000 + os.getpid() % 500 * 20 + free_port.calls, 32000):
        free_port.calls += 1
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise AssertionError("no port is free")


free_port.calls = 0
