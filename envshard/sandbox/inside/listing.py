"""Tracks the files that a sandbox has changed: their size, and which changed since the last save.

It reads the overlay's upper folder, where a command may be making links meanwhile, so it follows no
link. A file's *stamp* is the part of its status that shows a change.
"""

import os
import stat
import struct
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from envshard import syscalls
from envshard.sandbox.inside import files, linux
from envshard.sandbox.inside.messages import OPAQUE

_TICK_NS = 20 * 10**6  # A file that changes twice within a tick of the clock may keep its times.
_LONGEST_PATH = 2**13
_GVISORS_OPAQUE = "trusted.overlay.opaque"
_NEVER_LINKED = stat.S_IFDIR, stat.S_IFCHR
# A user may have only 128 inotify instances, so small trees take none. In gVisor, a write to mapped
# memory leaves the file's times as they were, and only inotify shows it.
_WATCHED_FROM = 0 if linux.IS_GUEST else 500
_WRITTEN, _CREATED, _MOVED_OR_GONE = 0x2 | 0x4 | 0x8, 0x100, 0x40 | 0x80 | 0x200
_OVERFLOW = 0x4000
# Before Linux 6.6, a write through an overlay raised no inotify event in the upper folder.
_CAN_WATCH = [int(each) for each in os.uname().release.split(".")[:2] if each.isdecimal()] >= [6, 6]

_Stamp = tuple[int, int, int, int, int, int]  # Inode, links, size, bytes used, and two times.


