"""Packs a value that is made of numbers, arrays and short texts into a record of fixed width.

A layout keeps every type: an `int`, a `numpy.int64` and an array with no dimension each have their
own. So a value comes out of its record exactly as it went in.
"""

import math
import struct
import sys
from collections.abc import Iterator, Sequence
from functools import lru_cache
from mmap import mmap
from typing import Any

import msgspec
import numpy as np

from envshard.errors import ProtocolError
from envshard.formats import MAX_MESSAGE_BYTES, check_size, values
from envshard.formats.packing import (
    Buffer,
    NumberPacker,
    pack_array,
    unpack_arrays,
    unpack_scalars,
)

Bytes = bytes | bytearray | memoryview | mmap
Description = tuple[Any, ...]

LARGE_BYTES = 2**12  # From here on, a copy costs more than the work of avoiding it.

_MAX_DEPTH = 8
_MAX_PARTS = 256
_TEXT_BYTES, _MAX_TEXTS = 128, 8
_pack, _ARRAY = msgspec.msgpack.Encoder().encode, np.ndarray
_NUMBERS: dict[str, tuple[type, str]] = {
    "int": (int, "<q"),
    "float": (float, "<d"),
    "bool": (bool, "?"),
}


class Layout:
    """This base class stands for no layout: its "record" is the encoded value."""

    def __init__(self, width: int = 0) -> None:
        check_size(width, "a record", ValueError)
        self.name = b""  # The description, as it travels.
        self.width = width
        self.texts = 0
        self.kind: Any = None  # The type of its values, if each is a single number.
        self.header = b""  # If not empty, `header + record` is the value as `values.encode` has it.

    def pack(self, value: Any) -> bytes | None:
        """The value's record, or None if the value has another layout."""
        return None

    def split(self, value: Any, pieces: list[Any]) -> bool:
        """Appends each leaf's record, if the value has this layout. A large array is not copied."""
        pieces.append(record := self.pack(value))
        return record is not None

    def leaves(self) -> list["Layout"]:
        return [self]

    def nest(self, leaves: Iterator[Any]) -> Any:
        """Builds the layout's dicts and tuples, with the next item of `leaves` at each leaf."""
        return next(leaves)

    def encode(self, value: Any, pieces: list[Any]) -> None:
        """Adds what `values.encode` gives for a value that has this layout."""
        pieces.append(values.encode(value))

    def view(self, data: Bytes, count: int, stride: int, offset: int = 0) -> Any:
        """`count` records as an array for each leaf, in dicts and tuples. Nothing is copied."""
        raise NotImplementedError

    def members(self, view: Any, count: int) -> list[Any]:
        """The values of a view. They share no memory with it."""
        raise NotImplementedError

    def unpack(self, data: Buffer, at: int, count: int) -> list[Any]:
        if count == 1:
            return [self.unpack_one(data, at)]
        return self.members(self.view(data.view(at, count * self.width), count, self.width), count)

    def unpack_one(self, data: Buffer, at: int) -> Any:
        """Unpacks a single record without a view, which would cost more."""
        return self.unpack(data, at, 1)[0]


NO_LAYOUT = Layout()


class Leaf(Layout):
    def __init__(self, dtype: np.dtype[Any], shape: tuple[int, ...] = ()) -> None:
        if dtype.kind not in "biuf" or not all(type(size) is int and size > 0 for size in shape):
            raise ValueError("a leaf holds one or more numbers")
        super().__init__(dtype.itemsize * math.prod(shape))
        self.dtype, self.shape = dtype, shape
        self._strides = np.empty(shape, dtype).strides

    def view(self, data: Bytes, count: int, stride: int, offset: int = 0) -> Any:
        return np.ndarray((count, *self.shape), self.dtype, data, offset, (stride, *self._strides))


