"""Starts this process's warden, and gives it jobs."""

import os
import select
import socket
import subprocess
import sys
import threading
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

from envshard.errors import SandboxError
from envshard.sandbox import inside, site
from envshard.sandbox.inside import messages
from envshard.sandbox.inside.messages import Contents, Item, Stream, WithFds

_HINTS = {
    "overlay": "it needs Linux 5.11, and a TMPDIR that is not itself on an overlay or on NFS",
    "space left": "free some of its disk, or raise the sysctl user.max_user_namespaces",
    "": "allow user namespaces and mounts, as docs/sandboxes.md says for Ubuntu, Docker and pods",
}


class WardenProcess(subprocess.Popen[bytes]):
    """No snapshot needs to hold it, unlike another child of an env."""


class Warden:
    def __init__(self) -> None:
        if sys.platform != "linux":
            raise SandboxError("a sandbox needs Linux")
        self._control, theirs = socket.socketpair()
        with theirs:
            self._process = WardenProcess(
                [sys.executable, "-I", "-S", str(Path(inside.__file__).with_name("__main__.py"))],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                env={k: v for k, v in os.environ.items() if k in ("PATH", "LD_LIBRARY_PATH")},
                cwd="/",
                start_new_session=True,
            )
        self._sending = threading.Lock()
        weakref.finalize(self, _end, self._control, self._process, os.getpid())
        try:
            self.why_no_range: str = await_result(self._control).value
        except OSError as error:
            raise explain(error) from None

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    def start(self, job: tuple[Any, ...], fds: Sequence[int] = ()) -> socket.socket:
        """Returns the socket on which it answers."""
        ours, theirs = socket.socketpair()
        with theirs, self._sending, suppress(ConnectionError):
            messages.send(self._control, job, [theirs.fileno(), *fds])
        return ours

    def do(self, job: tuple[Any, ...], fds: Sequence[int] = ()) -> WithFds:
        with self.start(job, fds) as sock:
            return await_result(sock)

    def feed(self, job: tuple[Any, ...], fds: Sequence[int], stream: Stream) -> None:
        with self._piped(job, fds, "wb") as pipe, suppress(BrokenPipeError), pipe:
            messages.write_stream(pipe, _in_time(stream))

    def drain(self, job: tuple[Any, ...], fds: Sequence[int]) -> Iterator[tuple[Item, Contents]]:
        with self._piped(job, fds, "rb") as pipe, suppress(EOFError), pipe:
            yield from _in_time(messages.read_stream(pipe))

    @contextmanager
    def _piped(self, job: tuple[Any, ...], fds: Sequence[int], mode: str) -> Iterator[Any]:
        ours, theirs = os.pipe() if mode == "rb" else reversed(os.pipe())
        sock = self.start(job, [*fds, theirs])
        os.close(theirs)
        with sock:
            try:
                yield open(ours, mode)  # noqa: SIM115 (the caller closes it, before the answer)
            except BaseException:
                sock.recv(1)  # The job must be over before its folder is removed.
                raise
            await_result(sock)


def current() -> Warden:
    """A fork of the holder gets one of its own."""
    lock, wardens = _of(os.getpid())
    with lock:
        if not (wardens and wardens[-1].is_alive):
            wardens[:] = [Warden()]
        return wardens[-1]


def require_range(what: str) -> None:
    if why := current().why_no_range:
        raise SandboxError(
            f"{what} needs a range of user ids, and this machine gives none ({why}); install "
            "newuidmap, as with apt install uidmap, and grant a range with usermod --add-subuids "
            "100000-165535 --add-subgids 100000-165535 USER. In a pod, set spec.sandbox.images."
        )


def await_result(sock: socket.socket, is_timed: bool = True) -> WithFds:
    events = select.poll()
    events.register(sock, select.POLLIN)
    while not events.poll(100):
        if is_timed:
            site.current.extend_deadline()
    try:
        return messages.result(sock)
    except (EOFError, ConnectionResetError):
        raise SandboxError("the process that keeps its sandbox has been ended") from None


def explain(error: OSError) -> SandboxError:
    hint = next(hint for sign, hint in _HINTS.items() if sign in str(error))
    return SandboxError(f"this machine cannot make a sandbox ({error}); {hint}")


def make_own(folder: Path) -> Path:
    """Closed to others, since set-id programs lie in it. And of our group, which is mapped."""
    folder.mkdir(parents=True, exist_ok=True)
    os.chown(folder, -1, os.getegid())
    folder.chmod(0o700)
    return folder


def _end(control: socket.socket, process: WardenProcess, holder: int) -> None:
    if os.getpid() == holder:
        control.shutdown(socket.SHUT_WR)  # A fork may have it open too.
        process.wait()
    control.close()


@cache
def _of(pid: int) -> tuple[threading.Lock, list[Warden]]:
    return threading.Lock(), []


def _in_time(stream: Stream) -> Iterator[tuple[Item, Contents]]:
    for each in stream:
        site.current.extend_deadline()
        yield each
