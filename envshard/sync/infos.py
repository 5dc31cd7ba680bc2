"""Many envs' infos as one dict of arrays and masks, by Gymnasium's own rule."""

from collections.abc import Iterable
from typing import Any

from gymnasium.vector import VectorEnv


def merge(infos: Iterable[tuple[int, dict[str, Any]]], count: int) -> dict[str, Any]:
    rows: VectorEnv[Any, Any, Any] = VectorEnv()
    rows.num_envs = count
    merged: dict[str, Any] = {}
    for row, info in infos:
        merged = rows._add_info(merged, info, row)
    return merged