class Array(Leaf):
    def __init__(self, dtype: np.dtype[Any], shape: tuple[int, ...]) -> None:
        super().__init__(dtype, shape)
        self.header = values.array_header(dtype, shape)
        self._like = np.broadcast_to(np.zeros((), dtype), shape)  # It takes no memory.

    def pack(self, value: Any) -> bytes | None:
        return pack_array(value, self.dtype, self.shape)

    def split(self, value: Any, pieces: list[Any]) -> bool:
        is_whole = self.width >= LARGE_BYTES and type(value) is _ARRAY and value.flags.c_contiguous
        if is_whole and value.shape == self.shape and value.dtype == self.dtype:
            pieces.append(value)
            return True
        return Layout.split(self, value, pieces)

    def encode(self, value: Any, pieces: list[Any]) -> None:
        pieces.append(self.header)
        pieces.append(value if value.flags.c_contiguous else value.tobytes())

    def members(self, view: Any, count: int) -> list[Any]:
        return [view[row, ...].copy() for row in range(count)]

    def unpack(self, data: Buffer, at: int, count: int) -> list[Any]:
        return unpack_arrays(data, at, count, self._like)


class Scalar(Leaf):
    """A NumPy scalar."""

    def __init__(self, dtype: np.dtype[Any]) -> None:
        super().__init__(dtype)
        self.kind = dtype.type
        if self.kind is not np.float64:  # A float64 has an encoding of its own.
            self.header = values.array_header(dtype, None)

    def pack(self, value: Any) -> bytes | None:
        if type(value) is not self.kind:
            return None
        record: bytes = value.tobytes()
        return record

    def members(self, view: Any, count: int) -> list[Any]:
        return [*view.flat]

    def unpack(self, data: Buffer, at: int, count: int) -> list[Any]:
        return unpack_scalars(data, at, count, self.dtype)


class Number(Leaf):
    """One of Python's own numbers."""

    def __init__(self, kind: type, code: str) -> None:
        super().__init__(np.dtype(code))
        self.kind, packing = kind, struct.Struct(code)
        self._to_bytes, self._from_bytes = packing.pack, packing.unpack

    def pack(self, value: Any) -> bytes | None:
        try:
            return self._to_bytes(value) if type(value) is self.kind else None
        except struct.error:  # An integer of more than 64 bits.
            return None

    def members(self, view: Any, count: int) -> list[Any]:
        found: list[Any] = view.tolist()
        return found

    def unpack_one(self, data: Buffer, at: int) -> Any:
        return self._from_bytes(data.take(at, self.width))[0]

    def encode(self, value: Any, pieces: list[Any]) -> None:
        pieces.append(_pack(value))


class Text(Layout):
    """A short text inside a dict or a tuple, such as a mission. It is padded with zeros."""

    def __init__(self) -> None:
        super().__init__(_TEXT_BYTES)
        self.dtype, self.texts = np.dtype(f"S{_TEXT_BYTES}"), 1

    def pack(self, value: Any) -> bytes | None:
        if not _is_short_text(value):
            return None
        record: bytes = value.encode().ljust(_TEXT_BYTES, b"\0")
        return record

    def encode(self, value: Any, pieces: list[Any]) -> None:
        pieces.append(_pack(value))

    def view(self, data: Bytes, count: int, stride: int, offset: int = 0) -> Any:
        return np.ndarray(count, self.dtype, data, offset, (stride,))

    def members(self, view: Any, count: int) -> list[Any]:
        return [each.decode("ascii", "replace") for each in view.tolist()]

    def unpack_one(self, data: Buffer, at: int) -> Any:
        return data.take(at, _TEXT_BYTES).rstrip(b"\0").decode("ascii", "replace")


