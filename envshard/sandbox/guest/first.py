"""A sandbox's first process, on gVisor's kernel.

gVisor cannot enter a user namespace, and lets any process open another's descriptors through /proc.
So this process stays outside the commands' root, covers its own descriptors in their /proc, and has
no folder open when it forks.
"""

import os
import signal
from contextlib import suppress

from envshard import procfs, syscalls
from envshard.procfs import Process
from envshard.sandbox.guest.freezing import Freezer
from envshard.sandbox.inside import first, linux, messages, namespaces, process_tree
from envshard.sandbox.inside.messages import Layout

_SPARE_DISK = 2**26  # Room beyond the limit, so that a poll can find the limit passed.


class First(first.First):
    def freeze(self) -> None:
        """Stops all threads until the holder's next message. Answers with the mapped files."""
        (freezer := Freezer()).freeze()
        try:
            running = procfs.running(map(int, filter(str.isdecimal, procfs.names(""))))
            messages.send(self._main, (process_tree.mapped_files(running), None))
            messages.receive(self._main)
        finally:
            freezer.thaw()

    def thaw(self) -> None:
        """Does nothing. `freeze` consumes this request, so it arrives only if `freeze` failed."""

    def count_all_as_changed(self) -> None:
        self._listing.count_all_as_changed()

    def _build(
        self, layout: Layout
    ) -> tuple[namespaces.Namespaces, process_tree.ProcessTree, None]:
        signal.pthread_sigmask(signal.SIG_SETMASK, signal.valid_signals() - {signal.SIGCHLD})
        syscalls.call("unshare", linux.NEW_MOUNTS)
        linux.mount("proc", "/proc", "proc")
        size = layout.disk + max(_SPARE_DISK, layout.disk // 8)
        linux.mount("tmpfs", layout.folder, "tmpfs", 0, f"size={size}")
        namespaces.prepare(layout)
        os.chdir(layout.folder)
        (image,) = layout.layers
        linux.mount(
            "overlay", "root", "overlay", 0, f"lowerdir={image},upperdir={layout.folder}/upper"
        )
        for path in layout.shown:
            linux.bind_read_only(image + path, f"root{path}")
        namespaces.mount_devices(layout, has_range=True)
        linux.mount("proc", "root/proc", "proc")
        linux.bind_read_only("root/proc/sys", "root/proc/sys")
        for name in ("fd", "task"):
            linux.mount("tmpfs", f"root/proc/1/{name}", "tmpfs", linux.READ_ONLY)
        root, mounts = f"{layout.folder}/root", _mounts_with_root("root")
        tops = namespaces.changed_files(layout) | {b"shm": f"{root}/dev/shm"}
        return (
            namespaces.Namespaces(mounts, mounts, mounts, tops, root),
            ProcessTree(layout.folder),
            None,
        )


class ProcessTree(process_tree.ProcessTree):
    """In gVisor, /proc is the sandbox's own, and commands are never replayed."""

    def __init__(self, folder: str) -> None:
        super().__init__()
        self._folder, self._own_bytes = folder, _memory_in_use()

    def tops(self) -> dict[int, int]:
        return {pid: pid for pid, parent in self._parents().items() if parent == 1}

    def running(self, tops: list[int] | None = None) -> list[Process]:
        if tops is None:
            return procfs.running(self._pids())
        found, parents = [*tops], self._parents()
        for pid in found:
            found += (child for child, parent in parents.items() if parent == pid)
        return procfs.running(found)

    def activity(self) -> None:
        return None

    def fork(self, wanted: int, gap: int) -> int:
        return super().fork(0, 0)

    def send(self, pids: set[int], number: signal.Signals) -> None:
        for pid in pids:
            with suppress(ProcessLookupError):
                os.kill(pid, number)

    def hold_more_than(self, running: list[Process], in_files: int, limit: int) -> bool:
        disk = os.statvfs(self._folder)
        in_use = _memory_in_use() - disk.f_frsize * (disk.f_blocks - disk.f_bfree)
        return in_use - self._own_bytes > limit

    def _pids(self) -> list[int]:
        names = procfs.names("") if self.reap() else []
        return [int(name) for name in names if name.isdecimal() and name != "1"]

    def _parents(self) -> dict[int, int]:
        rows = {pid: procfs.read(f"{pid}/stat").rpartition(b")")[2].split() for pid in self._pids()}
        return {pid: int(row[1]) for pid, row in rows.items() if row}


def _mounts_with_root(folder: str) -> int:
    """A new mount namespace with `folder` as its root. This process stays in the old one."""
    own_folder = os.open("/proc/self/ns", os.O_RDONLY)
    own = os.open("mnt", os.O_RDONLY, dir_fd=own_folder)
    syscalls.call("unshare", linux.NEW_MOUNTS)
    made = os.open("mnt", os.O_RDONLY, dir_fd=own_folder)
    linux.make_root(folder)
    linux.enter(own)
    for fd in (own_folder, own):
        os.close(fd)
    return made


def _memory_in_use() -> int:
    """gVisor counts the files of a tmpfs among these pages."""
    return 1024 * int(procfs.read("meminfo").partition(b"AnonPages:")[2].split()[0])
