"""Batches of observations in memory that a client shares with the shards on its own machine.

A batch is a file with no name (a memfd). So it is not in /dev/shm, and it ends with its last user.
It holds a column for each of the layout's leaves, as a vector hands them out.
"""

import mmap
import os
import secrets
import sys
from contextlib import suppress
from itertools import accumulate
from typing import Any

from envshard import syscalls
from envshard.errors import ProtocolError
from envshard.formats import layouts
from envshard.formats.layouts import Layout
from envshard.net.stream import IS_UNIX
from envshard.protocol.messages import SharedMemory

if IS_AVAILABLE := IS_UNIX and sys.platform == "linux":
    import fcntl
    import resource

_ALIGNMENT = 64
_MOST_MAPPED = 256  # For one client.


class Cell:
    """Where one row's observation lies."""

    def __init__(self, memory: mmap.mmap, layout: Layout, spans: list[slice]) -> None:
        self.layout, self._memory, self._spans = layout, memory, spans

    def write(self, value: Any) -> bool:
        """Returns False, and writes nothing, if the value has another layout."""
        pieces: list[Any] = []
        if fits := self.layout.split(value, pieces):
            for span, piece in zip(self._spans, pieces, strict=True):
                self._memory[span] = piece
        return fits

    def write_record(self, record: bytes | memoryview) -> None:
        at = 0
        for span in self._spans:
            stop = at + span.stop - span.start
            self._memory[span] = record[at:stop]
            at = stop

    def record(self) -> bytes:
        whole = memoryview(self._memory)
        return b"".join([whole[span] for span in self._spans])

    def view(self) -> bytes | memoryview:
        """The row's record, which is not copied if it is in one piece."""
        return self.record() if len(self._spans) > 1 else memoryview(self._memory)[self._spans[0]]

    def copy_to(self, record: memoryview) -> None:
        whole, at = memoryview(self._memory), 0
        for span in self._spans:
            stop = at + span.stop - span.start
            record[at:stop] = whole[span]
            at = stop


class Columns:
    def __init__(self, layout: Layout, count: int) -> None:
        self.layout, self.count, self.leaves = layout, count, layout.leaves()
        sizes = [-(-count * leaf.width // _ALIGNMENT) * _ALIGNMENT for leaf in self.leaves]
        *self.offsets, self.size = accumulate(sizes, initial=0)
        self.memory: mmap.mmap
        self._cells: dict[int, Cell] = {}

    def cell(self, row: int) -> Cell:
        if (cell := self._cells.get(row)) is None:
            if row >= self.count:
                raise ProtocolError("malformed message: shared memory has no such row")
            spans = [
                slice(at + row * leaf.width, at + (row + 1) * leaf.width)
                for leaf, at in zip(self.leaves, self.offsets, strict=True)
            ]
            cell = self._cells[row] = Cell(self.memory, self.layout, spans)
        return cell


def create(columns: Columns) -> tuple[Any, SharedMemory]:
    """In a client. Returns the file, which must stay open, and how a shard finds it."""
    secret = secrets.token_hex(16)
    flags = syscalls.CLOSE_ON_EXEC | syscalls.ALLOW_SEALING
    file = os.fdopen(syscalls.memfd_create(_name(secret), flags), "r+b", 0)
    try:
        if file.fileno() > resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 2 > 0:
            raise OSError("the rest of the descriptors are the trainer's")
        file.truncate(columns.size)
        fcntl.fcntl(file, syscalls.ADD_SEALS, syscalls.SEAL_SHRINK)
        columns.memory = mmap.mmap(file.fileno(), columns.size, access=mmap.ACCESS_READ)
    except OSError:
        file.close()
        raise
    return file, SharedMemory(
        os.getpid(), file.fileno(), secret, columns.layout.name, columns.count
    )


class Mapped:
    """In a shard: the batches of one client."""

    def __init__(self) -> None:
        self._found: dict[SharedMemory, Columns] = {}

    def cells(self, memory: SharedMemory, rows: list[int]) -> list[Cell] | None:
        """None if the memory is out of this shard's reach."""
        if (columns := self._found.get(memory)) is None:
            self._found = {key: each for key, each in self._found.items() if _is_open(key)}
            if len(self._found) >= _MOST_MAPPED or (columns := _open(memory)) is None:
                return None
            self._found[memory] = columns
        return [columns.cell(row) for row in rows]

    def clear(self) -> None:
        self._found.clear()


def _open(memory: SharedMemory) -> Columns | None:
    """A client may name any file of any process. The file is used only if it is named after the
    client's secret, and only if it cannot shrink, since a write past its end would kill the worker.
    """
    with suppress(OSError):
        if IS_AVAILABLE and _is_open(memory):
            with open(_path(memory), "r+b", 0) as file:
                is_same = _is_at(f"/proc/self/fd/{file.fileno()}", memory)
                if is_same and fcntl.fcntl(file, syscalls.GET_SEALS) & syscalls.SEAL_SHRINK:
                    columns = Columns(layouts.named(memory.layout), memory.count)
                    if not 0 < columns.size <= os.fstat(file.fileno()).st_size:
                        raise ProtocolError("malformed message: shared memory is too small")
                    columns.memory = mmap.mmap(file.fileno(), columns.size)
                    return columns
    return None


def _is_open(memory: SharedMemory) -> bool:
    return _is_at(_path(memory), memory)


def _is_at(path: str, memory: SharedMemory) -> bool:
    try:
        return os.readlink(path) == f"/memfd:{_name(memory.secret)} (deleted)"
    except OSError:
        return False


def _path(memory: SharedMemory) -> str:
    return f"/proc/{memory.pid}/fd/{memory.fd}"


def _name(secret: str) -> str:
    return f"envshard-{secret}"
