"""What a sandbox's holder and its helpers send each other. Both run the same Python.

It is the only module of `inside` that the holder imports, since the others load only on Linux.
"""

import array  # noqa: F401 (`socket` may import it late, when Python's files are out of reach)
import errno
import marshal
import os
import socket
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import IO, Any, Literal, NamedTuple

Exceeded = Literal["timeout", "memory", "disk", "processes"]

OPAQUE = "user.overlay.opaque"
"""The attribute by which a folder hides its contents in the lower layers.

A character device hides a single name.
"""

FIXED_TIME = 1_577_836_800 * 10**9  # The default mtime, fixed so that a replay agrees.
IDLE = "sh", "-c", "sleep infinity"  # What Harbor gives an image's entrypoint to run.
DEVICES = "null", "zero", "full", "random", "urandom", "tty"
SHELLS = "/bin/bash", "/usr/bin/bash", "/usr/local/bin/bash", "/bin/sh"
TESTS, REWARDS = "/tests", "/logs/verifier"
SCRIPT = f"{TESTS}/test.sh"

CANNOT_STAND_ALONE = errno.EXDEV
"""The error of a layer that must be unpacked into the same folder as the layers below it."""

# In gVisor: the untouched sandbox, the folder for its changes, and the package `envshard`.
GUEST_IMAGE, GUEST_FOLDER, GUEST_CODE = "/.guest/image", "/.guest/changes", "/.guest/envshard"

_MOST_FDS = 4


class Layout(NamedTuple):
    """What a sandbox is made of."""

    folder: str  # Holds the files that the sandbox changes.
    layers: list[str]  # The lowest first.
    shown: list[str]  # Paths of this machine that the sandbox may read.
    hidden: list[str]  # Paths within `shown` that it may not.
    memory: int
    disk: int
    processes: int


class Order(NamedTuple):
    command: str | list[str]  # For a shell, or else a program and its arguments.
    variables: dict[str, str]
    workdir: str
    user: str
    timeout: float | None
    most_bytes: int
    is_merged: bool = False  # stderr goes to stdout.
    is_entrypoint: bool = False
    pid: int = 0  # In a replay, the pid that the command had at first.


class Finished(NamedTuple):
    exit_code: int  # Below zero for a signal.
    stdout: bytes = b""
    stderr: bytes = b""
    truncated: bool = False
    exceeded: Exceeded | None = None
    pid: int = 0
    has_background: bool = False
    background_ran: bool = False  # Whether a background process started or ran during the command.
    met_a_full_disk: bool = False


class Item(NamedTuple):
    """A file, folder or link. A stream has a file's contents after it, as bytes and holes."""

    path: bytes
    mode: int  # Includes the file type. 0 marks a deletion.
    mtime_ns: int = FIXED_TIME
    owner: tuple[int, int] | None = None
    target: bytes = b""  # Of a symbolic link.
    first: bytes = b""  # If it is a hard link: another path to the same file.
    attributes: dict[str, bytes] | None = None
    only: list[bytes] | None = None  # If given, a folder loses all other names.
    keeps_contents: bool = False
    size: int = 0


Contents = Iterable[bytes | int]
Stream = Iterable[tuple[Item, Contents]]
Owners = dict[bytes, tuple[int, int]]  # By path.
Outcome = tuple[Any, tuple[int | None, str, str | None] | None]  # A value, or an OSError's fields.


def is_kept(attribute: str) -> bool:
    """Whether to save an attribute. Not the overlay's or security labels, which are local."""
    kinds = "user.", "system.posix_acl_", "security.capability"
    return attribute.startswith(kinds) and not attribute.startswith("user.overlay.")


def write_stream(file: IO[bytes], stream: Stream) -> None:
    for item, contents in stream:
        marshal.dump(tuple(item), file)
        for piece in contents:
            marshal.dump(piece, file)
        marshal.dump(None, file)
    marshal.dump(None, file)


def read_stream(file: IO[bytes]) -> Iterator[tuple[Item, Contents]]:
    while fields := marshal.load(file):
        yield Item(*fields), (contents := iter(lambda: marshal.load(file), None))
        for _ in contents:
            pass


@contextmanager
def as_socket(fd: int) -> Iterator[socket.socket]:
    """Wraps a descriptor, and leaves it open."""
    sock = socket.socket(fileno=fd)
    try:
        yield sock
    finally:
        sock.detach()


def send(sock: socket.socket, message: Any, fds: Sequence[int] = ()) -> None:
    whole = framed(message)
    if rest := whole[socket.send_fds(sock, [whole], fds) :]:
        sock.sendall(rest)


def receive(sock: socket.socket) -> tuple[Any, list[int]]:
    """Raises EOFError once the other side is gone."""
    head, fds, _, _ = socket.recv_fds(sock, 4, _MOST_FDS)
    for fd in fds:
        os.set_inheritable(fd, False)
    body, size = bytearray(), int.from_bytes(head)
    while len(body) < size and (more := sock.recv(size - len(body))):
        body += more
    if not size or len(body) < size:
        raise EOFError
    return marshal.loads(body), fds


class WithFds(NamedTuple):
    """A result whose descriptors go to the asker."""

    value: Any
    fds: list[int]


def answer(sock: socket.socket, work: Callable[..., Any], *arguments: Any) -> bool:
    """Returns whether the work was done."""
    outcome, fds = attempt(work, *arguments)
    send(sock, outcome, fds)
    for fd in fds:
        os.close(fd)
    return not outcome[1]


def attempt(work: Callable[..., Any], *arguments: Any) -> tuple[Outcome, list[int]]:
    try:
        result = work(*arguments)
    except OSError as error:
        name = error.filename
        name = os.fsdecode(name) if isinstance(name, bytes) else name
        return (None, (error.errno, error.strerror or str(error), name)), []
    except (OverflowError, UnicodeError) as error:  # Caused by a bad value in the sandbox's files.
        return (None, (None, str(error), None)), []
    value, fds = result if isinstance(result, WithFds) else (result, [])
    return (value, None), fds


def value_of(outcome: Outcome) -> Any:
    """Raises the OSError that the other side met."""
    value, error = outcome
    if error:
        raise OSError(*error) if error[0] else OSError(error[1])
    return value


def result(sock: socket.socket) -> WithFds:
    outcome, fds = receive(sock)
    return WithFds(value_of(outcome), fds)


def framed(message: Any) -> bytes:
    body = marshal.dumps(message)
    return len(body).to_bytes(4) + body


def read_framed(read: Callable[[int], bytes]) -> Any:
    """Raises EOFError once the other side is gone."""
    return marshal.loads(read(int.from_bytes(read(4))))
