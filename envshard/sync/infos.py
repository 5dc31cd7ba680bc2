"""Many envs' infos as one dict of arrays and masks, by Gymnasium's own rule."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium.vector import VectorEnv

_NUMBERS = {int, float, bool, np.float64, np.float32, np.int64, np.int32}


def merge(infos: Sequence[tuple[int, dict[str, Any]]], count: int) -> dict[str, Any]:
    """`infos` are pairs of a row and an info. A row may come more than once."""
    return _merge_numbers(infos, count) or _merge_any(infos, count)


def _merge_numbers(infos: Sequence[tuple[int, dict[str, Any]]], count: int) -> dict[str, Any]:
    """The usual case, by columns: all rows have the same keys, each with one type of number."""
    if len(infos) != count:
        return {}
    rows, dicts = zip(*infos, strict=True)
    keys, *other_keys = set(map(tuple, dicts))
    if other_keys or "final_obs" in keys or rows != tuple(range(count)):
        return {}
    merged: dict[str, Any] = {}
    everywhere = np.ones(count, np.bool_)
    for key, *column in zip(keys, *map(dict.values, dicts), strict=True):
        kind, *others = set(map(type, column))
        if others or kind not in _NUMBERS or f"_{key}" in keys:
            return {}
        merged[key], merged[f"_{key}"] = np.array(column, kind), everywhere.copy()
    return merged


def _merge_any(infos: Sequence[tuple[int, dict[str, Any]]], count: int) -> dict[str, Any]:
    rows: VectorEnv[Any, Any, Any] = VectorEnv()
    rows.num_envs = count
    merged: dict[str, Any] = {}
    for row, info in infos:
        merged = rows._add_info(merged, info, row)
    return merged
