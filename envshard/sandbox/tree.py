"""Saves a sandbox's changed files as blobs, and makes them again.

A file is cut into chunks. The entries are spread over a fixed number of lists by their path, and a
root names the lists. So a change to one file adds only its changed chunks, a list and a root.
"""

import os
import stat
import time
import zlib
from collections import defaultdict
from collections.abc import Container, Iterator, Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NamedTuple

import msgspec

from envshard.errors import SandboxError
from envshard.formats import blobs
from envshard.sandbox.writing import OPAQUE, Writer

_LISTS = 64
_TICK_NS = 20 * 10**6  # A file that changes twice within a tick of the clock may keep its times.

_Stamp = tuple[int, int, int, int]  # While a file keeps it, it need not be read again.
Listing = list[tuple[bytes, os.stat_result]]
"""Paths from the tree's top, each with what `lstat` gives."""


class Entry(msgspec.Struct, array_like=True, gc=False):
    """Snapshots store it, so it only gains fields."""

    path: bytes
    mode: int  # With its kind.
    mtime_ns: int
    chunks: list[bytes] = []
    target: bytes = b""  # Of a symbolic link.
    first: bytes = b""  # If it is a hard link: the first path to the same file.
    attributes: dict[str, bytes] = {}


class Saved(NamedTuple):
    root: bytes
    digests: set[bytes]  # Of all its blobs.
    fresh: dict[bytes, bytes]  # Those that were not known. Each comes after its children.


def disk_bytes(listing: Listing) -> int:
    """A file with holes counts in full, since a snapshot would read it all."""
    return sum({s.st_ino: max(s.st_size, 512 * s.st_blocks, 512) for _, s in listing}.values())


class Tree:
    def __init__(self, folder: Path) -> None:
        self._top = os.fsencode(folder) + b"/"
        self._entries: dict[bytes, tuple[_Stamp, Entry]] = {}
        self._listing: Listing | None = None  # Only while it is whole, and nothing runs.
        self._listed_at = 0

    def will_change(self) -> None:
        self._listing = None

    def measure(self, is_still: bool) -> int:
        """The tree `is_still` if no process runs in it."""
        with ExitStack() as undo:
            listing, is_whole = self._list(undo if is_still else None)
        self._listing = listing if is_still and is_whole else None
        return disk_bytes(listing)

    def save(self, known: Container[bytes], most_bytes: int) -> Saved:
        """No process may run in it. `most_bytes` bounds the blobs that are not `known`."""
        saving = _Saving(known, most_bytes)
        with ExitStack() as undo:
            listing = self._listing or self._list(undo, is_strict=True)[0]
            lists: dict[int, list[Entry]] = defaultdict(list)
            for entry in self._read_entries(listing, saving, undo):
                lists[zlib.crc32(entry.path) % _LISTS].append(entry)
        heads = []
        for _, entries in sorted(lists.items()):
            chunks = [chunk for entry in entries for chunk in entry.chunks]
            saving.digests.update(chunks)
            heads.append(saving.add(chunks, msgspec.msgpack.encode(entries)))
        return Saved(saving.add(heads, b""), saving.digests, saving.fresh)

    def _list(self, undo: ExitStack | None, is_strict: bool = False) -> tuple[Listing, bool]:
        """With `undo`, a folder that is closed to its owner is opened until that ends."""
        self._listed_at, top = time.time_ns(), len(self._top)
        found: Listing = []
        unread, is_whole = [self._top], True
        while unread:
            try:
                for each in list(os.scandir(unread.pop())):
                    found.append((each.path[top:], status := each.stat(follow_symlinks=False)))
                    if stat.S_ISDIR(status.st_mode):
                        unread.append(each.path)
                        is_whole &= not (undo and _open_up(each.path, status, 0o500, undo))
            except OSError:  # It has just gone, or it is closed.
                if is_strict:
                    raise
                is_whole = False
        return found, is_whole

    def _read_entries(self, listing: Listing, saving: "_Saving", undo: ExitStack) -> list[Entry]:
        entries, remembered = [], {}
        firsts: dict[int, bytes] = {}
        for path, status in sorted(listing):
            mode, changed = status.st_mode, status.st_ctime_ns
            is_shared = status.st_nlink > 1 and not (stat.S_ISDIR(mode) or stat.S_ISCHR(mode))
            if is_shared and (first := firsts.setdefault(status.st_ino, path)) != path:
                entries.append(Entry(path, mode, 0, first=first))
                continue
            state = status.st_ino, status.st_size, status.st_mtime_ns, changed
            before, entry = self._entries.get(path, (None, None))
            if entry is None or before != state or not saving.knows(entry.chunks):
                entry = _read(self._top + path, path, status, saving, undo)
            if changed < self._listed_at - _TICK_NS:
                remembered[path] = state, entry
            entries.append(entry)
        self._entries = remembered
        return entries


