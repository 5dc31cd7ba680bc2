"""gVisor's first process. It does I/O for the holder, whose requests come on stdin.

Commands, files and the proxy's connections all pass through the stdin and stdout pipes. So gVisor
has no other tie to the outside, and a copy only needs new pipes.
"""

import errno
import gc
import os
import select
import signal
import socket
import struct
import sys
from contextlib import suppress
from typing import Any

from envshard import syscalls
from envshard.sandbox.guest.first import First
from envshard.sandbox.inside import fork_server, linux, messages
from envshard.sandbox.inside.messages import GUEST_FOLDER, GUEST_IMAGE, Owners

# The requests that wait until their descriptor, which is their first argument, is ready.
_WAITING = dict.fromkeys(["read", "receive", "accept"], select.POLLIN)
_WAITING |= dict.fromkeys(["write", "connected"], select.POLLOUT)
_CLOSED = None, (errno.EBADF, "it was closed", None)


class Relay:
    """Each request has a number, which its answer repeats. A request numbered 0 gets no answer."""

    def __init__(self) -> None:
        self._waiting: dict[int, tuple[Any, ...]] = {}
        self._is_held = False

    def serve(self) -> None:
        while True:
            wanted = {0: select.POLLIN}
            for name, fd, *_ in () if self._is_held else self._waiting.values():
                wanted[fd] = wanted.get(fd, 0) | _WAITING[name]
            events = select.poll()
            for fd, kinds in wanted.items():
                events.register(fd, kinds)
            ready = dict(events.poll())
            for number, (name, fd, *rest) in [*self._waiting.items()]:
                if ready.get(fd, 0) & (_WAITING[name] | select.POLLHUP | select.POLLERR):
                    del self._waiting[number]
                    self._answer(number, name, fd, *rest)
            if 0 in ready:
                self._take(*messages.read_framed(_read_input))

    def hold(self) -> None:
        """Writes nothing more until the next request, so that no answer is saved in part."""
        self._is_held = True

    def go_on(self) -> None:
        pass

    def keep_only(self, kept: list[int]) -> None:
        """Closes all other descriptors, in a copy.

        The proxy's connections are reset, so that no cut-off download looks complete.
        """
        self._waiting.clear()
        for fd in {*map(int, os.listdir("/proc/self/fd"))}.difference([0, 1, 2, *kept]):
            with suppress(OSError), messages.as_socket(fd) as sock:
                sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            with suppress(OSError):
                os.close(fd)

    def give_owners(self, owners: Owners) -> None:
        """Sets owners in a layer over the image, which a user with no range of ids unpacked."""
        linux.mount("tmpfs", GUEST_FOLDER, "tmpfs", 0, "mode=755")
        layers = f"lowerdir={GUEST_IMAGE},upperdir={GUEST_FOLDER}"
        linux.mount("overlay", GUEST_IMAGE, "overlay", 0, layers)
        for path, owner in owners.items():
            with suppress(OSError):  # A later layer has removed it.
                if os.path.realpath(place := os.fsencode(GUEST_IMAGE) + path) == place:
                    mode = os.lstat(place).st_mode
                    os.chown(place, *owner)
                    os.chmod(place, mode)  # chown clears the set-id bits.

    def start(self, job: tuple[Any, ...], fds: list[int]) -> None:
        if not os.fork():
            fork_server.reset_signals()
            for number in (0, 1):
                os.dup2(os.open(os.devnull, os.O_RDWR), number)
            if job[0] == "first":
                syscalls.call("unshare", linux.NEW_PIDS)
                if os.fork():
                    os._exit(0)
            fork_server.work(job, fds, First)

    def pair(self) -> list[int]:
        return [each.detach() for each in socket.socketpair()]

    def pipe(self, is_read: bool) -> list[int]:
        ours, theirs = os.pipe() if is_read else reversed(os.pipe())
        os.set_blocking(ours, False)
        return [ours, theirs]

    def close(self, fd: int) -> None:
        for number in [number for number, request in self._waiting.items() if request[1] == fd]:
            del self._waiting[number]
            _write_output((number, _CLOSED))
        os.close(fd)

    def send(self, fd: int, message: Any, fds: list[int]) -> None:
        with messages.as_socket(fd) as sock:
            messages.send(sock, message, fds)

    def receive(self, fd: int) -> tuple[Any, list[int]] | None:
        with messages.as_socket(fd) as sock, suppress(EOFError, ConnectionResetError):
            return messages.receive(sock)
        return None

    def read(self, fd: int, size: int) -> bytes:
        return os.read(fd, size)

    def write(self, fd: int, data: bytes) -> int:
        with suppress(BlockingIOError):
            return os.write(fd, data)
        return 0

    def seek(self, fd: int, at: int, whence: int) -> int:
        return os.lseek(fd, at, whence)

    def accept(self, fd: int) -> int:
        with messages.as_socket(fd) as sock:
            os.set_blocking(accepted := sock.accept()[0].detach(), False)
        return accepted

    def connect(self, fd: int, address: str, port: int) -> bool:
        os.set_blocking(fd, False)
        with messages.as_socket(fd) as sock:
            return sock.connect_ex((address, port)) in (0, errno.EINPROGRESS)

    def connected(self, fd: int) -> bool:
        with messages.as_socket(fd) as sock:
            return not sock.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)

    def shut_down(self, fd: int) -> None:
        with messages.as_socket(fd) as sock:
            sock.shutdown(socket.SHUT_WR)

    def _take(self, number: int, name: str, *arguments: Any) -> None:
        self._is_held = False
        if name in _WAITING:
            self._waiting[number] = name, *arguments
        else:
            self._answer(number, name, *arguments)

    def _answer(self, number: int, name: str, *arguments: Any) -> None:
        outcome, _ = messages.attempt(getattr(self, name), *arguments)
        if number:
            _write_output((number, outcome))


def main() -> None:
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    os.umask(0o022)
    sys.meta_path.clear()
    gc.freeze()
    with suppress(EOFError):
        Relay().serve()
    os._exit(0)


def _read_input(size: int) -> bytes:
    data = bytearray()
    while len(data) < size and (more := os.read(0, size - len(data))):
        data += more
    return bytes(data)


def _write_output(message: Any) -> None:
    unsent = memoryview(messages.framed(message))
    while unsent:
        unsent = unsent[os.write(1, unsent) :]
