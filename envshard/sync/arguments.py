"""A vector's arguments, checked and laid out one for each env."""

from collections.abc import Sequence
from typing import Any

import numpy as np


def indices(env_id: Any, count: int, known: list[int] | None = None) -> list[int]:
    """If the indices equal `known`, which must be valid, that same list object is returned."""
    array = np.atleast_1d(env_id)
    if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
        raise TypeError(f"env_id must be an index or a list of indices, not {env_id!r}")
    found: list[int] = array.tolist()
    if found == known:
        return known
    if found and not (0 <= min(found) <= max(found) < count and len(set(found)) == len(found)):
        raise ValueError(f"env_id must be distinct indices below {count}, not {found}")
    return found


def per_env(name: str, value: Any, count: int) -> Sequence[Any]:
    if not isinstance(value, list | tuple):
        return [value] * count
    if len(value) != count:
        raise ValueError(f"got {len(value)} {name} for {count} envs")
    return value


def seeds(seed: Any, envs: Sequence[int]) -> Sequence[Any]:
    """One integer gives env `i` the seed `seed + i`."""
    if isinstance(seed, int | np.integer) and not isinstance(seed, bool):
        return [int(seed) + index for index in envs]
    return per_env("seeds", seed.tolist() if isinstance(seed, np.ndarray) else seed, len(envs))


def masked(mask: Any, count: int) -> list[int]:
    if not isinstance(mask, np.ndarray) or mask.dtype != np.bool_:
        raise TypeError(f"reset_mask must be a NumPy array of bools, not {mask!r}")
    if mask.shape != (count,) or not mask.any():
        raise ValueError(f"reset_mask must have the shape ({count},) and a True, unlike {mask}")
    found: list[int] = np.flatnonzero(mask).tolist()
    return found
