"""Starts the processes of instances, and ends each with all that it has left behind.

An instance adopts its own orphans, and the worker adopts those of an instance that has ended. So
any child that the worker does not know is a leftover.
"""

import mmap
import os
import pickle
import signal
import socket
import struct
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from itertools import count

import msgspec

from envpod.worker.calls.served import Served
from envpod.worker.envs.factories import Maker
from envpod.worker.hosts.process import child, forks
from envpod.worker.hosts.process.channel import SHARED_BYTES, Begin, Channel
from envshard import processes, procfs
from envshard.local_shards import trainer_state
from envshard.net.stream import close_in_forks

QUICK_SECONDS = 0.005

_SENDING_SECONDS = 10
_numbers = count()


class Process:
    def __init__(self, pid: int, channel: Channel, folder: str) -> None:
        self.pid, self.channel, self.folder = pid, channel, folder
        self.fileno = channel.socket.fileno()
        self.exit_code: int | None = None
        self.is_ending = False
        self.is_gone = False  # With its descendants and its folder.
        self.is_interrupted = False  # Its slot was closed during a call.
        self._has_started = False

    def interrupt(self) -> None:
        """A process that is starting has no handler yet, so its signal waits for `on_message`."""
        self.is_interrupted = True
        if self._has_started and self.exit_code is None:
            os.kill(self.pid, signal.SIGINT)

    def on_message(self) -> None:
        if not self._has_started:
            self._has_started = True
            if self.is_interrupted:
                self.interrupt()

    def holds_more_than(self, limit: int) -> bool:
        """Counts the descendants too, but not the pages that are still shared with the worker."""
        tree = procfs.running([self.pid, *processes.descendants(self.pid)])
        return procfs.hold_more_than(tree, limit, procfs.PRIVATE)


class Processes:
    def __init__(self, maker: Maker, served: Served, is_async: bool) -> None:
        self._maker, self._served, self._is_async = maker, served, is_async
        self._running: dict[int, Process] = {}  # Until each is reaped.
        self._reaped: list[Process] = []  # Their descendants may still run.
        # By the pid of the command that removes the folder.
        self._removing: dict[int, Process] = {}
        self._ending = 0
        self._cpu, settings = None, served.settings
        if settings.cpu is not None and (settings.concurrency or 1) == 1 and not is_async:
            self._cpu = _all_cpus()[settings.cpu % len(_all_cpus())]
        processes.adopt_orphans()
        self.look_after_import()

    @property
    def is_ending_some(self) -> bool:
        return self._ending > 0

    def look_after_import(self) -> None:
        """Call while no instance has a process."""
        self._forks = self._served.settings.template_fd is not None or forks.are_sound()
        self._spared = {*processes.children(os.getpid())}

    def start(self, kwargs: bytes) -> Process:
        """Raises OSError if the machine allows no more processes or descriptors."""
        folder = f"{self._served.settings.folder}/{next(_numbers)}"
        ours, theirs = map(close_in_forks, socket.socketpair())
        shared = mmap.mmap(-1, SHARED_BYTES) if self._forks else None
        with theirs:
            os.mkdir(folder, 0o700)
            begin = Begin(kwargs, self._is_async, folder, self._cpu)
            inherited = os.dup(theirs.fileno())
            try:
                with self._on_any_cpu():
                    if shared:
                        pid = self._fork(inherited, begin, shared)
                    else:
                        pid = self._spawn(inherited, begin)
            finally:
                os.close(inherited)
        for option, seconds in (
            (socket.SO_RCVTIMEO, QUICK_SECONDS),
            (socket.SO_SNDTIMEO, _SENDING_SECONDS),
        ):
            whole, part = divmod(round(seconds * 10**6), 10**6)
            ours.setsockopt(socket.SOL_SOCKET, option, struct.pack("ll", whole, part))
        self._running[pid] = Process(pid, Channel(ours, shared), folder)
        return self._running[pid]

    def end(self, process: Process) -> None:
        if not process.is_ending:
            process.is_ending = True
            self._ending += 1
            if process.exit_code is None:
                processes.kill(process.pid)
            with suppress(OSError):
                os.killpg(process.pid, signal.SIGKILL)

    def reap(self) -> Iterator[Process]:
        """Yields the processes that are now gone, whether they were ended or have died."""
        with suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                self._spared.discard(ended[0])
                if process := self._running.pop(ended[0], None):
                    process.exit_code = os.waitstatus_to_exitcode(ended[1])
                    self.end(process)
                    self._reaped.append(process)
                elif process := self._removing.pop(ended[0], None):
                    yield self._gone(process)
        if self._reaped and not self._kill_leftovers():
            reaped, self._reaped = self._reaped, []
            for process in reaped:
                if not self._begin_removing(process):
                    yield self._gone(process)

    @contextmanager
    def _on_any_cpu(self) -> Iterator[None]:
        """Unbinds the worker from its CPU meanwhile, so that a new process is not bound to it."""
        if self._cpu is not None:
            os.sched_setaffinity(0, _all_cpus())
        try:
            yield
        finally:
            if self._cpu is not None:
                os.sched_setaffinity(0, (self._cpu,))

    def _kill_leftovers(self) -> bool:
        known = self._running.keys() | self._removing.keys() | self._spared
        leftovers = {*processes.children(os.getpid())} - known
        for pid in leftovers:
            processes.kill(pid, *processes.descendants(pid))
        return bool(leftovers)

    def _begin_removing(self, process: Process) -> bool:
        """Returns whether a command is removing the folder. A full folder may take seconds, and the
        other instances must not wait."""
        try:
            os.rmdir(process.folder)
        except OSError:
            with suppress(OSError):  # The folder is then removed with the worker's.
                command = [*processes.REMOVE, process.folder]
                self._removing[os.posix_spawn(command[0], command, os.environ)] = process
                return True
        return False

    def _gone(self, process: Process) -> Process:
        process.is_gone = True
        self._ending -= 1
        if process.channel.shared and sys.platform == "linux":  # Later forks have it mapped too.
            process.channel.shared.madvise(mmap.MADV_REMOVE)
        return process

    def _fork(self, fd: int, begin: Begin, shared: mmap.mmap) -> int:
        if not (pid := os.fork()):
            processes.after_fork()
            channel = Channel(close_in_forks(socket.socket(fileno=fd)), shared, begin.cpu)
            child.run(channel, begin, self._maker, self._served)
        return pid

    def _spawn(self, fd: int, begin: Begin) -> int:
        served = self._served
        os.set_inheritable(fd, True)
        description = served.description if served.has_learnt else None
        environ = os.environ | trainer_state.path_variables() | {"TMPDIR": begin.folder}
        command = [sys.executable, "-m", "envpod.worker.hosts.process", str(fd)]
        with tempfile.TemporaryFile() as given:
            pickle.dump((msgspec.msgpack.encode(served.settings), description, begin), given)
            given.seek(0)
            as_input = [(os.POSIX_SPAWN_DUP2, given.fileno(), 0)]
            return os.posix_spawn(command[0], command, environ, file_actions=as_input)


@cache
def _all_cpus() -> list[int]:
    """The CPUs that were allowed before the worker was bound to one."""
    return sorted(os.sched_getaffinity(0))
