"""Holds a sandbox to its limits. A pod has no cgroups to give, so usage is polled."""

import os
import time
from contextlib import suppress

from envshard.sandbox.inside import linux, process_tree
from envshard.sandbox.inside.listing import Listing
from envshard.sandbox.inside.messages import Exceeded, Layout
from envshard.sandbox.inside.process_tree import ProcessTree

_ROOM = 2**20  # What is left after an overshoot, for the command that cleans up.
_SLACK = 2**29
_FULL_BELOW = 2**18


class Limits:
    def __init__(
        self,
        layout: Layout,
        listing: Listing,
        processes: ProcessTree,
        shm: str,
        disk: "Disk | None",
    ) -> None:
        """`disk` is None if the sandbox's files are in memory."""
        self._layout, self._listing, self._processes = layout, listing, processes
        self._shm, self._disk = shm, disk
        self._allowed = layout.disk  # More after an overshoot that could not be taken back.
        self._began = 0

    @property
    def is_spent(self) -> bool:
        """Each command may overshoot the disk limit, and that must not add up for ever."""
        return self._listing.used > 2 * self._layout.disk + _SLACK

    def begin(self) -> None:
        """Call before a command, or anything else that writes."""
        self._listing.before.clear()
        self._began = time.time_ns()

    def allow_what_is_there(self) -> None:
        used, limit = self._listing.used, self._layout.disk
        self._allowed = used + _ROOM if used > limit else limit

    def met_a_full_disk(self) -> bool:
        return self._disk is not None and self._disk.full_at() >= self._began

    def enforce(self) -> Exceeded | None:
        """Returns the limit that the sandbox has passed, if any, after ending all its processes."""
        running, layout, listing = self._processes.running(), self._layout, self._listing
        in_memory, on_disk = process_tree.nameless_bytes(running)
        shm = os.statvfs(self._shm)
        in_memory += shm.f_frsize * (shm.f_blocks - shm.f_bfree)
        if sum(each.threads for each in running) > layout.processes:
            return self._end("processes")
        listing.refresh(is_still=not running)
        used = listing.used + on_disk
        is_largest = self._disk is not None and self._disk.is_largest_on_a_full_one(used)
        has_filled_it = is_largest and listing.growth() + on_disk > _ROOM
        if has_filled_it or used > self._allowed:
            self._end("disk")
            over = listing.used - layout.disk
            excess = over + _ROOM if over > 0 else 0
            listing.take_back(listing.used if has_filled_it else excess)
            self.allow_what_is_there()
            return "disk"
        self._allowed = max(layout.disk, min(used + _ROOM, self._allowed))
        if running and self._processes.hold_more_than(running, in_memory, layout.memory):
            return self._end("memory")
        return None

    def _end(self, exceeded: Exceeded) -> Exceeded:
        self._processes.kill_all()
        self._listing.refresh(is_still=True)
        return exceeded


class Disk:
    """The disk that a shard's sandboxes share.

    The files `full` and `used` are rewritten in place, so they can be written on a full disk.
    """

    def __init__(self, folder: str) -> None:
        self._all = os.open(os.path.dirname(folder), linux.FOLDER)
        self._full = os.open("full", os.O_RDWR | os.O_CREAT, 0o600, dir_fd=self._all)
        self._own = os.open(f"{folder}/used", os.O_RDWR | os.O_CREAT, 0o600)
        if not os.fstat(self._full).st_size:
            os.pwrite(self._full, bytes(8), 0)
        os.pwrite(self._own, bytes(8), 0)

    def full_at(self) -> int:
        return int.from_bytes(os.pread(self._full, 8, 0))

    def is_largest_on_a_full_one(self, used: int) -> bool:
        with suppress(OSError):
            os.pwrite(self._own, used.to_bytes(8), 0)
        free = os.fstatvfs(self._all)
        if free.f_bavail * free.f_frsize >= _FULL_BELOW and (free.f_favail or not free.f_files):
            return False
        with suppress(OSError):
            os.pwrite(self._full, time.time_ns().to_bytes(8), 0)
        return all(used >= self._used_by(name) for name in os.listdir(self._all))

    def _used_by(self, name: str) -> int:
        with suppress(OSError), open(os.open(f"{name}/used", 0, dir_fd=self._all), "rb") as file:
            return int.from_bytes(file.read(8))
        return 0
