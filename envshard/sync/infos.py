"""Many envs' infos as one dict of arrays and masks, by Gymnasium's own rule."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from gymnasium.vector import VectorEnv

from envshard.formats import layouts
from envshard.formats.batches import Plan
from envshard.formats.columns import Packed

Infos = Iterable[tuple[int, dict[str, Any]]]
"""Pairs of a row and an info. A row may come more than once."""


if not hasattr(VectorEnv, "_add_info"):  # Gymnasium has no public way to merge infos.
    raise ImportError("this Gymnasium has no VectorEnv._add_info; upgrade EnvShard")


def merge(infos: Infos, count: int) -> dict[str, Any]:
    rows: VectorEnv[Any, Any, Any] = VectorEnv()
    rows.num_envs = count
    merged: dict[str, Any] = {}
    for row, info in infos:
        merged = rows._add_info(merged, info, row)
    return merged


def plan_merge(column: Packed) -> Plan | None:
    """The same, a column at a time. None if Gymnasium would treat one of the values specially."""
    layout = layouts.named(column.layout)
    if type(layout) is not layouts.Dict or not _is_plain(layout):
        return None
    return _plan(layout.view(column.data, column.count, layout.width), np.ones(column.count, bool))


def keep_apart(infos: Infos, count: int) -> dict[str, Any]:
    rows: list[dict[str, Any]] = [{} for _ in range(count)]
    for row, info in infos:
        rows[row].update(info)
    return {"rows": rows}


def _is_plain(layout: layouts.Layout) -> bool:
    if type(layout) is layouts.Dict:
        has_special_key = any(key == "final_obs" or key[:1] == "_" for key in layout.keys)
        return not has_special_key and all(map(_is_plain, layout.parts))
    is_numpy_bool = type(layout) is layouts.Scalar and layout.dtype.kind == "b"
    return isinstance(layout, layouts.Leaf) and not is_numpy_bool


def _plan(view: dict[str, Any], everywhere: Any) -> Plan:
    plan: list[tuple[str, Plan]] = []
    for key, part in view.items():
        plan += (
            (key, _plan(part, everywhere) if type(part) is dict else part),
            (f"_{key}", everywhere),
        )
    return plan
