"""Holds the blobs of a pool's snapshots: each once, and for as long as some snapshot needs it."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Protocol
from weakref import WeakValueDictionary

from envshard.errors import ProtocolError
from envshard.formats import blobs

_ON_DISK_FROM = 2**12


class Storage(Protocol):
    """Storage for large blobs, outside memory."""

    def put(self, data: bytes) -> int:
        """Returns the data's offset."""

    def get(self, at: int, size: int) -> bytes: ...

    def free(self, at: int, size: int) -> None: ...


class Blob:
    """A blob holds its children strongly, so a root keeps its whole tree in the `Store`."""

    __slots__ = ("__weakref__", "_storage", "_where", "children", "digest", "size")

    def __init__(
        self, digest: bytes, data: bytes, children: list["Blob"], storage: Storage
    ) -> None:
        self.digest, self.size, self.children, self._storage = digest, len(data), children, storage
        self._where: bytes | int = data
        if len(data) >= _ON_DISK_FROM:
            with suppress(OSError):  # Then the blob stays in memory.
                self._where = storage.put(data)

    def read(self) -> bytes:
        where = self._where
        return self._storage.get(where, self.size) if isinstance(where, int) else where

    def __del__(self) -> None:
        if isinstance(self._where, int):
            self._storage.free(self._where, self.size)


Roots = tuple[Blob, ...]


class Store:
    def __init__(self, storage: Storage) -> None:
        self._blobs: WeakValueDictionary[bytes, Blob] = WeakValueDictionary()
        self._storage = storage

    def add(self, fresh: Iterable[bytes], roots: Iterable[bytes]) -> Roots:
        """Each blob must come after its children. Only what the roots lead to is kept."""
        added = []  # The store holds blobs weakly, and these have no root yet.
        for data in fresh:
            if (blob := self._blobs.get(digest := blobs.digest_of(data))) is None:
                children = [*self.find(blobs.decode(data).children)]
                blob = self._blobs[digest] = Blob(digest, data, children, self._storage)
            added.append(blob)
        return self.find(roots)

    def find(self, digests: Iterable[bytes]) -> Roots:
        try:
            return tuple(self._blobs[digest] for digest in digests)
        except KeyError:
            raise ProtocolError("a snapshot names a blob that has not come") from None


def walk(roots: Iterable[Blob]) -> Iterator[Blob]:
    """Every blob that the roots lead to, each once and after its children."""
    seen: set[bytes] = set()
    unseen = [(root, False) for root in roots]
    while unseen:
        blob, is_due = unseen.pop()
        if is_due:
            yield blob
        elif blob.digest not in seen:
            seen.add(blob.digest)
            unseen += [(blob, True), *((child, False) for child in blob.children)]


def in_pieces(roots: Roots, piece_bytes: int) -> list[list[Blob]]:
    """Returns at least one piece, which may be empty."""
    pieces: list[list[Blob]] = [[]]
    size = 0
    for blob in walk(roots):
        if size > piece_bytes:
            pieces.append([])
            size = 0
        pieces[-1].append(blob)
        size += blob.size
    return pieces
