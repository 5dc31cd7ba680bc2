"""Saves a sandbox's changed files as blobs, and makes them again.

A file is cut into chunks. The entries are spread over a fixed number of lists by their path, and a
root names the lists. So a change to one file adds only its changed chunks, a list and a root.
"""

import errno
import math
import os
import stat
import zlib
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Mapping
from contextlib import suppress
from typing import IO, NamedTuple

import msgspec
from msgspec.structs import replace

from envshard.errors import SandboxError
from envshard.formats import blobs
from envshard.sandbox.inside.messages import OPAQUE, Contents, Item, is_kept
from envshard.sandbox.runtime import Runtime

KEPT = b"kept/start"  # A file that is saved with the others, and that no command can see.

_LISTS = 64
_PLACES = {b"root": b"", b"shm": b"/dev/shm"}
_HOLE, _HOLE_BLOB = blobs.encode([], bytes(blobs.CHUNK_BYTES))
_LARGEST_FILE = 2**42  # Even if it is all holes, each of its chunks is listed.


class Entry(msgspec.Struct, array_like=True, gc=False):
    """Snapshots store it, so it only gains fields."""

    path: bytes
    mode: int  # Includes the file type. A character device marks a deletion.
    mtime_ns: int
    chunks: list[bytes] = []
    target: bytes = b""  # Of a symbolic link.
    first: bytes = b""  # If it is a hard link: the first path to the same file.
    attributes: dict[str, bytes] = {}
    owner: tuple[int, int] = 0, 0


Entries = dict[bytes, Entry]


class Saved(NamedTuple):
    root: bytes
    digests: set[bytes]  # Of every blob under the root, and of the root.
    fresh: dict[bytes, bytes]  # The blobs that were not known, each after its children.


