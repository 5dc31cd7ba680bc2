"""A worker's life: it loads the env, proves that it can make one, and serves."""

import fcntl
import gc
import os
import socket
from collections.abc import Callable
from functools import partial

import msgspec

from envpod import vitals as v
from envpod.settings import Settings
from envpod.worker import Report, loading
from envpod.worker.failures import ENV_ERRORS, start_failure
from envpod.worker.hosts import choice
from envpod.worker.patches import output
from envpod.worker.protocol.server import Server
from envpod.worker.protocol.shard import Shard
from envshard.local_shards.trainer_state import Given
from envshard.net.stream import close_in_forks


def run_worker(
    settings: Settings,
    incarnation: str,
    control_fd: int,
    vitals_fd: int,
    given: Given | None = None,
) -> None:
    """Never returns. `given` is for a fork of the trainer, which has the env already."""
    control = close_in_forks(socket.socket(fileno=control_fd))
    control.set_inheritable(False)
    vitals = v.attach(vitals_fd)
    try:
        maker, served = loading.load(settings, given)
        build = partial(Shard, served=served, incarnation=incarnation, vitals=vitals)
        shard = _in_turn(settings.trial_fd, partial(choice.start, maker, served, vitals, build))
    except ENV_ERRORS as error:
        control.sendall(msgspec.json.encode(Report(start_failure(error))) + b"\n")
        os._exit(1)  # Not `sys.exit`, which would wait for any thread that the env has started.
    control.sendall(msgspec.json.encode(Report(None, str(served.description.code))) + b"\n")
    shard.capacity.publish = partial(v.write_usages, vitals_fd)
    Server(shard, control, vitals, settings.lease).run(settings.cpu)
    shard.close()
    output.finish()
    os._exit(0)  # A thread that an env left running must not keep the shard alive.


def _in_turn(lock: int | None, start: Callable[[], Shard]) -> Shard:
    """Local shards try the env at the same time, and their instances may all want one port or
    file. So a shard that fails tries once more, alone."""
    if lock is None:
        return start()
    try:
        fcntl.lockf(lock, fcntl.LOCK_SH)
        try:
            return start()
        except Exception:
            fcntl.lockf(lock, fcntl.LOCK_UN)
        gc.collect()
        fcntl.lockf(lock, fcntl.LOCK_EX)
        return start()
    finally:
        fcntl.lockf(lock, fcntl.LOCK_UN)
