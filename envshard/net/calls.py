"""The system calls of a step, in Python. calls.pyx has the same functions in C."""

import ctypes
import os
import select
import socket
import ssl
import sys
import time
from collections.abc import Iterable
from typing import Any

from envshard.formats.packing import Buffer
from envshard.net.poller import MAX_EVENTS, Ready

WOULD_BLOCK = (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError)
NO_SIGNAL = getattr(socket, "MSG_NOSIGNAL", 0)  # A trainer may have made SIGPIPE deadly.

monotonic = time.monotonic
_get_cpu = ctypes.PyDLL(None).sched_getcpu if sys.platform == "linux" else lambda: -1


def send(sock: socket.socket, fd: int, data: Buffer) -> int:
    """Returns the bytes sent. `fd` is the socket's descriptor, or -1 if it must not be used."""
    try:
        return sock.send(data.view(0, data.size), NO_SIGNAL if fd >= 0 else 0)
    except OSError:
        return 0


def receive(sock: socket.socket, fd: int, data: Buffer) -> int:
    """Reads into the spare capacity. Returns the bytes read, or -1 if nothing has come."""
    try:
        count = sock.recv_into(data.view(data.size, data.capacity - data.size))
    except WOULD_BLOCK:
        return -1
    data.resize(data.size + count)
    return count


def await_readable(fd: int, timeout: float) -> None:
    one = select.poll()
    one.register(fd, select.POLLIN)
    one.poll(1000 * max(0, timeout))


def current_cpu() -> int:
    """Returns -1 where the system does not tell."""
    return int(_get_cpu())


class Waiter:
    """Waits on a poller, and holds what was ready.

    With as many local workers as CPUs, Linux often wakes two on one CPU, where they run in turn. So
    a worker names a `cpu`. The worker is bound to that CPU only while it sleeps, so that envs,
    their threads and their children may use every CPU.
    """

    def __init__(self, poller: Any, cpu: int | None = None) -> None:
        self._poller, self._cpu = poller, cpu
        self._ready: Ready = []

    def wait(self, timeout: float) -> int:
        """Returns how many descriptors are ready."""
        cpu, poll = self._cpu, self._poller.poll
        self._ready = poll(timeout if cpu is None else 0, MAX_EVENTS)
        if cpu is not None and timeout and not self._ready:
            allowed = os.sched_getaffinity(0)
            _bind({cpu} & allowed or allowed)
            self._ready = poll(timeout, MAX_EVENTS)
            _bind(allowed)
        return len(self._ready)

    def fd(self, at: int) -> int:
        return self._ready[at][0]

    def events(self, at: int) -> int:
        return self._ready[at][1]


def _bind(cpus: Iterable[int]) -> None:
    try:  # noqa: SIM105 (twice a step, and `suppress` costs more than the call)
        os.sched_setaffinity(0, cpus)
    except OSError:
        pass
