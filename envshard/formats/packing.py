"""Copies, packs and hashes rows. These are the plain twins of packing.pyx, which does it in C."""

import struct
from functools import lru_cache
from operator import attrgetter
from typing import Any

import numpy as np
from xxhash import xxh3_64, xxh3_64_intdigest

MARK = 0xC1  # A frame's first byte, with which no MessagePack begins.
SCORE = np.dtype([("reward", "<f8"), ("terminated", "?"), ("truncated", "?")])

_NOTHING = memoryview(bytearray())
_ARRAY = np.ndarray
_pack_score = struct.Struct("<d??").pack
_CODES = {np.dtype("<" + code).str[1:]: code for code in "?bBhHiIqQefd"}
_HEAD = struct.Struct("<BBxxIQIII")
_score, _checksum = attrgetter("score"), attrgetter("checksum")
_record, _info_record = attrgetter("record"), attrgetter("info_record")


class Buffer:
    """Bytes that are read and written in place. A view stays valid until the buffer grows."""

    __slots__ = ("_memory", "capacity", "size")

    def __init__(self, size: int = 0) -> None:
        """The buffer begins as `size` zeros."""
        self._memory = memoryview(bytearray(size)) if size else _NOTHING
        self.size = self.capacity = size

    def reserve(self, capacity: int) -> None:
        if capacity > self.capacity:
            self.capacity = max(capacity, 2 * self.capacity, 256)
            larger = memoryview(bytearray(self.capacity))
            if self.size:
                larger[: self.size] = self._memory[: self.size]
            self._memory = larger

    def resize(self, size: int) -> None:
        """Added bytes are not cleared."""
        if size > self.capacity:
            self.reserve(size)
        self.size = size

    def view(self, at: int, size: int) -> memoryview:
        """The view may reach into the spare capacity."""
        return self._memory[at : at + size]

    def take(self, at: int, size: int) -> bytes:
        return self._memory[at : at + size].tobytes()

    def matches(self, at: int, data: bytes) -> bool:
        return self._memory[at : at + len(data)].tobytes() == data

    def read(self, at: int, width: int) -> int:
        """An unsigned little-endian number."""
        if width == 1:
            return self._memory[at]
        return int.from_bytes(self._memory[at : at + width], "little")

    def write(self, at: int, width: int, number: int) -> None:
        self._memory[at : at + width] = number.to_bytes(width, "little")

    def append(self, data: Any) -> None:
        at, stop = self.size, self.size + len(data)
        if stop > self.capacity:
            self.reserve(stop)
        self._memory[at:stop], self.size = data, stop

    def append_number(self, width: int, number: int) -> None:
        self.append(number.to_bytes(width, "little"))

    def append_from(self, source: "Buffer", at: int, size: int) -> None:
        first, stop = self.size, self.size + size
        if stop > self.capacity:
            self.reserve(stop)
        self._memory[first:stop], self.size = source._memory[at : at + size], stop

    def append_array(self, value: Any, dtype: Any, shape: tuple[int, ...]) -> bool:
        """Returns False, and appends nothing, unless it is an array of this dtype and shape."""
        if (data := pack_array(value, dtype, shape)) is not None:
            self.append(data)
        return data is not None

    def drop_first(self, size: int) -> None:
        self._memory[: self.size - size] = self._memory[size : self.size]
        self.size -= size


class Places:
    """Some rows of a column, in order."""

    __slots__ = ("_first", "_rows", "count")

    def __init__(self, rows: list[int]) -> None:
        self.count, self._first = len(rows), rows[0]
        is_run = rows == [*range(rows[0], rows[0] + len(rows))]
        self._rows = None if is_run else np.array(rows)

    def gather(self, target: Buffer, source: Buffer, at: int, width: int) -> None:
        """Appends these rows of the column that begins at `at` in `source`."""
        if self._rows is not None and width:
            target.append(_records(source, at, width)[self._rows].tobytes())
            return
        first, size, at = target.size, self.count * width, at + self._first * width
        if first + size > target.capacity:
            target.reserve(first + size)
        target._memory[first : first + size] = source._memory[at : at + size]
        target.size = first + size

    def scatter(self, target: Buffer, source: Buffer, at: int, width: int) -> None:
        """Fills these rows of `target` with the records that begin at `at` in `source`."""
        size = self.count * width
        if self._rows is None or not width:
            first = self._first * width
            target._memory[first : first + size] = source._memory[at : at + size]
        else:
            _records(target, 0, width)[self._rows] = _records(source, at, width)[: self.count]

    def scatter_endings(self, target: Buffer, source: Buffer, at: int) -> None:
        """As `scatter`, from scores to one byte each, which is 1 if the episode has ended."""
        stop, memory = at + self.count * 10, source._memory
        terminated, truncated = memory[at + 8 : stop : 10], memory[at + 9 : stop : 10]
        ended = (int.from_bytes(terminated) | int.from_bytes(truncated)).to_bytes(self.count)
        if self._rows is None:
            target._memory[self._first : self._first + self.count] = ended
        else:
            _records(target, 0, 1)[self._rows] = np.frombuffer(ended, "V1")


