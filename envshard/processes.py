"""Finds, weighs and ends the processes that an env has started, and removes its folders.

It is also the program that does so after a shard was killed outright, so it imports none of ours.
"""

import ctypes
import mmap
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

MARK = "ENVSHARD_WORKER"
"""A variable that names a worker, by which its orphans are known once its supervisor is gone."""

REMOVE = ["/bin/sh", "-c", 'rm -rf "$0" 2>/dev/null || { chmod -R u+rwx "$0"; rm -rf "$0"; }']
"""Takes a folder. An env may have left some of it read-only."""

_PR_SET_CHILD_SUBREAPER = 36
_FOLDERS = "envshard-instances-"

# Two measures of memory, as fields of smaps_rollup.
PRIVATE = b"Private_Clean:", b"Private_Dirty:"  # What no other process has.
SHARE = b"Pss_Anon:", b"Pss_Shmem:"  # Pages that several of them have count once.


class Process(NamedTuple):
    pid: int
    threads: int
    resident_bytes: int
    name: str


def adopt_orphans() -> None:
    """So that a descendant is still ours to end after its parent has gone."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def after_fork() -> None:
    """As `multiprocessing` does for its own forks. A queue would wait for a thread that is gone."""
    if util := sys.modules.get("multiprocessing.util"):
        vars(util)["_finalizer_registry"].clear()
        vars(util)["_run_after_forkers"]()


def before_exit() -> None:
    """Lets the queues of `multiprocessing` send what they hold."""
    if util := sys.modules.get("multiprocessing.util"):
        vars(util)["_run_finalizers"]()


def children(pid: int) -> list[int]:
    if not _is_proc_ours():
        return []
    found: list[bytes] = []
    with suppress(OSError, psutil.Error):  # It has just ended.
        if not os.path.exists("/proc/thread-self/children"):
            return [child.pid for child in psutil.Process(pid).children()]
        for thread in os.listdir(f"/proc/{pid}/task"):
            found += _read(f"/proc/{pid}/task/{thread}/children").split()
    return [*map(int, found)]


def descendants(pid: int) -> list[int]:
    found = children(pid)
    for each in found:
        found += children(each)
    return found


def running(pids: Iterable[int]) -> list[Process]:
    """Those that have not ended. It needs Linux."""
    found = []
    for pid in pids:
        head, _, rest = _read(f"/proc/{pid}/stat").rpartition(b")")
        if (fields := rest.split()) and (fields[0] not in b"ZX" or int(fields[17]) > 1):
            name = head.partition(b"(")[2].decode(errors="replace")
            found.append(Process(pid, int(fields[17]), int(fields[21]) * mmap.PAGESIZE, name))
    return found


def hold_more_than(processes: list[Process], limit: int, measure: tuple[bytes, ...]) -> bool:
    if sum(each.resident_bytes for each in processes) <= limit:  # Which is far quicker to read.
        return False
    total = 0
    for each in processes:
        lines = (line.split() for line in _read(f"/proc/{each.pid}/smaps_rollup").splitlines())
        own = [int(words[1]) for words in lines if words[0] in measure]
        total += 1024 * sum(own) if own else each.resident_bytes
    return total > limit


def send(pids: Iterable[int], number: signal.Signals) -> None:
    for pid in pids:
        with suppress(ProcessLookupError, PermissionError):
            os.kill(pid, number)


def kill(*pids: int) -> None:
    send(pids, signal.SIGKILL)


def kill_descendants(pid: int) -> None:
    """Until there are no new ones, since any may fork before it dies."""
    killed: set[int] = set()
    while fresh := {*descendants(pid)} - killed:
        kill(*fresh)
        killed |= fresh


def describe_exit(code: int) -> str:
    if code >= 0:
        return f"exited with code {code}"
    names = {each.value: each.name for each in signal.Signals}
    return f"was killed by {names.get(-code, f'signal {-code}')}"


class Folder:
    """It is locked while in use, so a later shard can tell one that nobody lived to remove."""

    def __init__(self) -> None:
        for stale in Path(tempfile.gettempdir()).glob(f"{_FOLDERS}*"):
            with suppress(OSError):
                os.close(_lock(stale))
                if stale.stat().st_uid == os.getuid():
                    remove(stale)
        made = Path(tempfile.mkdtemp())
        self._lock = _lock(made)
        self.path = str(made.rename(made.with_name(_FOLDERS + made.name.removeprefix("tmp"))))

    def remove(self) -> None:
        remove(self.path)
        os.close(self._lock)


def remove(folder: str | Path) -> None:
    """It may be read-only in part, or deeper than Python can recurse."""
    with suppress(OSError, RecursionError):
        return shutil.rmtree(folder)
    with suppress(OSError):
        subprocess.run([*REMOVE, folder], check=False)


def _read(path: str) -> bytes:
    try:
        with open(path, "rb", buffering=0) as file:
            return file.readall()
    except OSError:  # The process has just ended.
        return b""


def _lock(folder: Path) -> int:
    import fcntl  # Windows has none.

    fd = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        os.close(fd)
        raise
    return fd


def _is_proc_ours() -> bool:
    """That of another PID namespace would give numbers that name other processes here."""
    with suppress(OSError):
        return os.readlink("/proc/self") == str(os.getpid())
    return sys.platform != "linux"


def _end_leftovers(worker: str, mark: str, folder: str) -> None:
    kill_descendants(int(worker))
    for process in psutil.process_iter() if _is_proc_ours() else ():
        with suppress(psutil.Error):
            if process.environ().get(MARK) == mark:
                kill_descendants(process.pid)
                kill(process.pid)
    if folder:
        remove(folder)


if __name__ == "__main__":
    _end_leftovers(*sys.argv[1:])
