"""Starts this process's fork servers, and gives them jobs."""

import os
import select
import socket
import subprocess
import sys
import threading
import weakref
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import IO, Any

from envshard.errors import SandboxError
from envshard.sandbox import site
from envshard.sandbox.inside import messages
from envshard.sandbox.inside.messages import WithFds
from envshard.sandbox.runtimes.jobs import ENDED, Job, Jobs

_HINTS = {
    "overlay": "it needs Linux 5.11, and a TMPDIR that is not itself on an overlay or on NFS",
    "space left": "free some of its disk, or raise the sysctl user.max_user_namespaces",
    "": "allow user namespaces and mounts, as docs/sandboxes.md says for Ubuntu, Docker and pods",
}


class ForkServerProcess(subprocess.Popen[bytes]):
    """Has its own class so that a worker can tell it from an env's child, which bars a snapshot."""


class ForkServer(Jobs):
    def __init__(self, runtime: str) -> None:
        if sys.platform != "linux":
            raise SandboxError("a sandbox needs Linux")
        self._control, theirs = socket.socketpair()
        program = Path(__file__).with_name("start.py")
        with theirs:
            self._process = ForkServerProcess(
                [sys.executable, "-I", "-S", str(program), runtime],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                env={k: v for k, v in os.environ.items() if k in ("PATH", "LD_LIBRARY_PATH")},
                cwd="/",
                start_new_session=True,
            )
        self._sending = threading.Lock()
        weakref.finalize(self, _end, self._control, self._process, os.getpid())
        try:
            self.why_no_range: str = self.result(self._control.fileno()).value
        except OSError as error:
            raise explain(error) from None

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    def submit(self, job: Job, fds: Sequence[int]) -> None:
        with self._sending, suppress(ConnectionError):
            messages.send(self._control, job, fds)

    def pair(self) -> Sequence[int]:
        return [each.detach() for each in socket.socketpair()]

    def pipe(self, is_read: bool) -> Sequence[int]:
        return os.pipe() if is_read else os.pipe()[::-1]

    def close(self, fd: int) -> None:
        os.close(fd)

    def open(self, fd: int, mode: str) -> IO[bytes]:
        return open(fd, mode)

    def send(self, fd: int, request: Any, fds: Sequence[int] = ()) -> None:
        with messages.as_socket(fd) as sock, suppress(ConnectionError):
            messages.send(sock, request, fds)

    def result(self, fd: int, is_timed: bool = True) -> WithFds:
        events = select.poll()
        events.register(fd, select.POLLIN)
        while not events.poll(100):
            if is_timed:
                site.current.extend_deadline()
        try:
            with messages.as_socket(fd) as sock:
                return messages.result(sock)
        except (EOFError, ConnectionResetError):
            raise SandboxError(ENDED) from None

    def listener(self, fd: int) -> socket.socket:
        return socket.socket(fileno=fd)

    def connect(self, fd: int, address: str, port: int, seconds: float) -> socket.socket | None:
        (sock := socket.socket(fileno=fd)).settimeout(seconds)
        if not sock.connect_ex((address, port)):
            return sock
        sock.close()
        return None


def current(runtime: str = "native") -> ForkServer:
    """This process's fork server for the runtime. A fork of the holder starts its own."""
    lock, fork_servers = _of(os.getpid())
    with lock:
        if not (runtime in fork_servers and fork_servers[runtime].is_alive):
            fork_servers[runtime] = ForkServer(runtime)
        return fork_servers[runtime]


def require_range(what: str) -> None:
    if why := current().why_no_range:
        raise SandboxError(
            f"{what} needs a range of user ids, and this machine gives none ({why}); install "
            "newuidmap, as with apt install uidmap, and grant a range with usermod --add-subuids "
            "100000-165535 --add-subgids 100000-165535 USER. In a pod, set spec.sandbox.images."
        )


def explain(error: OSError) -> SandboxError:
    hint = next(hint for sign, hint in _HINTS.items() if sign in str(error))
    return SandboxError(f"this machine cannot make a sandbox ({error}); {hint}")


def make_own(folder: Path) -> Path:
    """Makes a folder that only we can enter, since it holds set-id programs.

    It gets our group, which the fork server's user namespace maps.
    """
    folder.mkdir(parents=True, exist_ok=True)
    os.chown(folder, -1, os.getegid())
    folder.chmod(0o700)
    return folder


def _end(control: socket.socket, process: ForkServerProcess, holder: int) -> None:
    if os.getpid() == holder:
        control.shutdown(socket.SHUT_WR)  # A fork may have it open too.
        process.wait()
    control.close()


@cache
def _of(pid: int) -> tuple[threading.Lock, dict[str, ForkServer]]:
    return threading.Lock(), {}
