"""A vector's batches as one encoded value for each env, and back, exactly as Gymnasium does it."""

import struct
from collections.abc import Sequence
from itertools import repeat
from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.vector.utils import concatenate, create_empty_array, iterate

from envshard.wire import values
from envshard.wire.messages import check_fits, encode_checked

ARRAY_SPACES = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)

_SMALL_BYTES = 4096


class Splitter:
    """Encodes each row of a batch."""

    def __init__(self, batched_space: spaces.Space[Any]) -> None:
        self._space = batched_space
        self._dtype: np.dtype[Any] | None = None

    def split(self, batch: Any) -> list[bytes]:
        """Raises ValueError or TypeError if `batch` has the wrong layout."""
        if type(batch) is np.ndarray and (
            (batch.dtype is self._dtype and batch.shape == self._shape) or self._learn(batch)
        ):  # Rows of one array share their header, so none needs a NumPy object of its own.
            return [*map(self._with_header, self._cut(batch.tobytes()))]
        try:
            return [encode_checked("an action", row) for row in iterate(self._space, batch)]
        except LookupError as error:
            raise ValueError(f"the batch lacks a part of {self._space}: {error}") from None

    def _learn(self, batch: Any) -> bool:
        numeric = batch.size and batch.ndim and batch.dtype.kind in "biuf"
        if not (numeric and isinstance(self._space, ARRAY_SPACES)):
            return False
        width = batch.nbytes // len(batch)
        check_fits("an action", width)
        self._dtype = None  # In case Ctrl-C comes before the last line.
        self._with_header = values.array_header(batch.dtype, batch.shape[1:] or None).__add__
        self._cut = struct.Struct(f"{width}s" * len(batch)).unpack
        self._shape, self._dtype = batch.shape, batch.dtype
        return True


class Joiner:
    """Batches encoded members of one space into new arrays."""

    def __init__(self, space: spaces.Space[Any]) -> None:
        self._space = space
        self._header, self._width = b"", 0
        if isinstance(space, ARRAY_SPACES):
            assert space.shape is not None
            member = np.empty(space.shape, space.dtype)
            self._header = values.array_header(member.dtype, member.shape)
            self._width = len(self._header) + member.nbytes
            self._dtype, self._shape = member.dtype, member.shape
            self._strides = self._width, *member.strides
            self._header_dtype = np.dtype(f"V{len(self._header)}")

    def join(self, rows: Sequence[bytes]) -> Any:
        """If every row is an array of the space's own dtype and shape, none is decoded."""
        header, width, count = self._header, self._width, len(rows)
        if width > _SMALL_BYTES:
            if all(map(bytes.startswith, rows, repeat(header))):
                data = bytearray().join([memoryview(row)[len(header) :] for row in rows])
                return np.frombuffer(data, self._dtype).reshape(count, *self._shape)
        elif width and len(joined := b"".join(rows)) == count * width:
            headers = np.ndarray(count, self._header_dtype, joined, 0, (width,))
            if headers.tobytes() == header * count:
                shape = count, *self._shape
                return np.ndarray(shape, self._dtype, joined, len(header), self._strides).copy()
        return stack(self._space, [values.decode(row) for row in rows])


def stack(space: spaces.Space[Any], members: Sequence[Any]) -> Any:
    batch: Any = create_empty_array(space, len(members))
    return concatenate(space, members, batch) if len(members) else batch
