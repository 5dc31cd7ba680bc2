"""What a worker and an instance's process say to each other: pickles, each after its length."""

import os
import pickle
import socket
import struct
from enum import Enum, auto
from mmap import mmap
from typing import Any, NamedTuple

import numpy as np

from envpod.worker.calls.stepper import Setup
from envshard.formats import layouts, values
from envshard.formats.columns import SCORE
from envshard.formats.packing import PackedResult
from envshard.net.shared_memory import Cell
from envshard.protocol import messages as m

SHARED_BYTES = 2**23  # Only the pages that are written take memory.

_SHARED_FROM = 2**13
_LENGTH = struct.Struct("<Q")
_scratch = memoryview(bytearray(2**18))


class Begin(NamedTuple):
    """The first message to an instance's process. Each later one is a `Task` or an order."""

    kwargs: bytes
    is_async: bool
    folder: str
    cpu: int | None


class Task(Enum):
    DESCRIBE = auto()
    CLOSE = auto()


class Heartbeat(NamedTuple):
    """Sent in a call: the call's time starts again, under this activity's timeout."""

    activity: float


Ordered = tuple[Setup | None, Any, bool]
"""The setup of a new slot, if this is its first order; the order; and its `then_reset`."""


class Channel:
    def __init__(
        self, sock: socket.socket, shared: mmap | None = None, cpu: int | None = None
    ) -> None:
        """With a `cpu`, a read that waits wakes on that CPU, so both ends stay there. The kernel
        would scatter them, and leave some CPUs idle and others with a queue."""
        self.shared, self._cpu = shared, cpu
        self.socket = sock
        self._unread = bytearray()

    def send(self, message: Any) -> None:
        data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
        self.socket.sendall(_LENGTH.pack(len(data)) + data)

    def receive(self, flags: int = 0) -> list[Any]:
        """The messages that one read completes. Raises EOFError when the other side is gone."""
        try:
            size = self._read(flags)
        except BlockingIOError:
            return []
        except ConnectionError:
            size = 0
        if not size:
            raise EOFError
        if not self._unread and size > 8 and _LENGTH.unpack_from(_scratch)[0] == size - 8:
            return [pickle.loads(_scratch[8:size])]
        unread, messages = self._unread, []
        unread += _scratch[:size]
        while len(unread) > 8 and len(unread) >= (end := 8 + _LENGTH.unpack_from(unread)[0]):
            messages.append(pickle.loads(unread[8:end]))
            del unread[:end]
        return messages

    def _read(self, flags: int) -> int:
        if self._cpu is None or flags or self._cpu not in (allowed := os.sched_getaffinity(0)):
            return self.socket.recv_into(_scratch, 0, flags)
        os.sched_setaffinity(0, (self._cpu,))
        try:
            return self.socket.recv_into(_scratch)
        finally:
            os.sched_setaffinity(0, allowed)


def flatten_order(order: Any) -> Any:
    """Pickling one of NumPy's values costs more than a cheap step, and encoding it does not."""
    if isinstance(order, np.ndarray | np.generic) and order.dtype.kind in "biuf":
        return values.encode(order)
    return order


def flatten(reply: PackedResult | m.SlotReply, shared: mmap | None) -> Any:
    """Makes a reply cheap to pickle. A large observation goes through shared memory, and the
    message has only its size."""
    if not isinstance(reply, PackedResult):
        return reply
    names = reply.layout.name, reply.info_layout.name
    sums = reply.checksum, reply.start_checksum
    record: Any = reply.record
    if shared and _SHARED_FROM <= len(record) <= len(shared):
        shared[: len(record)], record = record, len(record)
    return names, record, reply.info_record, reply.score, sums, reply.start, reply.event


def unflatten(
    flat: Any, result: PackedResult, shared: Any, cell: Cell | None
) -> PackedResult | m.SlotReply:
    if isinstance(flat, m.SlotReply):
        return flat
    (name, info_name), record, result.info_record, score, sums, *rest = flat
    record = memoryview(shared)[:record] if type(record) is int else record
    if cell is not None and name == cell.layout.name:
        cell.write_record(record)
        result.cell, result.record = cell, b""
    else:
        result.cell, result.record = None, bytes(record)
    result.layout = layouts.named(name) if name else layouts.NO_LAYOUT
    result.info_layout = _info_layout(info_name)
    result.set_score(*SCORE.unpack(score))
    (result.checksum, result.start_checksum), (result.start, result.event) = sums, rest
    return result


def _info_layout(name: bytes) -> layouts.Layout:
    if name == layouts.EMPTY_DICT.name:
        return layouts.EMPTY_DICT
    return layouts.named(name) if name else layouts.NO_LAYOUT
