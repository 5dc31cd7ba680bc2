"""Stops a sandbox's threads around a checkpoint, so that none notices it.

A checkpoint wakes each thread, and gVisor then fails some blocked calls, such as `accept`, with
EINTR. Many servers exit on that error. So a tracer stops the threads first, and repeats such a
call.
"""

import ctypes
import errno
import os
import signal
import time
from contextlib import suppress

from envshard import procfs, syscalls

_CONTINUE, _ATTACH, _DETACH, _GET_REGISTERS, _SET_REGISTERS = 7, 16, 17, 0x4204, 0x4205
_ANY_THREAD = 0x40000000
_AGAIN = -514  # ERESTARTNOHAND: the call is made again, unless a signal's handler runs.
_PATIENCE = 0.2  # The parent of a vfork cannot stop while its child is stopped.
_IS_X86 = os.uname().machine == "x86_64"
_RESULT = 10 if _IS_X86 else 0  # The index of the register with a system call's result.
# These two are equal after a system call, unless gVisor has rewritten the instruction.
_RCX, _RIP = 11, 16


class Freezer:
    """Until `thaw`, nothing else in this process may wait for a child."""

    def __init__(self) -> None:
        self._stopped, self._stopping = set[int](), set[int]()
        self._asleep = set[int]()

    def freeze(self) -> None:
        tried = {1}
        while found := _threads() - tried:  # A thread may have started another meanwhile.
            tried |= found
            for thread in found:
                self._stop(thread)
            self._await_stops(_PATIENCE)

    def thaw(self) -> None:
        while self._stopped or self._stopping:
            while self._stopped:
                with suppress(OSError):
                    _trace(_DETACH, self._stopped.pop())
            self._await_stops(0.001)

    def _stop(self, thread: int) -> None:
        state = procfs.read(f"{thread}/stat").rpartition(b") ")[2][:1]
        if state == b"S":
            self._asleep.add(thread)
        if state not in b"TtZX":
            with suppress(OSError):  # It has ended, or has a tracer already.
                _trace(_ATTACH, thread)
                self._stopping.add(thread)

    def _await_stops(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while self._stopping and time.monotonic() < deadline:
            for thread in [*self._stopping]:
                try:
                    self._look_at(thread)
                except OSError:
                    self._stopping.remove(thread)
            if self._stopping:
                time.sleep(0.0002)

    def _look_at(self, thread: int) -> None:
        found, status = os.waitpid(thread, os.WNOHANG | _ANY_THREAD)
        if not found:
            return
        if not os.WIFSTOPPED(status):
            raise ProcessLookupError
        if (number := os.WSTOPSIG(status)) != signal.SIGSTOP:  # Not our stop, so pass it on.
            _trace(_CONTINUE, thread, 0, number)
            return
        self._stopping.remove(thread)
        self._stopped.add(thread)
        with suppress(OSError):
            _repeat_its_call(thread, was_asleep=thread in self._asleep)


def _threads() -> set[int]:
    processes = filter(str.isdecimal, procfs.names(""))
    return {int(thread) for pid in processes for thread in procfs.names(f"{pid}/task")}


def _repeat_its_call(thread: int, was_asleep: bool) -> None:
    registers = (ctypes.c_long * 40)()
    span = (ctypes.c_size_t * 2)(ctypes.addressof(registers), ctypes.sizeof(registers))
    _trace(_GET_REGISTERS, thread, 1, ctypes.addressof(span))
    is_in_a_call = was_asleep or (_IS_X86 and registers[_RCX] == registers[_RIP])
    if is_in_a_call and registers[_RESULT] == -errno.EINTR:
        registers[_RESULT] = _AGAIN
        _trace(_SET_REGISTERS, thread, 1, ctypes.addressof(span))


def _trace(request: int, thread: int, address: int = 0, data: int = 0) -> None:
    syscalls.call("ptrace", *map(ctypes.c_long, (request, thread, address, data)))
