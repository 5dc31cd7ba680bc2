"""The `Runtime` that is made of namespaces."""

import os
import socket
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import IO, Any

from envshard.errors import SandboxError
from envshard.sandbox.inside import messages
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
from envshard.sandbox.native import warden
from envshard.sandbox.runtime import Background, Change, Status


class View:
    """The files as one mount namespace has them."""

    def __init__(self, jail: "Jail", mounts: int) -> None:
        self._jail, self._warden, self.mounts = jail, jail.warden, mounts
        self._fds = mounts, jail.users

    def put(self, stream: Stream, user: str = "", is_exact: bool = False) -> None:
        self._warden.feed(("put", user, is_exact), self._fds, stream)

    def write(self, path: bytes, data: bytes, user: str) -> None:
        self._warden.feed(("write", user), self._fds, [(Item(path, 0), [data])])

    def get(self, path: bytes) -> Iterator[tuple[Item, Contents]]:
        return self._warden.drain(("get", path), self._fds)

    def open(self, *paths: bytes) -> tuple[bytes, IO[bytes]]:
        path, (fd,) = self._warden.do(("open", paths), self._fds)
        return path, open(fd, "rb")

    def stat(self, paths: list[bytes]) -> list[Status | None]:
        return [
            each and Status(*each) for each in self._warden.do(("stat", paths), self._fds).value
        ]

    def run(self, order: Order, program: IO[bytes] | None) -> Finished:
        return self._jail.run(order, [self.mounts, *([program.fileno()] if program else [])])


class Jail:
    def __init__(self, layout: Layout) -> None:
        self.warden, self._layout = warden.current(), layout
        self._aside, theirs = socket.socketpair()
        self._aside_lock = threading.Lock()
        with theirs:
            self._main = self.warden.start(("first", layout.folder), [theirs.fileno()])
        try:
            mounts, self.users = self._ask("start", tuple(layout)).fds
        except BaseException as error:
            self._main.close()
            self._aside.close()
            raise warden.explain(error) if isinstance(error, OSError) else error from None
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
        with self._view(self.warden.do(("untouched", tuple(self._layout)))) as view:
            yield view

    @contextmanager
    def for_tests(self) -> Iterator[View]:
        size, mounts = max(self._layout.memory, self._layout.disk), [self.files.mounts]
        try:
            with self._view(self.warden.do(("for tests", size), mounts)) as view:
                yield view
        finally:
            self.warden.do(("after tests",), mounts)

    def changes(self) -> list[Change]:
        found = self._ask("changes").value
        return [
            Change(path, Item(*rest[0]), rest[1]) if rest else Change(path) for path, *rest in found
        ]

    def open_changed(self, path: bytes) -> IO[bytes]:
        return open(self._ask("open", path).fds[0], "rb", buffering=0)

    def background(self) -> Background:
        return Background(*self._ask("background").value)

    def catch_up(self, names: list[str], seconds: float) -> None:
        self._ask("catch_up", names, seconds)

    def end(self, spared: list[int]) -> None:
        self._ask("end", spared)

    def interrupt(self) -> None:
        with suppress(OSError, SandboxError):
            self._ask_aside("end", [])

    def listen(self, port: int) -> socket.socket:
        return socket.socket(fileno=self._ask("listen", port).fds[0])

    def own_socket(self, host: str) -> tuple[str, socket.socket]:
        address, (fd,) = self._ask_aside("own_socket", host)
        return address, socket.socket(fileno=fd)

    def close(self) -> None:
        """Its commands are gone when this returns. The warden then removes its files."""
        for fd in (self.files.mounts, self.users):
            os.close(fd)
        with self._main, self._aside, suppress(OSError, SandboxError):
            self._ask_aside("close")

    @contextmanager
    def _view(self, made: WithFds) -> Iterator[View]:
        try:
            yield View(self, made.fds[0])
        finally:
            os.close(made.fds[0])

    def _ask(self, *request: Any, fds: Sequence[int] = (), is_timed: bool = True) -> WithFds:
        with suppress(ConnectionError):
            messages.send(self._main, request, fds)
        try:
            return warden.await_result(self._main, is_timed)
        except KeyboardInterrupt:  # The next request must not get this one's answer.
            self.interrupt()
            with suppress(OSError, SandboxError):
                warden.await_result(self._main)
            raise

    def _ask_aside(self, *request: Any) -> WithFds:
        with self._aside_lock:
            messages.send(self._aside, request)
            return warden.await_result(self._aside, is_timed=False)
