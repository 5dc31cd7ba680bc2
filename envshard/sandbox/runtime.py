"""The interface between a sandbox and the runtime that runs it."""

import socket
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import IO, NamedTuple, Protocol

from envshard.sandbox.inside.messages import Contents, Exceeded, Finished, Item, Order, Stream


class Status(NamedTuple):
    ctime_ns: int
    mtime_ns: int
    device: int
    inode: int
    size: int


class Change(NamedTuple):
    path: bytes  # It begins with root, shm or kept.
    item: Item | None = None  # None if the path was removed.
    inode: int = 0  # Set only for a file with several hard links.


class Background(NamedTuple):
    tops: dict[int, str]  # The names of the first process's children, by pid.
    names: list[str]


class Files(Protocol):
    """A sandbox's files, reached as root without its programs. Each method may raise OSError."""

    def put(self, stream: Stream, user: str = "", is_exact: bool = False) -> None: ...

    def write(self, path: bytes, data: bytes, user: str) -> None: ...

    def get(self, path: bytes) -> Iterator[tuple[Item, Contents]]: ...

    def open(self, *paths: bytes) -> tuple[bytes, IO[bytes]]:
        """Opens the first of the paths that exists, and returns that path too."""

    def stat(self, paths: list[bytes]) -> list[Status | None]: ...


class Tests(Files, Protocol):
    """The sandbox's files, with a /tests and a /logs/verifier that no command can reach."""

    def run(self, order: Order, program: IO[bytes] | None) -> Finished: ...


class Listener(Protocol):
    def accept(self) -> tuple[socket.socket, object]: ...

    def shutdown(self, how: int, /) -> None: ...

    def close(self) -> None: ...


class Runtime(Protocol):
    """Only `interrupt`, `address_of` and `connect` may be called during another call."""

    @property
    def files(self) -> Files: ...

    def run(self, order: Order) -> Finished: ...

    def before_writing(self) -> None: ...

    def after_writing(self, is_own: bool = False) -> tuple[Exceeded | None, bool]:
        """The limit that the writes passed, if any, and whether the shard's disk was full."""

    def untouched(self) -> AbstractContextManager[Files]: ...

    def for_tests(self) -> AbstractContextManager[Tests]: ...

    def changes(self) -> list[Change]:
        """The paths that have changed since the last call."""

    def open_changed(self, path: bytes) -> IO[bytes]: ...

    def keep(self, path: bytes, data: bytes) -> None:
        """Writes a file that no command can see. `path` begins with `kept/`."""

    def background(self) -> Background: ...

    def catch_up(self, names: list[str], seconds: float) -> None: ...

    def end(self, spared: list[int]) -> None: ...

    def interrupt(self) -> None: ...

    def listen(self, port: int) -> Listener: ...

    def address_of(self, host: str) -> str: ...

    def connect(self, address: str, port: int, seconds: float) -> socket.socket | None:
        """Connects within the sandbox's own network. None if that fails."""

    def close(self) -> None: ...
