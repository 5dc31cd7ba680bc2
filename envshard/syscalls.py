"""Linux's calls that Python lacks if it was built for an old glibc, as conda's and uv's are."""

import ctypes
import os
from functools import cache
from typing import Any

CLOSE_ON_EXEC, ALLOW_SEALING = 1, 2  # For `memfd_create`.
ADD_SEALS, GET_SEALS, SEAL_SHRINK = 1033, 1034, 2  # For `fcntl`.
_PIDFD_SEND_SIGNAL, _PIDFD_OPEN, _CLOSE_RANGE = 424, 434, 436  # The same on every architecture.


@cache
def libc() -> ctypes.CDLL:
    return ctypes.CDLL(None, use_errno=True)


def call(name: str, *arguments: Any) -> int:
    if (result := int(getattr(libc(), name)(*arguments))) < 0:
        number = ctypes.get_errno()
        raise OSError(number, f"{name}: {os.strerror(number)}")
    return result


def memfd_create(name: str, flags: int) -> int:
    return call("memfd_create", name.encode(), flags)


def pidfd_open(pid: int) -> int:
    return call("syscall", _PIDFD_OPEN, pid, 0)


def pidfd_send_signal(fd: int, number: int) -> None:
    call("syscall", _PIDFD_SEND_SIGNAL, fd, int(number), None, 0)


def close_range(start: int, stop: int) -> None:
    """Such a Python's `os.closerange` would try each number in turn."""
    if start < stop:
        call("syscall", _CLOSE_RANGE, start, stop - 1, 0)
