"""Sends jobs to a process that forks for each: a fork server, or the relay in gVisor."""

import socket
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import IO, Any

from envshard.errors import SandboxError
from envshard.sandbox import site
from envshard.sandbox.inside import messages
from envshard.sandbox.inside.messages import Contents, Item, Stream, WithFds
from envshard.sandbox.runtime import Listener

ENDED = "the process that keeps its sandbox has been ended"

Job = tuple[Any, ...]


class Jobs(ABC):
    """With a fork server, each descriptor is this process's. With gVisor, each is the relay's."""

    def start(self, job: Job, fds: Sequence[int] = ()) -> int:
        """Returns the socket on which the job answers."""
        ours, theirs = self.pair()
        try:
            self.submit(job, [theirs, *fds])
        finally:
            self.close(theirs)
        return ours

    def do(self, job: Job, fds: Sequence[int] = ()) -> WithFds:
        answers = self.start(job, fds)
        try:
            return self.result(answers)
        finally:
            self.close(answers)

    def feed(self, job: Job, fds: Sequence[int], stream: Stream) -> None:
        with self._piped(job, fds, "wb") as pipe, suppress(BrokenPipeError), pipe:
            messages.write_stream(pipe, _in_time(stream))

    def drain(self, job: Job, fds: Sequence[int]) -> Iterator[tuple[Item, Contents]]:
        with self._piped(job, fds, "rb") as pipe, suppress(EOFError), pipe:
            yield from _in_time(messages.read_stream(pipe))

    @abstractmethod
    def submit(self, job: Job, fds: Sequence[int]) -> None: ...

    @abstractmethod
    def pair(self) -> Sequence[int]: ...

    @abstractmethod
    def pipe(self, is_read: bool) -> Sequence[int]:
        """Returns our end and the job's end. `is_read` says that we read."""

    @abstractmethod
    def close(self, fd: int) -> None: ...

    @abstractmethod
    def open(self, fd: int, mode: str) -> IO[bytes]: ...

    @abstractmethod
    def send(self, fd: int, request: Any, fds: Sequence[int] = ()) -> None: ...

    @abstractmethod
    def result(self, fd: int, is_timed: bool = True) -> WithFds:
        """`is_timed` says that the job has a time limit, so the step timeout is held off."""

    @abstractmethod
    def listener(self, fd: int) -> Listener: ...

    @abstractmethod
    def connect(self, fd: int, address: str, port: int, seconds: float) -> socket.socket | None: ...

    @contextmanager
    def _piped(self, job: Job, fds: Sequence[int], mode: str) -> Iterator[IO[bytes]]:
        ours, theirs = self.pipe(is_read=mode == "rb")
        answers = self.start(job, [*fds, theirs])
        self.close(theirs)
        try:
            yield self.open(ours, mode)  # The caller closes it, before the answer.
        except BaseException:
            with suppress(OSError, SandboxError):  # The job must end before its folder is removed.
                self.result(answers)
            raise
        else:
            self.result(answers)
        finally:
            self.close(answers)


def _in_time(stream: Stream) -> Iterator[tuple[Item, Contents]]:
    for each in stream:
        site.current.extend_deadline()
        yield each