class Tuple(Layout):
    def __init__(self, parts: Sequence[Layout]) -> None:
        super().__init__(sum(part.width for part in parts))
        self.parts, self.texts = list(parts), sum(part.texts for part in parts)
        if self.texts > _MAX_TEXTS:
            raise ValueError("it has too many texts")
        self._offsets = [sum(part.width for part in parts[:at]) for at in range(len(parts))]
        empty = values.encode((None,) * len(parts))
        self._head = empty[: len(empty) - len(parts)]  # What precedes the encoded members.

    def pack(self, value: Any) -> bytes | None:
        pieces: list[Any] = []
        return b"".join(pieces) if self.split(value, pieces) else None

    def split(self, value: Any, pieces: list[Any]) -> bool:
        if type(value) is not tuple or len(value) != len(self.parts):
            return False
        for at, part in enumerate(self.parts):  # noqa: SIM110 (Cython compiles no generator here)
            if not part.split(value[at], pieces):
                return False
        return True

    def encode(self, value: Any, pieces: list[Any]) -> None:
        pieces.append(self._head)
        for at, part in enumerate(self.parts):
            part.encode(value[at], pieces)

    def leaves(self) -> list[Layout]:
        return [leaf for part in self.parts for leaf in part.leaves()]

    def nest(self, leaves: Iterator[Any]) -> Any:
        return tuple([part.nest(leaves) for part in self.parts])

    def view(self, data: Bytes, count: int, stride: int, offset: int = 0) -> Any:
        places = zip(self.parts, self._offsets, strict=True)
        return tuple([part.view(data, count, stride, offset + at) for part, at in places])

    def members(self, view: Any, count: int) -> list[Any]:
        columns = [part.members(each, count) for part, each in zip(self.parts, view, strict=True)]
        return list(zip(*columns, strict=True)) if columns else [()] * count

    def unpack_one(self, data: Buffer, at: int) -> Any:
        members = []
        for part in self.parts:
            members.append(part.unpack_one(data, at))
            at += part.width
        return tuple(members)


class Dict(Tuple):
    def __init__(self, keys: Sequence[str], parts: Sequence[Layout]) -> None:
        if len(keys) != len(parts) or not all(type(key) is str for key in keys):
            raise ValueError("a dict has a text key for each part")
        super().__init__(parts)
        self.keys = [*map(sys.intern, keys)]
        self._encoded_keys = [*map(_pack, keys)] if "".join(keys).isascii() else None
        empty = _pack(dict.fromkeys(range(-len(keys), 0)))
        self._head = empty[: 1 if len(keys) < 16 else 3]  # The header of a map with that many keys.
        are_numbers = all(each.kind is not None and each.width <= 8 for each in parts)
        self._numbers = (
            NumberPacker(self.keys, [each.kind for each in parts]) if are_numbers else None
        )

    def pack(self, value: Any) -> bytes | None:
        if self._numbers is None:
            return Tuple.pack(self, value)
        return self._numbers.pack(value) if type(value) is dict else None

    def split(self, value: Any, pieces: list[Any]) -> bool:
        if type(value) is not dict or len(value) != len(self.keys):
            return False
        given, at = value, 0  # Cython knows that this name is a dict.
        for key, member in given.items():
            part = self.parts[at]
            if type(key) is not str or key != self.keys[at] or not part.split(member, pieces):
                return False
            at += 1  # noqa: SIM113 (Cython walks a dict in C only so)
        return True

    def nest(self, leaves: Iterator[Any]) -> Any:
        return dict(zip(self.keys, super().nest(leaves), strict=True))

    def encode(self, value: Any, pieces: list[Any]) -> None:
        if self._encoded_keys is None:
            pieces.append(values.encode(value))
            return
        pieces.append(self._head)
        for at, member in enumerate(value.values()):
            part = self.parts[at]
            pieces.append(self._encoded_keys[at])
            part.encode(member, pieces)

    def view(self, data: Bytes, count: int, stride: int, offset: int = 0) -> Any:
        return dict(zip(self.keys, super().view(data, count, stride, offset), strict=True))

    def members(self, view: Any, count: int) -> list[Any]:
        rows: list[Any] = [{} for _ in range(count)]
        for key, part in zip(self.keys, self.parts, strict=True):
            for row, member in zip(rows, part.members(view[key], count), strict=True):
                row[key] = member
        return rows

    def unpack_one(self, data: Buffer, at: int) -> Any:
        found = {}
        for index, part in enumerate(self.parts):
            found[self.keys[index]] = part.unpack_one(data, at)
            at += part.width
        return found


