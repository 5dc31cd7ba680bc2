"""A vector's batches as one encoded value for each env, and back, exactly as Gymnasium does it."""

from collections.abc import Sequence
from itertools import repeat
from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.vector.utils import concatenate, create_empty_array, iterate

from envshard.wire import values
from envshard.wire.messages import check_fits, encode_checked

ARRAY_SPACES = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)


def split(batched_space: spaces.Space[Any], batch: Any) -> list[bytes]:
    """Encode each row. Raises ValueError or TypeError if `batch` has the wrong layout."""
    numeric = type(batch) is np.ndarray and batch.size and batch.dtype.kind in "biuf"
    if numeric and batch.ndim and isinstance(batched_space, ARRAY_SPACES):
        # Rows of one array share their header, so none needs a NumPy object of its own.
        header = values.array_header(batch.dtype, batch.shape[1:] or None)
        data = batch.tobytes()
        width = len(data) // len(batch)
        check_fits("an action", width)
        return [header + data[at : at + width] for at in range(0, len(data), width)]
    try:
        return [encode_checked("an action", row) for row in iterate(batched_space, batch)]
    except LookupError as error:
        raise ValueError(f"the batch lacks a part of {batched_space}: {error}") from None


class Joiner:
    """Batches encoded members of one space into new arrays."""

    def __init__(self, space: spaces.Space[Any]) -> None:
        self._space = space
        self._header = b""
        if isinstance(space, ARRAY_SPACES):
            assert space.dtype is not None and space.shape is not None
            self._dtype, self._shape = space.dtype, space.shape
            self._header = values.array_header(space.dtype, space.shape)

    def join(self, rows: Sequence[bytes]) -> Any:
        header = self._header
        if header and all(map(bytes.startswith, rows, repeat(header))):
            # Every row is an array of the space's own dtype and shape: copy each buffer once.
            skip = len(header)
            large = len(rows[0]) > 4096
            buffers = [memoryview(row)[skip:] if large else row[skip:] for row in rows]
            flat = np.frombuffer(bytearray().join(buffers), self._dtype)
            return flat.reshape(len(rows), *self._shape)
        return stack(self._space, [values.decode(row) for row in rows])


def stack(space: spaces.Space[Any], members: Sequence[Any]) -> Any:
    batch: Any = create_empty_array(space, len(members))
    return concatenate(space, members, batch) if len(members) else batch