class _Saving:
    def __init__(self, known: Container[bytes], most_bytes: int) -> None:
        self.digests: set[bytes] = set()
        self.fresh: dict[bytes, bytes] = {}
        self._known, self._most_bytes, self._size = known, most_bytes, 0

    def knows(self, digests: list[bytes]) -> bool:
        return all(map(self._known.__contains__, digests))

    def add(self, children: list[bytes], payload: bytes) -> bytes:
        digest, blob = blobs.encode(children, payload)
        self.digests.add(digest)
        if digest not in self._known and digest not in self.fresh:
            self.fresh[digest] = blob
            self._size += len(blob)
            if self._size > self._most_bytes:
                raise SandboxError(
                    f"over {self._most_bytes >> 20} MiB of its sandbox's files are new since its "
                    "last snapshot; put large files in the image"
                )
        return digest


def restore(folder: Path, root: bytes, stored: Mapping[bytes, bytes]) -> None:
    def payload(digest: bytes) -> bytes:
        return blobs.decode(stored[digest]).payload

    lists = (payload(each) for each in blobs.decode(stored[root]).children)
    entries = [e for each in lists for e in msgspec.msgpack.decode(each, type=list[Entry])]
    writer = Writer(folder)
    for entry in sorted(entries, key=lambda each: each.path):
        path, mode, mtime = entry.path, entry.mode, entry.mtime_ns
        if entry.first:
            writer.hard_link(path, entry.first)
        elif stat.S_ISDIR(mode):
            made = writer.folder(path, mode, mtime)
            for key, value in entry.attributes.items():
                os.setxattr(made, key, value)
        elif stat.S_ISREG(mode):
            writer.file(path, map(payload, entry.chunks), mode, mtime, entry.attributes)
        elif stat.S_ISLNK(mode):
            writer.symlink(path, entry.target, mtime)
        else:
            writer.node(path, mode, mtime)
    writer.finish()


def _read(
    whole: bytes, path: bytes, status: os.stat_result, saving: _Saving, undo: ExitStack
) -> Entry:
    entry = Entry(path, mode := status.st_mode, status.st_mtime_ns)
    if stat.S_ISLNK(mode):
        entry.target = os.readlink(whole)
    elif stat.S_ISREG(mode) or stat.S_ISDIR(mode):
        _open_up(whole, status, 0o500 if stat.S_ISDIR(mode) else 0o400, undo)
        entry.attributes = dict(_attributes(whole))
    if stat.S_ISREG(mode):
        with open(whole, "rb", buffering=0) as file:
            chunks = iter(lambda: file.read(blobs.CHUNK_BYTES), b"")
            entry.chunks = [saving.add([], chunk) for chunk in chunks]
    return entry


def _attributes(path: bytes) -> Iterator[tuple[str, bytes]]:
    """The overlay's other notes are about this one mount."""
    with suppress(OSError):
        for key in sorted(os.listxattr(path)):
            if key == OPAQUE or (key.startswith("user.") and not key.startswith("user.overlay.")):
                yield key, os.getxattr(path, key)


def _open_up(path: bytes, status: os.stat_result, needed: int, undo: ExitStack) -> bool:
    """Returns whether it had to."""
    if is_closed := status.st_mode & needed != needed and os.geteuid() != 0:
        os.chmod(path, stat.S_IMODE(status.st_mode) | needed)
        undo.callback(os.chmod, path, stat.S_IMODE(status.st_mode))
    return is_closed