def pack(value: Any) -> tuple[Layout, bytes | None]:
    """The value's layout and its record, which is None if it has no layout."""
    description = _describe(value, 0)
    layout = NO_LAYOUT if description is None else described(description)
    record = layout.pack(value)
    return NO_LAYOUT if record is None else layout, record


def of_rows(batch: Any) -> Layout:
    """The layout of a batch's rows. It is `NO_LAYOUT` for anything but an array of numbers."""
    description = describe_row(batch.dtype, batch.shape) if type(batch) is np.ndarray else None
    if description is None or batch.nbytes // len(batch) > MAX_MESSAGE_BYTES // 2:
        return NO_LAYOUT
    return described(description)


def describe_row(dtype: np.dtype[Any], shape: tuple[int, ...]) -> Description | None:
    """Describes one row of an array with this dtype and shape."""
    if not (shape and all(shape) and dtype.kind in "biuf" and dtype.isnative):
        return None
    return ("array", dtype.str, shape[1:]) if shape[1:] else ("scalar", dtype.str)


@lru_cache(maxsize=1024)
def described(description: Description) -> Layout:
    try:
        return named(msgspec.msgpack.encode(description))
    except (ProtocolError, UnicodeEncodeError):  # It is too large, or a key is no valid text.
        return NO_LAYOUT


@lru_cache(maxsize=1024)
def named(name: bytes) -> Layout:
    try:
        layout = _build(msgspec.msgpack.decode(name), 0)
    except (ValueError, TypeError, RecursionError) as error:
        raise ProtocolError(f"malformed layout: {error}") from None
    layout.name = name
    return layout


def _describe(value: Any, depth: int) -> Description | None:
    kind = type(value)
    if kind is np.ndarray:
        is_numeric = value.dtype.kind in "biuf" and value.size
        return ("array", value.dtype.str, value.shape) if is_numeric else None
    if kind in (int, float, bool):
        return (kind.__name__,)
    if kind is str:
        return ("text",) if depth and _is_short_text(value) else None
    if kind not in (dict, tuple):
        is_numeric = isinstance(value, np.generic) and value.dtype.kind in "biuf"
        return ("scalar", value.dtype.str) if is_numeric else None
    if depth >= _MAX_DEPTH or len(value) > _MAX_PARTS:
        return None
    parts = []
    for member in value.values() if kind is dict else value:
        if (part := _describe(member, depth + 1)) is None:
            return None
        parts.append(part)
    if kind is tuple:
        return ("tuple", *parts)
    return ("dict", tuple(value), *parts) if set(map(type, value)) <= {str} else None


def _build(description: Any, depth: int) -> Layout:
    nests = depth < _MAX_DEPTH
    match description:
        case ["array", str(dtype), list(shape)]:
            return Array(_dtype(dtype), tuple(shape))
        case ["scalar", str(dtype)]:
            return Scalar(_dtype(dtype))
        case [str(number)] if number in _NUMBERS:
            return Number(*_NUMBERS[number])
        case ["text"] if depth:
            return Text()
        case ["tuple", *parts] if nests and len(parts) <= _MAX_PARTS:
            return Tuple([_build(part, depth + 1) for part in parts])
        case ["dict", list(keys), *parts] if nests and len(parts) == len(set(keys)) <= _MAX_PARTS:
            return Dict(keys, [_build(part, depth + 1) for part in parts])
    raise ValueError("not the description of a layout")


def _is_short_text(value: Any) -> bool:
    is_short = type(value) is str and len(value) <= _TEXT_BYTES
    return is_short and value.isascii() and "\0" not in value


def _dtype(name: str) -> np.dtype[Any]:
    """Prefers NumPy's shared dtype instance, which `pack` can compare by identity."""
    dtype = values.dtype_named(name)
    return np.dtype(dtype.type) if dtype.isnative else dtype


EMPTY_DICT = described(("dict", ()))