class Tree:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._lists: dict[int, Entries] = defaultdict(dict)
        # By list: the digest of its blob, and a set of that digest and those of its chunks.
        self._heads: dict[int, tuple[bytes, set[bytes]]] = {}
        self.written: dict[bytes, int] = {}  # The sizes of the files that the last save found new.
        self._items: dict[bytes, Item] = {}
        self._inodes: dict[bytes, int] = {}  # Of the files that have several names.

    def save(self, known: Container[bytes], most_bytes: int) -> Saved:
        """`most_bytes` bounds the blobs that are not `known`."""
        saving = _Saving(known, most_bytes)
        self._update(saving)
        unsent = [n for n in self._lists if n not in self._heads or self._heads[n][0] not in known]
        lacking = [e for n in unsent for e in self._lists[n].values() if not saving.has(e.chunks)]
        sizes = {tuple(each.chunks): self._weight(each) for each in lacking}
        saving.check(sum(sizes.values()))
        for entry in lacking:
            self._read(entry.path, saving)
        for number in unsent:
            entries = [entry for _, entry in sorted(self._lists[number].items())]
            chunks = [chunk for entry in entries for chunk in entry.chunks]
            head = saving.add([*dict.fromkeys(chunks)], msgspec.msgpack.encode(entries))
            self._heads[number] = head, {head, *chunks}
        heads = [self._heads[number] for number in sorted(self._lists)]
        root = saving.add([head for head, _ in heads], b"")
        saving.check(0)
        return Saved(root, {root}.union(*(digests for _, digests in heads)), saving.fresh)

    def entries(self) -> Entries:
        self._update(_Saving((), 0))
        return {path: entry for each in self._lists.values() for path, entry in each.items()}

    def chunks(self) -> dict[bytes, int]:
        """The chunks of all files as of the last save, each with its index in its file."""
        return chunks_of(entry for each in self._lists.values() for entry in each.values())

    def make_equal(self, wanted: Entries, stored: Mapping[bytes, bytes]) -> None:
        """Makes the files match `wanted`. It writes through the overlay, so processes may run."""
        now = self.entries()
        self._runtime.before_writing()
        self._runtime.files.put(_steps(now, wanted, stored), is_exact=True)
        self._runtime.after_writing(is_own=True)
        if extra := now.keys() - wanted.keys() - {b"root", b"shm", b"kept", KEPT}:
            for path in sorted(extra & self.entries().keys()):
                if not _is_covered(path, wanted):
                    name = os.fsdecode(place_of(path))
                    raise SandboxError(f"a command that was run again has changed {name}")

    def _update(self, saving: "_Saving") -> None:
        changes, inodes = self._runtime.changes(), self._inodes
        sized = ((path, item.size) for path, item, _ in changes if item and item.size)
        self.written = {place_of(path): size for path, size in sized if _is_seen(path)}
        if not changes:
            return
        paths = {change.path for change in changes}
        touched = {inodes.pop(path, 0) for path in paths} | {change.inode for change in changes}
        for path, item, inode in changes:
            self._items.pop(path, None)
            if item:
                self._items[path] = item
            if inode:
                inodes[path] = inode
        paths |= {path for path, inode in inodes.items() if inode in touched}
        firsts: dict[int, bytes] = {}
        for path in sorted(paths):
            if path in inodes and (first := firsts.setdefault(inodes[path], path)) != path:
                self._set(path, Entry(path, self._items[path].mode, 0, first=first))
            else:
                self._read(path, saving)

    def _read(self, path: bytes, saving: "_Saving") -> None:
        entry = None
        if item := self._items.get(path):
            entry = Entry(path, stat.S_IFCHR, 0)
        if item and not stat.S_ISCHR(item.mode):
            given = (item.attributes or {}).items()
            kept = {_as_text(key): value for key, value in given if is_kept(key) or key == OPAQUE}
            mtime = min(max(item.mtime_ns, -(2**63)), 2**64 - 1)
            owner = item.owner if item.owner and not path.startswith(b"kept") else (0, 0)
            entry = Entry(path, item.mode, mtime, [], item.target, b"", kept, owner)
            if item.size > _LARGEST_FILE:
                entry.chunks = [b""]  # No blob has this digest, so the save fails.
            elif item.size:
                with suppress(FileNotFoundError), self._runtime.open_changed(path) as file:
                    entry.chunks = [*map(saving.add_chunk, _chunks(file, item.size))]
        self._set(path, entry)

    def _set(self, path: bytes, entry: Entry | None) -> None:
        self._heads.pop(number := zlib.crc32(path) % _LISTS, None)
        if entry:
            self._lists[number][path] = entry
        else:
            self._lists[number].pop(path, None)

    def _weight(self, entry: Entry) -> int:
        return self._items[entry.path].size - entry.chunks.count(_HOLE) * blobs.CHUNK_BYTES


class _Saving:
    def __init__(self, known: Container[bytes], most_bytes: int) -> None:
        self.fresh: dict[bytes, bytes] = {}
        self._known, self._most_bytes, self._size = known, most_bytes, 0

    def has(self, digests: list[bytes]) -> bool:
        return all(each in self._known or each in self.fresh for each in digests)

    def add_chunk(self, chunk: bytes | None) -> bytes:
        return self._keep(_HOLE, _HOLE_BLOB) if chunk is None else self.add([], chunk)

    def add(self, children: list[bytes], payload: bytes) -> bytes:
        return self._keep(*blobs.encode(children, payload))

    def check(self, more: int) -> None:
        if self._size + more > self._most_bytes:
            raise SandboxError(
                f"over {self._most_bytes >> 20} MiB of its sandbox's files are new since its "
                "last snapshot; put large files in the image"
            )

    def _keep(self, digest: bytes, blob: bytes) -> bytes:
        """Returns the digest even past the limit, so the next save need not read all again."""
        if not self.has([digest]):
            self._size += len(blob)
            if self._size <= self._most_bytes:
                self.fresh[digest] = blob
        return digest


def read_entries(root: bytes, stored: Mapping[bytes, bytes]) -> Entries:
    lists = (blobs.decode(stored[each]).payload for each in blobs.decode(stored[root]).children)
    return {e.path: e for each in lists for e in msgspec.msgpack.decode(each, type=list[Entry])}


def chunks_of(entries: Iterable[Entry]) -> dict[bytes, int]:
    """Each chunk's digest, with its index in its file."""
    return {chunk: at for entry in entries for at, chunk in enumerate(entry.chunks)}


