"""One value for each of some rows: as records of one layout, or else encoded one by one."""

import struct
from collections.abc import Sequence
from itertools import chain
from operator import attrgetter
from typing import Any

import msgspec
import numpy as np

from envshard.errors import ProtocolError
from envshard.formats import layouts, values
from envshard.formats.layouts import EMPTY_DICT, NO_LAYOUT, Layout

SCORE = struct.Struct("<d??")
"""A result's reward, terminated and truncated."""


class Packed(msgspec.Struct, gc=False):
    """In a message that has just arrived, `data` is part of the buffer that the socket fills."""

    layout: bytes
    count: int
    data: memoryview


Column = Packed | list[bytes]

_fields = attrgetter("layout", "count", "data")

Where = slice | list[int] | np.ndarray[Any, Any]
"""Some rows. A slice, which has a start and a stop, saves work where they are adjacent."""


def where(rows: list[int]) -> Where:
    first, stop = rows[0], rows[0] + len(rows)
    return slice(first, stop) if rows[-1] == stop - 1 and rows == [*range(first, stop)] else rows


def pack(layout: Layout, count: int, data: Any) -> Packed:
    return Packed(layout.name, count, data)


def check(column: Column, count: int) -> None:
    """Call on a column from a peer, before any other use."""
    if isinstance(column, list):
        fits = len(column) == count
    else:
        width = layouts.named(column.layout).width
        column.data = column.data.cast("B")  # msgspec 0.19 gives it the whole message's `len`.
        fits = column.count == count and len(column.data) == count * width
    if not fits:
        raise ProtocolError("malformed message: the columns differ in length")


def length(column: Column) -> int:
    return len(column) if isinstance(column, list) else column.count


def size(column: Column) -> int:
    return sum(map(len, column)) if isinstance(column, list) else len(column.data)


def take(column: Column, rows: Where) -> Column:
    if isinstance(column, list):
        return column[rows] if isinstance(rows, slice) else [column[row] for row in rows]
    width = len(column.data) // column.count
    if isinstance(rows, slice):
        data = column.data[rows.start * width : rows.stop * width]
        return Packed(column.layout, rows.stop - rows.start, data)
    taken: Any = np.frombuffer(column.data, f"V{width}").take(rows).tobytes() if width else b""
    return Packed(column.layout, len(rows), taken)


def join(parts: Sequence[Column]) -> Column:
    if list not in map(type, parts):
        names, counts, data = zip(*map(_fields, parts), strict=True)
        if len(set(names)) == 1:
            joined: Any = b"".join(data)
            return Packed(names[0], sum(counts), joined)
    return list(chain.from_iterable(map(encoded, parts)))


def decoded(column: Column, on_repr: values.OnRepr | None = None) -> list[Any]:
    if isinstance(column, list):
        return [values.decode(each, on_repr) for each in column]
    layout = layouts.named(column.layout)
    return layout.members(layout.view(column.data, column.count, layout.width), column.count)


def encoded_record(layout: Layout, record: bytes) -> bytes:
    if layout.header or layout is NO_LAYOUT:
        return layout.header + record
    return values.EMPTY_DICT if layout is EMPTY_DICT else encoded(pack(layout, 1, record))[0]


def encoded(column: Column) -> list[bytes]:
    if isinstance(column, list):
        return column
    layout = layouts.named(column.layout)
    if not layout.header:
        return list(map(values.encode, decoded(column)))
    data, width = column.data, layout.width
    return [layout.header + data[at : at + width] for at in range(0, len(data), width)]


def pack_integers(numbers: Sequence[int]) -> bytes:
    """Packs slot numbers or checksums, which the client seldom needs one by one."""
    return struct.pack(f"<{len(numbers)}Q", *numbers)


def unpack_integers(data: bytes) -> tuple[int, ...]:
    return struct.unpack(f"<{len(data) // 8}Q", data)
