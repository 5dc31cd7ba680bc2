"""Converts between columns and a vector's batches, with exactly Gymnasium's results."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.vector.utils import batch_space, concatenate, create_empty_array, iterate

from envshard.formats import columns, foreign, layouts
from envshard.formats.columns import Column, Packed
from envshard.formats.plans import Plan, follow
from envshard.formats.values import check_fits, encode_checked

ARRAY_SPACES = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)


class Splitter:
    """Makes a column whose values are those that Gymnasium's `iterate` gives."""

    def __init__(self, batched_space: spaces.Space[Any]) -> None:
        self._space = batched_space
        self.takes_array = isinstance(batched_space, ARRAY_SPACES)

    def split(self, batch: Any) -> Column:
        """Raises ValueError or TypeError if `batch` does not have the space's structure."""
        if self.takes_array and type(batch) is not np.ndarray and foreign.is_array_like(batch):
            batch = foreign.to_array(batch)
        if self.takes_array and type(batch) is np.ndarray:
            if (layout := layouts.of_rows(batch)) is not layouts.NO_LAYOUT:
                return columns.pack(layout, len(batch), batch.tobytes())
        elif packed := self._pack_tree(batch):
            return packed
        try:
            return [encode_checked("an action", row) for row in iterate(self._space, batch)]
        except LookupError as error:
            raise ValueError(f"the batch lacks a part of {self._space}: {error}") from None

    def _pack_tree(self, batch: Any) -> columns.Packed | None:
        leaves: list[Any] = []
        description = _describe_rows(self._space, batch, leaves)
        if description is None or len(set(map(len, leaves))) != 1:
            return None
        if (layout := layouts.described(description)) is layouts.NO_LAYOUT:
            return None
        check_fits("an action", layout.width)
        count = len(leaves[0])
        parts = [np.frombuffer(leaf.tobytes(), np.uint8).reshape(count, -1) for leaf in leaves]
        return columns.pack(layout, count, np.concatenate(parts, axis=1).tobytes())


class Joiner:
    """Batches a column of members of one space."""

    def __init__(self, space: spaces.Space[Any], reused: Any = None) -> None:
        """Each whole batch is written into `reused`, if given, which is from `new_reusable`."""
        self._space, self._reused = space, reused

    def plan(self, layout: layouts.Layout, view: Any, is_whole: bool = True) -> Plan | None:
        """How to batch the view's current contents. None if the layout does not fit the space."""
        return _plan(self._space, layout, view, self._reused if is_whole else None)

    def join(self, column: Column, is_whole: bool = True) -> Any:
        """Batches by a plan if the column has one, and otherwise value by value."""
        if type(column) is Packed:
            layout = layouts.named(column.layout)
            view = layout.view(column.data, column.count, layout.width)
            if (plan := self.plan(layout, view, is_whole)) is not None:
                return follow(plan, np.ndarray.copy)
        batch = stack(
            self._space, [_without_tables(self._space, v) for v in columns.decoded(column)]
        )
        return reuse(self._reused, batch) if is_whole else batch


def stack(space: spaces.Space[Any], members: Sequence[Any]) -> Any:
    batch: Any = create_empty_array(space, len(members))
    return concatenate(space, members, batch) if len(members) else batch


def _without_tables(space: Any, member: Any) -> Any:
    """Turns a DataFrame, which arrives as a dict of its columns, into the space's array."""
    if type(member) is dict and isinstance(space, ARRAY_SPACES):
        return np.stack([*member.values()], axis=1)
    if type(member) is dict and isinstance(space, spaces.Dict):
        return {key: _without_tables(space.spaces.get(key), part) for key, part in member.items()}
    if type(member) is tuple and isinstance(space, spaces.Tuple) and len(member) == len(space):
        return tuple(map(_without_tables, space, member))
    return member


def members(space: spaces.Space[Any], batch: Any, count: int) -> list[Any]:
    return list(iterate(batch_space(space, count), batch))


def count_rows(batched_space: spaces.Space[Any], batch: Any) -> int:
    if isinstance(batched_space, ARRAY_SPACES):
        return len(batch)
    return columns.length(Splitter(batched_space).split(batch))


