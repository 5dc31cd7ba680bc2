"""A sandbox's processes, as its first process sees them.

In a pod, /proc is the pod's. So a process has one pid in /proc, and another in the sandbox.
"""

import os
import signal
import stat
from contextlib import suppress

from envshard import procfs, syscalls
from envshard.procfs import Process
from envshard.sandbox.inside import linux

_OWN_MEMORY = (b"Pss_Anon:",)


class ProcessTree:
    def __init__(self) -> None:
        self._pid = int(os.readlink("/proc/self"))
        self.codes: dict[int, int | None] = {}  # Exit codes of the awaited children, by pid.

    def reap(self) -> bool:
        """Returns whether any process is left."""
        try:
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if ended[0] in self.codes:
                    self.codes[ended[0]] = os.waitstatus_to_exitcode(ended[1])
        except ChildProcessError:
            return False
        return True

    def tops(self) -> dict[int, int]:
        """Maps the pid in the sandbox of each of our children to its pid in /proc."""
        found = {}
        for pid in procfs.children(self._pid) if self.reap() else ():
            if numbers := _status(str(pid)).get(b"NSpid"):
                found[int(numbers.split()[-1])] = pid
        return found

    def running(self, tops: list[int] | None = None) -> list[Process]:
        if tops is None:
            tops = procfs.children(self._pid) if self.reap() else []
        found = [*tops]
        for pid in found:
            found += procfs.children(pid)
        return procfs.running(found)

    def activity(self) -> set[tuple[bytes | None, ...]] | None:
        """A value that changes when a process runs or one of its open files is renamed.

        None if a process is running now.
        """
        found: set[tuple[bytes | None, ...]] = set()
        for each in self.running():
            for name in ("cwd", *(f"fd/{fd}" for fd in procfs.names(f"{each.pid}/fd"))):
                with suppress(OSError):
                    found.add((link := f"/proc/{each.pid}/{name}".encode(), os.readlink(link)))
            for thread in procfs.names(f"{each.pid}/task"):
                status = _status(f"{each.pid}/task/{thread}")
                if status.get(b"State", b"").split()[:1] in ([b"R"], [b"D"]):
                    return None
                switches = b"voluntary_ctxt_switches", b"nonvoluntary_ctxt_switches"
                found.add(tuple(map(status.get, (b"Pid", *switches))))
        return found

    def kill_all(self) -> None:
        with suppress(ProcessLookupError):
            os.kill(-1, signal.SIGKILL)
        with suppress(ChildProcessError):
            while ended := os.wait():
                if ended[0] in self.codes:
                    self.codes[ended[0]] = os.waitstatus_to_exitcode(ended[1])

    def kill_all_but(self, spared: set[int]) -> None:
        """Stops the processes before it kills them, so that none can fork meanwhile."""
        stopped: set[int] = set()
        while True:
            tops = [pid for inner, pid in self.tops().items() if inner not in spared]
            if not (found := {each.pid for each in self.running(tops)} - stopped):
                break
            self.send(found, signal.SIGSTOP)
            stopped |= found
        self.send(stopped, signal.SIGKILL)

    def fork(self, wanted: int, gap: int) -> int:
        """Forks a command. Scripts store pids, so a replay asks for the original pid, `wanted`.

        A replayed command may use more pids than the original did. So a first run skips `gap` pids.
        """
        if wanted:
            while self._use_a_number() < wanted - 1:
                pass
        else:
            for _ in range(gap):
                self._use_a_number()
        self.codes = {(child := os.fork()): None}
        return child

    def send(self, pids: set[int], number: signal.Signals) -> None:
        for pid in pids:
            with suppress(OSError):
                fd = os.open(f"/proc/{pid}", os.O_RDONLY)
                try:
                    syscalls.pidfd_send_signal(fd, number)
                finally:
                    os.close(fd)

    def hold_more_than(self, running: list[Process], in_files: int, limit: int) -> bool:
        """`in_files` is the memory of memfds and /dev/shm. Its mapped part must count once."""
        in_files += sum(int(row.split()[14]) for row in procfs.read("sysvipc/shm").splitlines()[1:])
        if in_files and procfs.hold_more_than(running, limit - in_files, _OWN_MEMORY):
            return True
        return procfs.hold_more_than(running, limit, procfs.SHARE)

    def _use_a_number(self) -> int:
        return os.waitpid(linux.clone("_exit"), 0)[0]


def nameless_bytes(running: list[Process]) -> tuple[int, int]:
    """The bytes of open files that have no name: those in memory, and those on the disk."""
    found: dict[tuple[int, int], tuple[bool, int]] = {}
    for each in running:
        for fd in procfs.names(f"{each.pid}/fd"):
            with suppress(OSError):
                status = os.stat(path := f"/proc/{each.pid}/fd/{fd}")
                if stat.S_ISREG(status.st_mode) and not status.st_nlink:
                    is_memory = os.readlink(path).startswith("/memfd:")
                    found[status.st_dev, status.st_ino] = is_memory, 512 * status.st_blocks
    in_memory = sum(size for is_memory, size in found.values() if is_memory)
    return in_memory, sum(size for _, size in found.values()) - in_memory


def mapped_files(running: list[Process], access: bytes = b"") -> set[bytes]:
    lines = (line for each in running for line in procfs.read(f"{each.pid}/maps").splitlines())
    rows = (line.split(None, 5) for line in lines if access in line)
    return {row[5] for row in rows if row[5:]}


def _status(path: str) -> dict[bytes, bytes]:
    lines = (line.partition(b":") for line in procfs.read(f"{path}/status").splitlines())
    return {name: value for name, _, value in lines}
