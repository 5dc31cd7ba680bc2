"""Finds and ends the processes that an env has started, and removes its folders.

This file also runs as a program, to clean up after a shard that was killed. So it imports nothing
from EnvShard.
"""

import ctypes
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
from contextlib import suppress
from pathlib import Path

import psutil

MARK = "ENVSHARD_WORKER"
"""An environment variable that names a worker, to find its orphans once its supervisor is gone."""

_USER_IDS_PROGRAM = str(Path(__file__).with_name("user_ids.py"))
_REMOVE = 'rm -rf "$2" || "$0" -I -S "$1" rm -rf "$2" || { chmod -R u+rwx "$2"; rm -rf "$2"; }'
REMOVE = ["/bin/sh", "-c", f"exec 2>/dev/null; {_REMOVE}", sys.executable, _USER_IDS_PROGRAM]
"""A command that removes a folder, even if parts are read-only or belong to a sandbox's users."""

_PR_SET_CHILD_SUBREAPER = 36
_FOLDERS = "envshard-instances-"


def adopt_orphans() -> None:
    """Makes this process a subreaper, so that it can end a descendant whose parent has gone."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def after_fork() -> None:
    """Does what `multiprocessing` does after its own forks. Otherwise a queue would wait for a
    thread that the child does not have."""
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
    with suppress(OSError, psutil.Error):  # The process has just ended.
        if not os.path.exists("/proc/thread-self/children"):
            return [child.pid for child in psutil.Process(pid).children()]
        for thread in os.listdir(f"/proc/{pid}/task"):
            with suppress(OSError), open(f"/proc/{pid}/task/{thread}/children", "rb") as file:
                found += file.read().split()
    return [*map(int, found)]


def descendants(pid: int) -> list[int]:
    found = children(pid)
    for each in found:
        found += children(each)
    return found


def kill(*pids: int) -> None:
    for pid in pids:
        with suppress(ProcessLookupError, PermissionError):
            os.kill(pid, signal.SIGKILL)


def kill_descendants(pid: int) -> None:
    """Repeats until no new descendant appears, since any may fork before it dies."""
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
    """A temporary folder, locked while in use, so that a later shard can remove a stale one."""

    def __init__(self) -> None:
        for stale in Path(tempfile.gettempdir()).glob(f"{_FOLDERS}*"):
            with suppress(OSError):
                os.close(_lock(stale))
                if stale.stat().st_uid == os.getuid():
                    remove_later(stale)
        made = Path(tempfile.mkdtemp())
        self._lock = _lock(made)
        self.path = str(made.rename(made.with_name(_FOLDERS + made.name.removeprefix("tmp"))))

    def remove(self) -> None:
        remove_later(self.path)
        os.close(self._lock)


def remove_later(folder: str | Path) -> None:
    """A full folder may take minutes, so a thread removes it. The process waits for it at exit."""
    try:
        os.rmdir(folder)
    except OSError:
        try:
            threading.Thread(target=remove, args=(folder,)).start()
        except RuntimeError:  # Python is exiting.
            remove(folder)


def remove(folder: str | Path) -> None:
    """The folder may be read-only in part, or deeper than Python can recurse."""
    with suppress(OSError, RecursionError):
        return shutil.rmtree(folder)
    with suppress(OSError):
        subprocess.run([*REMOVE, folder], check=False)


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
    """The /proc of another PID namespace would give pids that name other processes here."""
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
