"""For `local(context="fork")`: a fork of the trainer, from which each of its workers is forked.

A worker's parent is a *monitor*, which does what a supervisor does for a child of its own: it waits
for the worker, and ends the worker and all its descendants when the supervisor hangs up.
"""

import gc
import os
import select
import signal
import socket
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import msgspec

from envpod.settings import Settings
from envpod.worker import SECRETS
from envpod.worker.main import run_worker
from envshard import processes
from envshard.fingerprint import sources
from envshard.local_shards.trainer_state import Given

_REAPING_SECONDS = 0.02


def serve(requests: socket.socket, given: Given) -> None:
    """Returns when the trainer and all its shards have hung up."""
    _leave_the_trainer()
    sources.freeze_files()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # So that monitors need no reaping.
    while fds := socket.recv_fds(requests, 1, 3)[1]:
        _fork(partial(_monitor, requests, given, *fds))
        for fd in fds:
            os.close(fd)


def _leave_the_trainer() -> None:
    os.setsid()  # Ctrl-C is for the trainer to handle.
    gc.freeze()  # Only the trainer may run the finalizers of the trainer's garbage.
    signal.set_wakeup_fd(-1)
    for number in signal.valid_signals():
        if callable(signal.getsignal(number)):
            signal.signal(number, signal.SIG_DFL)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    for name in SECRETS:
        os.environ.pop(name, None)
    os.environ["ENVSHARD_LOG_LEVEL"] = "error"
    if torch := sys.modules.get("torch"):
        # The fork lacks torch's other threads, and torch would wait for them.
        torch.set_num_threads(1)


def _monitor(requests: socket.socket, given: Given, link: int, control: int, vitals: int) -> None:
    requests.close()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    processes.adopt_orphans()
    supervisor = socket.socket(fileno=link)
    with supervisor.makefile("rb") as stream:
        incarnation, encoded = msgspec.json.decode(stream.readline(), type=tuple[str, bytes])
    settings = msgspec.msgpack.decode(encoded, type=Settings)

    def work() -> None:
        supervisor.close()
        os.setpgid(0, 0)
        processes.after_fork()
        run_worker(settings, incarnation, control, vitals, given)

    worker = _fork(work)
    os.close(control)
    with suppress(OSError):
        supervisor.sendall(b"%d\n" % worker)
    code = _wait_for(worker, supervisor)
    with suppress(OSError):
        os.killpg(worker, signal.SIGKILL)
    processes.kill_descendants(os.getpid())
    if settings.folder:
        processes.remove(settings.folder)
    with suppress(OSError):
        supervisor.sendall(b"%d\n" % code)


def _wait_for(worker: int, supervisor: socket.socket) -> int:
    """Returns the worker's exit code, and reaps orphans meanwhile."""
    hang_up = select.poll()
    hang_up.register(supervisor, select.POLLIN)
    while True:
        pid, status = os.waitpid(-1, os.WNOHANG)
        if pid == worker:
            return os.waitstatus_to_exitcode(status)
        if not pid and hang_up.poll(1000 * _REAPING_SECONDS):
            processes.kill(worker)
            return os.waitstatus_to_exitcode(os.waitpid(worker, 0)[1])


def _fork(work: Callable[[], Any]) -> int:
    if pid := os.fork():
        return pid
    try:
        work()
        os._exit(0)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)
