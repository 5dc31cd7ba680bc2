"""A `Runtime` that works by requests to the sandbox's first process, and by jobs."""

import socket
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import IO, Any

from envshard.errors import SandboxError
from envshard.sandbox.inside.messages import (
    Contents,
    Exceeded,
    Finished,
    Item,
    Layout,
    Order,
    Stream,
    WithFds,
)
from envshard.sandbox.runtime import Background, Change, Listener, Status
from envshard.sandbox.runtimes import fork_server
from envshard.sandbox.runtimes.jobs import ENDED, Jobs


class View:
    """The files as one mount namespace has them."""

    def __init__(self, jail: "Jail", mounts: int) -> None:
        self._jail, self._jobs, self.mounts = jail, jail.jobs, mounts
        self._fds = mounts, jail.users

    def put(self, stream: Stream, user: str = "", is_exact: bool = False) -> None:
        self._jobs.feed(("put", user, is_exact), self._fds, stream)

    def write(self, path: bytes, data: bytes, user: str) -> None:
        self._jobs.feed(("write", user), self._fds, [(Item(path, 0), [data])])

    def get(self, path: bytes) -> Iterator[tuple[Item, Contents]]:
        return self._jobs.drain(("get", path), self._fds)

    def open(self, *paths: bytes) -> tuple[bytes, IO[bytes]]:
        path, (fd,) = self._jobs.do(("open", paths), self._fds)
        return path, self._jobs.open(fd, "rb")

    def stat(self, paths: list[bytes]) -> list[Status | None]:
        return [each and Status(*each) for each in self._jobs.do(("stat", paths), self._fds).value]

    def run(self, order: Order, program: IO[bytes] | None) -> Finished:
        return self._jail.run(order, [self.mounts, *([program.fileno()] if program else [])])


class Jail:
    def __init__(self, jobs: Jobs, layout: Layout, fds: Sequence[int] = ()) -> None:
        """`fds` is given if the first process is already running."""
        self.jobs, self._layout, self._aside_lock = jobs, layout, threading.Lock()
        self.fds = [*(fds or self._start())]
        self._main, self._aside, mounts, self.users = self.fds[:4]
        self.files = View(self, mounts)

    def run(self, order: Order, of_tests: Sequence[int] = ()) -> Finished:
        is_timed = order.timeout is not None
        try:
            return Finished(*self._ask("run", tuple(order), fds=of_tests, is_timed=is_timed).value)
        except OSError as error:
            raise SandboxError(f"this machine cannot start a command: {error}") from None

    def before_writing(self) -> None:
        self._ask("before_writing")

    def after_writing(self, is_own: bool = False) -> tuple[Exceeded | None, bool]:
        exceeded, was_full = self._ask("after_writing", is_own).value
        return exceeded, was_full

    @contextmanager
    def untouched(self) -> Iterator[View]:
        with self._view(self.jobs.do(("untouched", tuple(self._layout)))) as view:
            yield view

    @contextmanager
    def for_tests(self) -> Iterator[View]:
        size, mounts = max(self._layout.memory, self._layout.disk), [self.files.mounts]
        try:
            with self._view(self.jobs.do(("for tests", size), mounts)) as view:
                yield view
        finally:
            self.jobs.do(("after tests",), mounts)

    def changes(self) -> list[Change]:
        found = self._ask("changes").value
        return [
            Change(path, Item(*rest[0]), rest[1]) if rest else Change(path) for path, *rest in found
        ]

    def open_changed(self, path: bytes) -> IO[bytes]:
        return self.jobs.open(self._ask("open", path).fds[0], "rb")

    def keep(self, path: bytes, data: bytes) -> None:
        self._ask("keep", path, data)

    def background(self) -> Background:
        return Background(*self._ask("background").value)

    def catch_up(self, names: list[str], seconds: float) -> None:
        self._ask("catch_up", names, seconds)

    def end(self, spared: list[int]) -> None:
        self._ask("end", spared)

    def interrupt(self) -> None:
        with suppress(OSError, SandboxError):
            self._ask_aside("end", [])

    def listen(self, port: int) -> Listener:
        return self.jobs.listener(self._ask("listen", port).fds[0])

    def address_of(self, host: str) -> str:
        return str(self._ask_aside("address_of", host).value)

    def connect(self, address: str, port: int, seconds: float) -> socket.socket | None:
        (fd,) = self._ask_aside("new_socket", address).fds
        return self.jobs.connect(fd, address, port, seconds)

    def close(self) -> None:
        """All commands have ended when this returns. The fork server then removes the files."""
        for fd in (self.files.mounts, self.users):
            self.jobs.close(fd)
        with suppress(OSError, SandboxError):
            self._ask_aside("close")
        with self._aside_lock:  # The proxy may still ask, and must not get a reused descriptor.
            self.jobs.close(self._main)
            self.jobs.close(self._aside)
            self._aside = -1

    def _start(self) -> list[int]:
        self._aside, theirs = self.jobs.pair()
        self._main = self.jobs.start(("first", self._layout.folder), [theirs])
        self.jobs.close(theirs)
        try:
            return [self._main, self._aside, *self._ask("start", tuple(self._layout)).fds]
        except BaseException as error:
            self.jobs.close(self._main)
            self.jobs.close(self._aside)
            raise fork_server.explain(error) if isinstance(error, OSError) else error from None

    @contextmanager
    def _view(self, made: WithFds) -> Iterator[View]:
        try:
            yield View(self, made.fds[0])
        finally:
            self.jobs.close(made.fds[0])

    def _ask(self, *request: Any, fds: Sequence[int] = (), is_timed: bool = True) -> WithFds:
        self.jobs.send(self._main, request, fds)
        try:
            return self.jobs.result(self._main, is_timed)
        except KeyboardInterrupt:  # The next request must not get this one's answer.
            self.interrupt()
            with suppress(OSError, SandboxError):
                self.jobs.result(self._main)
            raise

    def _ask_aside(self, *request: Any) -> WithFds:
        with self._aside_lock:
            if self._aside < 0:
                raise SandboxError(ENDED)
            self.jobs.send(self._aside, request)
            return self.jobs.result(self._aside, is_timed=False)
