"""A worker process. Its supervisor starts it, with the settings on standard input."""

import faulthandler
import os
import pickle
import socket
import sys

import msgspec

from envpod import vitals as v
from envpod.settings import Settings
from envpod.worker import global_random
from envpod.worker.factories import Maker
from envpod.worker.hosts import choice
from envpod.worker.server import Server
from envpod.worker.shard import Shard
from envpod.worker.slot import explain
from envshard.net.stream import close_in_forks


def main(incarnation: str, control_fd: str, vitals_fd: str) -> None:
    faulthandler.enable()
    settings = msgspec.json.decode(sys.stdin.buffer.read(), type=Settings)
    control = close_in_forks(socket.socket(fileno=int(control_fd)))
    control.set_inheritable(False)
    vitals = v.attach(int(vitals_fd))
    global_random.install()
    try:
        shard = choice.start(
            _maker(settings),
            settings,
            vitals,
            lambda factory, host: Shard(factory, settings, incarnation, vitals, host),
        )
    except (Exception, SystemExit) as error:
        control.sendall(msgspec.json.encode(explain(error)) + b"\n")
        os._exit(1)  # Not `sys.exit`, which would wait for any thread that the env has started.
    control.sendall(b"null\n")
    Server(shard, control, vitals).run(settings.cpu)
    shard.close()
    sys.stdout.flush()
    os._exit(0)  # A thread that an env left running must not keep the shard alive.


def _maker(settings: Settings) -> Maker:
    env, kwargs = settings.env, settings.kwargs
    if (fd := settings.factory_fd) is not None:
        env, kwargs = pickle.loads(os.pread(fd, os.fstat(fd).st_size, 0))
    return Maker(env, kwargs, settings.vectorized)


if __name__ == "__main__":
    main(*sys.argv[1:])
