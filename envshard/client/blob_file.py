"""Keeps a pool's large blobs on disk."""

import tempfile
from collections import defaultdict
from typing import IO
from weakref import finalize


class BlobFile:
    """One file with no name, so that nothing is left however the process ends."""

    def __init__(self) -> None:
        self._file: IO[bytes] | None = None
        self._end = 0
        self._free: dict[int, list[int]] = defaultdict(list)  # Free offsets, by their size.

    def put(self, data: bytes) -> int:
        if self._file is None:
            self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115 (closed by `finalize`)
            finalize(self, self._file.close)
        if free := self._free[_room_for(len(data))]:
            at = free.pop()
        else:
            at, self._end = self._end, self._end + _room_for(len(data))
        self._file.seek(at)
        if self._file.write(data) != len(data):
            raise OSError("the disk is full")
        return at

    def get(self, at: int, size: int) -> bytes:
        assert self._file is not None
        self._file.seek(at)
        return self._file.read(size)

    def free(self, at: int, size: int) -> None:
        self._free[_room_for(size)].append(at)


def _room_for(size: int) -> int:
    return 1 << (size - 1).bit_length()