class Listing:
    def __init__(self, tops: dict[bytes, str]) -> None:
        """Every path in the listing begins with a key of `tops`."""
        self._tops = tops
        self._stamps: dict[bytes, _Stamp] = {}
        self._changed: set[bytes] = set()  # Since `take_changes`.
        self._unsettled: set[bytes] = set()  # Paths that may change with no change of stamp.
        self._open: tuple[bytes, int] | None = None
        self._events: int | None = None
        self._watched: dict[int, bytes] = {}
        self._may_watch = _CAN_WATCH or linux.IS_GUEST
        self.is_stale = True  # Processes ran at the last refresh, and may have written since.
        # The earlier stamps of the paths that have changed since this dict was last cleared.
        self.before: dict[bytes, _Stamp | None] = {}
        self.used = 0

    def refresh(self, is_still: bool) -> None:
        """`is_still` says that no process is running in the sandbox."""
        try:
            if not self._read_events() or self.is_stale or not is_still:
                self._scan()
            self.is_stale = not is_still
        finally:
            self._close()

    def take_changes(self, mapped: set[bytes]) -> list[tuple[Any, ...]]:
        """Each change is a path and, unless that is gone, its item and any inode that it shares."""
        live = {_path_of(each) for each in mapped} & self._stamps.keys()
        self._unsettled |= live
        found: list[tuple[Any, ...]] = []
        for path in sorted(self._changed | live):
            try:
                found.append((path, *self._describe(path)) if path in self._stamps else (path,))
            except OSError:  # It has just gone, or become something else.
                self._stamps.pop(path, None)
                found.append((path,))
        self._changed = set()
        self._close()
        return found

    def count_all_as_changed(self) -> None:
        self._changed |= self._stamps.keys()

    def open(self, path: bytes, flags: int = os.O_RDONLY) -> int:
        folder, _, name = path.rpartition(b"/")
        try:
            return files.open_file(name, flags | os.O_NOFOLLOW, self._folder(folder))
        finally:
            self._close()

    def has_changed(self) -> bool:
        return any(self._stamps.get(path) != stamp for path, stamp in self.before.items())

    def growth(self) -> int:
        return sum(grown for grown, _, _ in self._grown())

    def take_back(self, excess: int) -> None:
        """Truncates the files that grew most, as if the disk had been full. No process may run."""
        for grown, path, size in sorted(self._grown(), reverse=True):
            if excess <= 0:
                break
            cut, (_, _, length, used, _, _) = min(excess, grown), self._stamps[path]
            with suppress(OSError), open(self.open(path, os.O_WRONLY), "wb") as file:
                file.truncate(max(size, length - cut))
                if _stamp_of(os.fstat(file.fileno()))[3] > used - cut // 2:
                    file.truncate(size)  # It has holes, or blocks past its end.
                excess -= grown
        self.refresh(True)

    def _grown(self) -> Iterator[tuple[int, bytes, int]]:
        """By how much each file has grown, its path, and its former size. A move is no growth."""
        former = {stamp[0]: stamp for stamp in self.before.values() if stamp}
        for path in self.before.keys() & self._stamps.keys():
            now = self._stamps[path]
            _, _, size, used, _, _ = former.get(now[0], (0, 0, 0, 0, 0, 0))
            if now[3] > used:
                yield now[3] - used, path, size

    def _describe(self, path: bytes) -> tuple[tuple[Any, ...], int]:
        folder, _, name = path.rpartition(b"/")
        at = self._folder(folder or name)
        where = b"/proc/self/fd/%d/%s" % (at, name if folder else b".")
        status = os.lstat(where)
        is_shared = status.st_nlink > 1 and stat.S_IFMT(status.st_mode) not in _NEVER_LINKED
        item = files.describe(where, path, status)
        if linux.IS_GUEST and (attributes := item.attributes):
            attributes.pop(OPAQUE, None)
            if _GVISORS_OPAQUE in attributes:
                attributes[OPAQUE] = attributes.pop(_GVISORS_OPAQUE)
        return tuple(item), _stamp_of(status)[0] if is_shared else 0

    def _scan(self) -> None:
        if self._events is None and self._may_watch and len(self._stamps) >= _WATCHED_FROM:
            with suppress(OSError):
                self._events = syscalls.call("inotify_init1", os.O_NONBLOCK | os.O_CLOEXEC)
        old, doubted = self._stamps, self._unsettled
        self._stamps, self._unsettled = stamps, unsettled = {}, set()
        settled_before, is_too_deep = time.time_ns() - _TICK_NS, False
        unread = [(name, os.stat(path)) for name, path in self._tops.items()]
        while unread:
            path, status = unread.pop()
            stamps[path] = stamp = _stamp_of(status)
            if stamp != old.get(path) or path in doubted:
                self._note(path, old.get(path))
            if stamp[5] >= settled_before:
                unsettled.add(path)
            if stat.S_ISDIR(status.st_mode):
                if len(path) > _LONGEST_PATH:
                    is_too_deep = True
                else:
                    unread += self._list(path)
        for path in old.keys() - stamps.keys():
            self._note(path, old[path])
        inodes = {s[0]: s[3] for path, s in stamps.items() if not path.startswith(b"kept")}
        self.used = 2**62 if is_too_deep else sum(inodes.values())

    def _list(self, path: bytes) -> list[tuple[bytes, os.stat_result]]:
        found = []
        with suppress(OSError):  # It has just gone.
            self._watch(path, fd := self._folder(path))
            for name in map(os.fsencode, os.listdir(fd)):
                with suppress(FileNotFoundError):
                    found.append((path + b"/" + name, os.lstat(name, dir_fd=fd)))
        return found

    def _note(self, path: bytes, old: _Stamp | None) -> None:
        self._changed.add(path)
        self.before.setdefault(path, old)

    def _watch(self, path: bytes, fd: int) -> None:
        if self._events is None:
            return
        try:
            where, kinds = b"/proc/self/fd/%d" % fd, _WRITTEN | _CREATED | _MOVED_OR_GONE
            self._watched[syscalls.call("inotify_add_watch", self._events, where, kinds)] = path
        except OSError:
            os.close(self._events)
            self._events, self._may_watch = None, False

    def _read_events(self) -> bool:
        """Applies inotify's events. Returns False if a scan is still needed.

        An event names only one path of a file, so a file with hard links needs a scan.
        """
        if self._events is None:
            return False
        paths, is_all = set(), True
        with suppress(BlockingIOError):
            while data := os.read(self._events, 2**16):
                at = 0
                while at < len(data):
                    watch, kinds, _, length = struct.unpack_from("iIII", data, at)
                    name, at = data[at + 16 : at + 16 + length].rstrip(b"\0"), at + 16 + length
                    if kinds & (_MOVED_OR_GONE | _OVERFLOW) or watch not in self._watched:
                        is_all = False
                    if kinds & _OVERFLOW:
                        self._unsettled |= self._stamps.keys()
                    elif folder := self._watched.get(watch):
                        paths |= {folder, folder + b"/" + name if name else folder}
        self._unsettled |= paths
        return is_all and not self.is_stale and all(map(self._look_at, sorted(paths)))

    def _look_at(self, path: bytes) -> bool:
        folder, _, name = path.rpartition(b"/")
        try:
            status = os.lstat(name if folder else b".", dir_fd=self._folder(folder or name))
        except OSError:
            return False
        old, is_folder = self._stamps.get(path), stat.S_ISDIR(status.st_mode)
        if (is_folder and old is None) or (not is_folder and status.st_nlink > 1):
            return False
        self._stamps[path] = stamp = _stamp_of(status)
        self._note(path, old)
        self._unsettled.add(path)
        if not path.startswith(b"kept"):
            self.used += stamp[3] - (old[3] if old else 0)
        return True

    def _folder(self, path: bytes) -> int:
        """Opens a folder, and keeps it open for the next call, which is often for a subfolder."""
        if not (self._open and (path + b"/").startswith(self._open[0] + b"/")):
            self._close()
            top = path.partition(b"/")[0]
            self._open = top, os.open(f"{self._tops[top]}/.", linux.FOLDER)
        for name in path[len(self._open[0]) :].split(b"/")[1:]:
            above, fd = self._open
            self._open = above + b"/" + name, os.open(name, linux.FOLDER, dir_fd=fd)
            os.close(fd)
        return self._open[1]

    def _close(self) -> None:
        if self._open:
            os.close(self._open[1])
        self._open = None


def _stamp_of(s: os.stat_result) -> _Stamp:
    """Holes count a little, since a snapshot lists them."""
    inode, used = s.st_ino ^ s.st_dev << 64, max(512 * s.st_blocks, s.st_size >> 8, 512)
    return inode, s.st_nlink, s.st_size, used, s.st_mtime_ns, s.st_ctime_ns


def _path_of(inside: bytes) -> bytes:
    return inside.removeprefix(b"/dev/") if inside.startswith(b"/dev/shm/") else b"root" + inside
