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
    if [row for row, _ in infos] != list(range(count)):
        return {}
    keys = list(infos[0][1])
    if "final_obs" in keys or any(list(info) != keys for _, info in infos):
        return {}
    merged: dict[str, Any] = {}
    for key, column in zip(
        keys, zip(*(info.values() for _, info in infos), strict=True), strict=True
    ):
        kind, *others = set(map(type, column))
        if others or kind not in _NUMBERS or f"_{key}" in keys:
            return {}
        merged[key], merged[f"_{key}"] = np.array(column, kind), np.ones(count, np.bool_)
    return merged


def _merge_any(infos: Sequence[tuple[int, dict[str, Any]]], count: int) -> dict[str, Any]:
    rows: VectorEnv[Any, Any, Any] = VectorEnv()
    rows.num_envs = count
    merged: dict[str, Any] = {}
    for row, info in infos:
        merged = rows._add_info(merged, info, row)
    return merged