class PackedResult:
    """An env's latest result, packed."""

    __slots__ = (
        "cell",
        "checksum",
        "event",
        "info_layout",
        "info_record",
        "layout",
        "record",
        "score",
        "start",
        "start_checksum",
    )

    def __init__(self) -> None:
        self.layout: Any = None
        self.info_layout: Any = None
        self.record = self.info_record = b""
        self.cell: Any = None  # If set, the observation is in that shared memory, not in `record`.
        self.score, self.checksum = bytes(SCORE.itemsize), 0
        self.start: bytes | None = None  # Set if an episode began, with its reset's checksum.
        self.start_checksum = 0
        self.event: Any = None  # The rare parts of a result.

    def set_score(self, reward: float, terminated: Any, truncated: Any) -> bool:
        """Returns whether the episode has ended."""
        self.score = _pack_score(reward, terminated, truncated)
        return bool(terminated or truncated)

    def keep_score_of(self, other: "PackedResult") -> None:
        self.score, self.checksum = other.score, other.checksum

    def unshare(self) -> None:
        if self.cell is not None:
            self.record, self.cell = self.cell.record(), None

    def extend_checksum(self, before: int, pieces: list[Any]) -> int:
        """Hashes `before`, the score and the encoded observation, given as bytes or arrays."""
        state = xxh3_64(seed=xxh3_64_intdigest(self.score, before))
        for piece in pieces:
            state.update(piece)
        self.checksum = state.intdigest()
        return self.checksum


def append_head(target: Buffer, seq: int, numbers: bytes, name: bytes, info_name: bytes) -> None:
    """A frame's header, its layouts and its slots."""
    head = _HEAD.pack(MARK, 0, len(numbers) // 8, seq, len(name), len(info_name), 0)
    target.append(b"".join((head, name, info_name, numbers)))


def read_head(source: Buffer, at: int) -> tuple[int, int, int, int, int, int, int]:
    """The mark, flags, rows and seq, and the sizes of the two layouts and of the starts."""
    return _HEAD.unpack_from(source._memory, at)


def append_websocket_header(target: Buffer, opcode: int, length: int, masked: bool) -> None:
    """The mask is zero, which saves a pass. Masks only stop a browser's scripts forging traffic."""
    target.append(_websocket_header(opcode, length, masked))


def append_scores(target: Buffer, results: list[PackedResult]) -> None:
    """The column of scores, and then that of checksums."""
    checksums = struct.pack(f"<{len(results)}Q", *map(_checksum, results))
    target.append(b"".join(map(_score, results)) + checksums)


def append_records(target: Buffer, results: list[PackedResult], of_infos: bool) -> None:
    target.append(b"".join(map(_info_record if of_infos else _record, results)))


def has_ending(source: Buffer, at: int, count: int) -> bool:
    flags = source.take(at, count * SCORE.itemsize)
    return any(flags[8::10]) or any(flags[9::10])


def pack_array(value: Any, dtype: Any, shape: tuple[int, ...]) -> bytes | None:
    """The bytes of an array, or None if it is not one of exactly this dtype and shape."""
    if type(value) is not _ARRAY or value.shape != shape:
        return None
    return value.tobytes() if value.dtype is dtype or value.dtype == dtype else None


def unpack_scalars(source: Buffer, at: int, count: int, dtype: Any) -> list[Any]:
    return [*np.frombuffer(source._memory, dtype, count, at).flat]


def unpack_arrays(source: Buffer, at: int, count: int, like: Any) -> list[Any]:
    """Arrays with the dtype and the shape of `like`. They share no memory."""
    view = _ARRAY((count, *like.shape), like.dtype, source._memory, at)
    return [view[row, ...].copy() for row in range(count)]


def unpack_scores(source: Buffer) -> tuple[Any, Any, Any]:
    """Rewards, terminated and truncated, as new arrays."""
    scores = np.frombuffer(source._memory[: source.size], SCORE)
    return scores["reward"].copy(), scores["terminated"].copy(), scores["truncated"].copy()


def copy_array(view: Any) -> Any:
    return view.copy()


class NumberPacker:
    """Packs a dict of single numbers, as most infos are, in one go."""

    def __init__(self, keys: list[str], kinds: list[type]) -> None:
        self._keys, self._kinds = keys, kinds
        dtypes = [np.dtype(np.int64 if kind is int else kind) for kind in kinds]
        self._pack = struct.Struct("<" + "".join(_CODES[each.str[1:]] for each in dtypes)).pack

    def pack(self, value: dict[Any, Any]) -> bytes | None:
        """None unless it has exactly these keys and types, and its integers fit."""
        members = [*value.values()]
        if [*value] != self._keys or [*map(type, members)] != self._kinds:
            return None
        try:
            return self._pack(*members)
        except struct.error:
            return None


class GeneratorState:
    """Reads the state of one of NumPy's PCG64s, which Gymnasium's envs and spaces have."""

    def __init__(self, bits: Any) -> None:
        self._bits = bits

    def read(self) -> tuple[bytes, bytes, int, int]:
        state = self._bits.state
        words, rest = state["state"], (state["has_uint32"], state["uinteger"])
        return words["state"].to_bytes(16), words["inc"].to_bytes(16), *rest


def _records(source: Buffer, at: int, width: int) -> Any:
    return np.frombuffer(source._memory, f"V{width}", (source.size - at) // width, at)


@lru_cache(maxsize=1024)
def _websocket_header(opcode: int, length: int, masked: bool) -> bytes:
    width = 0 if length < 126 else 2 if length < 2**16 else 8
    short = {0: length, 2: 126, 8: 127}[width]
    extended = length.to_bytes(width, "big") if width else b""
    return bytes((0x80 | opcode, 0x80 * masked | short)) + extended + bytes(4 * masked)