def contents_of(entry: Entry, stored: Mapping[bytes, bytes]) -> bytes:
    return b"".join(blobs.decode(stored[each]).payload for each in entry.chunks)


def place_of(path: bytes) -> bytes:
    """The absolute path at which commands see an entry."""
    top, slash, rest = path.partition(b"/")
    return _PLACES[top] + slash + rest


def item_of(entry: Entry) -> Item:
    mode = 0 if stat.S_ISCHR(entry.mode) else entry.mode
    first = entry.first and place_of(entry.first)
    attributes = {_from_text(key): value for key, value in entry.attributes.items()}
    rest = entry.mtime_ns, entry.owner, entry.target, first, attributes
    return Item(place_of(entry.path), mode, *rest)


def _as_text(attribute: str) -> str:
    """An attribute's name may be any bytes. Hex follows a slash, with which no real name begins."""
    return attribute if attribute.isascii() else "/" + os.fsencode(attribute).hex()


def _from_text(text: str) -> str:
    return os.fsdecode(bytes.fromhex(text[1:])) if text.startswith("/") else text


def _chunks(file: IO[bytes], size: int) -> Iterator[bytes | None]:
    """None stands for a whole chunk of a hole."""
    whole = blobs.CHUNK_BYTES
    for at in range(0, size, whole):
        if size - at >= whole and _next_data(file, at) >= at + whole:
            yield None
        else:
            if size >= whole:
                file.seek(at)
            yield file.read(min(whole, size - at))


def _next_data(file: IO[bytes], at: int) -> float:
    try:
        return file.seek(at, os.SEEK_DATA)
    except OSError as error:  # ENXIO means that no data follows. Others mean no SEEK_DATA.
        return math.inf if error.errno == errno.ENXIO else at


def _steps(
    now: Entries, wanted: Entries, stored: Mapping[bytes, bytes]
) -> Iterator[tuple[Item, Contents]]:
    extra = [path for path in now.keys() - wanted.keys() if _is_seen(path) and b"/" in path]
    due = {path for path, entry in wanted.items() if entry.first or entry != now.get(path)}
    due |= {above for path in (*due, *extra) for above in _folders_of(path) if above in wanted}
    names = defaultdict(list)
    for path in wanted:
        names[path.rpartition(b"/")[0]].append(path.rpartition(b"/")[2])
    for path in sorted(extra, reverse=True):
        if not stat.S_ISCHR(now[path].mode):
            yield Item(place_of(path), 0), ()
    for path in sorted(filter(_is_seen, due)):
        item, entry, old = item_of(wanted[path]), wanted[path], now.get(path)
        if stat.S_ISDIR(entry.mode):
            # The original removed it and made it again.
            if OPAQUE in entry.attributes and old is None:
                yield Item(item.path, 0), ()
            is_whole = OPAQUE in entry.attributes or _is_covered(path, wanted)
            yield item._replace(only=names[path] if is_whole else None), ()
        elif old and _without_status(old) == _without_status(entry):
            yield item._replace(keeps_contents=True), ()
        else:
            yield item, (_piece(each, stored) for each in entry.chunks)


def _piece(digest: bytes, stored: Mapping[bytes, bytes]) -> bytes | int:
    return blobs.CHUNK_BYTES if digest == _HOLE else blobs.decode(stored[digest]).payload


def _without_status(entry: Entry) -> Entry:
    return replace(entry, mode=stat.S_IFMT(entry.mode), mtime_ns=0, attributes={}, owner=(0, 0))


def _is_seen(path: bytes) -> bool:
    return path.partition(b"/")[0] in _PLACES


def _folders_of(path: bytes) -> Iterator[bytes]:
    while path := path.rpartition(b"/")[0]:
        yield path


def _is_covered(path: bytes, entries: Entries) -> bool:
    """Whether an entry above `path` hides what the image has there."""
    above = (entries[each] for each in _folders_of(path) if each in entries)
    return any(OPAQUE in each.attributes or not stat.S_ISDIR(each.mode) for each in above)