def cut(space: Any, batch: Any, first: int, stop: int) -> Any:
    """Some rows of a batch of members of the space."""
    if isinstance(space, spaces.Dict):
        return {key: cut(part, batch[key], first, stop) for key, part in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(cut(*pair, first, stop) for pair in zip(space, batch, strict=True))
    return (foreign.to_array(batch) if isinstance(space, ARRAY_SPACES) else batch)[first:stop]


def paste(space: Any, parts: Sequence[Any]) -> Any:
    """Concatenates batches of members of the space."""
    if isinstance(parts[0], np.ndarray):
        return np.concatenate(parts)
    if isinstance(space, spaces.Dict):
        return {key: paste(each, [part[key] for part in parts]) for key, each in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(map(paste, space, zip(*parts, strict=True)))
    return tuple(member for part in parts for member in part)


def _describe_rows(space: Any, batch: Any, leaves: list[Any]) -> layouts.Description | None:
    """The layout of one row of a batch of arrays, whose leaves it adds to `leaves`."""
    if isinstance(space, ARRAY_SPACES) and type(batch) is np.ndarray:
        leaves.append(batch)
        return layouts.describe_row(batch.dtype, batch.shape)
    head: layouts.Description
    if isinstance(space, spaces.Dict) and type(batch) is dict and batch.keys() >= space.keys():
        head = "dict", tuple(space.keys())
        parts = [_describe_rows(part, batch[key], leaves) for key, part in space.items()]
    elif isinstance(space, spaces.Tuple) and type(batch) is tuple and len(batch) == len(space):
        head = ("tuple",)
        parts = [_describe_rows(*pair, leaves) for pair in zip(space, batch, strict=True)]
    else:
        return None
    return None if None in parts else (*head, *parts)


def _plan(space: Any, layout: layouts.Layout, view: Any, out: Any) -> Plan | None:
    if isinstance(space, ARRAY_SPACES) and isinstance(layout, layouts.Leaf):
        dtype: Any = space.dtype
        if layout.shape != space.shape or not np.can_cast(layout.dtype, dtype, "same_kind"):
            return None
        if out is not None:
            return partial(reuse, out, view)
        return view if view.dtype == dtype else partial(view.astype, dtype, "C")
    if type(layout) is layouts.Text:
        is_compound = isinstance(space, (*ARRAY_SPACES, spaces.Dict, spaces.Tuple))
        return None if is_compound else lambda: stack(space, layout.members(view, len(view)))
    keys: Sequence[Any]
    parts: dict[Any, layouts.Layout]
    if isinstance(space, spaces.Dict) and type(layout) is layouts.Dict:
        keys, parts = [*space.keys()], dict(zip(layout.keys, layout.parts, strict=True))
    elif isinstance(space, spaces.Tuple) and type(layout) is layouts.Tuple:
        keys, parts = range(len(space)), dict(enumerate(layout.parts))
    else:
        return None
    if not parts.keys() >= set(keys) or (type(view) is tuple and len(view) != len(keys)):
        return None
    plans = [(key, _plan(space[key], parts[key], view[key], out and out[key])) for key in keys]
    if any(plan is None for _, plan in plans):
        return None
    return tuple(plan for _, plan in plans) if type(view) is tuple else plans


def reuse(reused: Any, batch: Any) -> Any:
    """Copies the batch into the arrays of `reused`. A part that has none stays as it is."""
    if isinstance(reused, np.ndarray):
        np.copyto(reused, batch)
        return reused
    if isinstance(reused, dict):
        return {key: reuse(part, batch[key]) for key, part in reused.items()}
    return tuple(map(reuse, reused, batch)) if isinstance(reused, tuple) else batch


def new_reusable(space: Any, count: int) -> Any:
    """An array for each part of a batch that has one, and None for each other part."""
    if isinstance(space, spaces.Dict):
        return {key: new_reusable(part, count) for key, part in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(new_reusable(part, count) for part in space)
    return create_empty_array(space, count) if isinstance(space, ARRAY_SPACES) else None
