"""One worker process, and everything that it starts."""

import asyncio
import os
import signal
import socket
import subprocess
import sys
from collections import deque
from contextlib import suppress

import msgspec
import psutil

from envpod.settings import Settings
from envpod.worker import SECRETS, Report
from envshard import processes

# If the supervisor is killed outright, this shell's input ends. The shell then ends the worker's
# descendants and orphans, and kills the worker's whole group.
_GUARD = 'trap "" HUP INT TERM; read _; "$0" "$@"; kill -KILL 0'


class WorkerProcess:
    """A subclass starts the process in `_start`, and ends it in `kill`."""

    def __init__(self, settings: Settings, incarnation: str, vitals_fd: int) -> None:
        self._loop = asyncio.get_running_loop()
        self.exited: asyncio.Future[int] = self._loop.create_future()
        self._orders: deque[tuple[bytes, socket.socket | None]] = deque()
        self._cpu_seconds = 0.0
        self._pid: int | None = None
        self._folder = processes.Folder()
        settings = msgspec.structs.replace(settings, folder=self._folder.path)
        self._control, theirs = socket.socketpair()
        self._control.setblocking(False)
        with theirs:
            self._start(settings, incarnation, [theirs.fileno(), vitals_fd])

    @property
    def backlog(self) -> int:
        return len(self._orders)

    def cpu_seconds(self) -> float:
        with suppress(psutil.Error):
            if self._pid:
                self._cpu_seconds = sum(psutil.Process(self._pid).cpu_times()[:2])
        return self._cpu_seconds

    async def report(self) -> Report:
        """Raises EOFError if the worker died."""
        line = b""
        while not line.endswith(b"\n"):
            try:
                part = await self._loop.sock_recv(self._control, 2**16)
            except ConnectionError:
                part = b""
            if not part:
                raise EOFError
            line += part
        return msgspec.json.decode(line, type=Report)

    def send(self, order: bytes, sock: socket.socket | None = None) -> None:
        """Takes over `sock`. Orders queue here while the worker is in a long call."""
        self._orders.append((order, sock))
        self._flush()

    def kill(self) -> None:
        raise NotImplementedError

    def close(self) -> None:
        self.kill()
        self._loop.remove_writer(self._control)
        for _, sock in self._orders:
            if sock:
                sock.close()
        self._control.close()
        self._folder.remove()

    def _start(self, settings: Settings, incarnation: str, fds: list[int]) -> None:
        raise NotImplementedError

    def _flush(self) -> None:
        self._loop.remove_writer(self._control)
        while self._orders:
            order, sock = self._orders[0]
            try:
                socket.send_fds(self._control, [order], [sock.fileno()] if sock else [])
            except BlockingIOError:
                self._loop.add_writer(self._control, self._flush)
                return
            except OSError:
                pass  # The worker is dead. The client sees its connection close, and asks why.
            self._orders.popleft()
            if sock:
                sock.close()


class SpawnedWorker(WorkerProcess):
    def kill(self) -> None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._worker.pid, signal.SIGKILL)
        processes.kill_descendants(os.getpid())

    def close(self) -> None:
        super().close()
        assert self._guard.stdin is not None
        self._guard.stdin.close()

    def _start(self, settings: Settings, incarnation: str, fds: list[int]) -> None:
        # The hash seed orders sets of strings, which must not differ from shard to shard.
        environ = {"PYTHONHASHSEED": "0", "PYTHONUNBUFFERED": "1", **os.environ}
        environ = {name: value for name, value in environ.items() if name not in SECRETS}
        # Python's own folder goes last, so that programs from the env's requirements are found.
        environ["PATH"] = os.pathsep.join([*os.get_exec_path(), os.path.dirname(sys.executable)])
        self._loop.add_signal_handler(signal.SIGCHLD, self._reap)
        self._worker = subprocess.Popen(
            [sys.executable, "-m", "envpod.worker", incarnation, *map(str, fds)],
            stdin=subprocess.PIPE,
            pass_fds=[*fds, *settings.inherited_fds],
            env=environ | {processes.MARK: incarnation},
            process_group=0,
        )
        self._pid = self._worker.pid
        sweep = sys.executable, "-P", processes.__file__, str(self._pid), incarnation
        self._guard = subprocess.Popen(
            ["/bin/sh", "-c", _GUARD, *sweep, settings.folder or ""],
            stdin=subprocess.PIPE,
            process_group=self._pid,
        )
        assert self._worker.stdin is not None
        with suppress(BrokenPipeError), self._worker.stdin as stdin:
            stdin.write(msgspec.msgpack.encode(settings))

    def _reap(self) -> None:
        with suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                code = os.waitstatus_to_exitcode(ended[1])
                if ended[0] == self._worker.pid:
                    self._worker.returncode = code
                    self.exited.set_result(code)


class ForkedWorker(WorkerProcess):
    """A fork of the trainer, and so no child of ours. `template.py` has the other side."""

    def kill(self) -> None:
        with suppress(OSError):
            self._monitor.shutdown(socket.SHUT_WR)

    def close(self) -> None:
        self.kill()
        self._loop.remove_reader(self._monitor)
        with self._monitor, suppress(OSError):
            # The monitor hangs up once nothing of the worker is left.
            while self._monitor.recv(64):
                pass
        super().close()

    def _start(self, settings: Settings, incarnation: str, fds: list[int]) -> None:
        assert settings.template_fd is not None
        self._monitor, theirs = socket.socketpair()
        self._said = b""
        with suppress(OSError):  # The monitor's socket then ends too, as at the worker's death.
            with theirs, socket.socket(fileno=os.dup(settings.template_fd)) as template:
                socket.send_fds(template, [b"w"], [theirs.fileno(), *fds])
            self._monitor.sendall(
                msgspec.json.encode([incarnation, msgspec.msgpack.encode(settings)])
            )
            self._monitor.sendall(b"\n")
        self._loop.add_reader(self._monitor, self._listen)

    def _listen(self) -> None:
        """The monitor sends the worker's pid, and later its exit code."""
        part = b""
        with suppress(OSError):
            part = self._monitor.recv(64)
        self._said += part
        numbers = [*map(int, self._said.split())]
        if numbers:
            self._pid = numbers[0]
        if not part:
            self._loop.remove_reader(self._monitor)
            self.exited.set_result(numbers[1] if len(numbers) > 1 else -signal.SIGKILL)
