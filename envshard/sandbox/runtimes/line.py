"""The holder's end of the two pipes to the relay in gVisor."""

import fcntl
import io
import itertools
import socket
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from typing import IO, Any

from envshard.errors import SandboxError
from envshard.sandbox import site
from envshard.sandbox.inside import messages
from envshard.sandbox.inside.messages import Outcome, WithFds
from envshard.sandbox.runtimes.jobs import ENDED, Job, Jobs

_PIECE_BYTES = 2**18


class Line(Jobs):
    """Any thread may use it. Once gVisor has ended, each call that needs an answer raises."""

    def __init__(self, requests: int, answers: int) -> None:
        for fd in (requests, answers):
            with suppress(PermissionError):  # This user has too many large pipes.
                fcntl.fcntl(fd, fcntl.F_SETPIPE_SZ, _PIECE_BYTES)
        self._requests, self._sending = open(requests, "wb"), threading.RLock()  # noqa: SIM115
        self._numbers = itertools.count(1)
        self._unanswered: dict[int, Future[Outcome]] = {}
        # By descriptor. A pending receive is kept, since the wait for it may be interrupted.
        self._receiving: dict[int, Future[Outcome]] = {}
        self._reader = threading.Thread(target=self._read, args=(answers,), daemon=True)
        self._reader.start()

    def call(self, *request: Any, seconds: float | None = None) -> Any:
        return messages.value_of(self._ask(*request).result(seconds))

    def tell(self, *request: Any) -> None:
        with suppress(SandboxError):
            self._write(0, *request)

    @contextmanager
    def held(self) -> Iterator[None]:
        """Keeps both pipes empty during the block, so that a checkpoint cuts no message."""
        with self._sending:
            try:
                self.call("hold")
                yield
            finally:
                self.tell("go_on")

    def await_end(self) -> None:
        # The garbage collector may close the sandbox from any thread, even the reader.
        if threading.current_thread() is not self._reader:
            self._reader.join()

    def submit(self, job: Job, fds: Sequence[int]) -> None:
        self.tell("start", job, [*fds])

    def pair(self) -> Sequence[int]:
        return [*self.call("pair")]

    def pipe(self, is_read: bool) -> Sequence[int]:
        return [*self.call("pipe", is_read)]

    def close(self, fd: int) -> None:
        self._receiving.pop(fd, None)
        self.tell("close", fd)

    def open(self, fd: int, mode: str) -> IO[bytes]:
        if mode == "rb":
            return io.BufferedReader(_File(self, fd), _PIECE_BYTES)
        return io.BufferedWriter(_File(self, fd), _PIECE_BYTES)

    def send(self, fd: int, request: Any, fds: Sequence[int] = ()) -> None:
        self.tell("send", fd, request, [*fds])

    def result(self, fd: int, is_timed: bool = True) -> WithFds:
        if fd not in self._receiving:
            self._receiving[fd] = self._ask("receive", fd)
        while not wait([self._receiving[fd]], 0.1).done:
            if is_timed:
                site.current.extend_deadline()
        if (received := messages.value_of(self._receiving.pop(fd).result())) is None:
            raise SandboxError(ENDED)
        return WithFds(messages.value_of(received[0]), received[1])

    def listener(self, fd: int) -> "_Listener":
        return _Listener(self, fd)

    def connect(self, fd: int, address: str, port: int, seconds: float) -> socket.socket | None:
        with suppress(TimeoutError):
            has_begun = self.call("connect", fd, address, port)
            if has_begun and self.call("connected", fd, seconds=seconds):
                return _joined_to(self, fd)
        self.close(fd)
        return None

    def _ask(self, *request: Any) -> Future[Outcome]:
        self._unanswered[number := next(self._numbers)] = answer = Future[Outcome]()
        self._write(number, *request)
        return answer

    def _write(self, *message: Any) -> None:
        frame = messages.framed(message)
        try:
            with self._sending:
                self._requests.write(frame)
                self._requests.flush()
        except (BrokenPipeError, ValueError):
            raise SandboxError(ENDED) from None

    def _read(self, fd: int) -> None:
        with open(fd, "rb") as answers, suppress(EOFError):
            while True:
                number, outcome = messages.read_framed(answers.read)
                self._unanswered.pop(number).set_result(outcome)
        self._fail_all()  # Before taking the lock, since a thread in `held` may await an answer.
        with self._sending, suppress(BrokenPipeError):
            self._requests.close()
        self._fail_all()

    def _fail_all(self) -> None:
        while self._unanswered:
            self._unanswered.popitem()[1].set_exception(SandboxError(ENDED))


class _File(io.RawIOBase):
    def __init__(self, line: Line, fd: int) -> None:
        self._line, self._fd = line, fd

    def fileno(self) -> int:
        return self._fd

    def readable(self) -> bool:
        return True

    def writable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        raise io.UnsupportedOperation  # A buffered file asks when made, and accepts this.

    def seek(self, at: int, whence: int = 0) -> int:
        return int(self._line.call("seek", self._fd, at, whence))

    def readinto(self, buffer: Any) -> int:
        data = self._line.call("read", self._fd, min(len(buffer), 4 * _PIECE_BYTES))
        buffer[: len(data)] = data
        return len(data)

    def write(self, data: Any) -> int:
        return int(self._line.call("write", self._fd, bytes(data[:_PIECE_BYTES])))

    def close(self) -> None:
        if not self.closed:
            self._line.close(self._fd)
        super().close()


class _Listener:
    """A listening socket in the guest. It ends with its sandbox, so there is nothing to close."""

    def __init__(self, line: Line, fd: int) -> None:
        self._line, self._fd = line, fd

    def accept(self) -> tuple[socket.socket, None]:
        return _joined_to(self._line, self._line.call("accept", self._fd)), None

    def shutdown(self, how: int) -> None:
        pass

    def close(self) -> None:
        pass


def _joined_to(line: Line, fd: int) -> socket.socket:
    """A local socket, which two threads relay to and from the guest's socket `fd`."""
    ours, theirs = socket.socketpair()

    def outwards() -> None:
        with suppress(OSError, SandboxError):
            while data := line.call("read", fd, _PIECE_BYTES):
                ours.sendall(data)
        with suppress(OSError):
            ours.shutdown(socket.SHUT_WR)

    def inwards() -> None:
        (other_way := threading.Thread(target=outwards, daemon=True)).start()
        with ours:
            try:
                while data := ours.recv(_PIECE_BYTES):
                    while data:
                        data = data[line.call("write", fd, data) :]
                line.call("shut_down", fd)
            except (OSError, SandboxError):
                ours.shutdown(socket.SHUT_RDWR)
                line.tell("shut_down", fd)
            other_way.join()
        line.close(fd)

    threading.Thread(target=inwards, daemon=True).start()
    return theirs
