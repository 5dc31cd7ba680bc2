"""Batches as dicts and tuples whose leaves are arrays with one row for each env."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from envshard.formats.batches import ARRAY_SPACES

Tree = Any
Inputs = dict[str, Tree]
Policy = Callable[[Inputs], Any]


def each(function: Callable[..., Any], tree: Tree, *others: Tree) -> Tree:
    if isinstance(tree, dict):
        return {key: each(function, tree[key], *(o[key] for o in others)) for key in tree}
    if isinstance(tree, tuple):
        return tuple(each(function, *parts) for parts in zip(tree, *others, strict=True))
    return function(tree, *others)


def take(tree: Tree, index: Any) -> Tree:
    return tree[index] if type(tree) is np.ndarray else each(lambda leaf: leaf[index], tree)


def put(tree: Tree, index: Any, rows: Tree) -> None:
    if isinstance(tree, dict):
        for key, part in tree.items():
            put(part, index, rows[key])
    elif isinstance(tree, tuple):
        for part, new in zip(tree, rows, strict=True):
            put(part, index, new)
    else:
        tree[index] = rows


def from_batch(space: spaces.Space[Any], batch: Any) -> Tree:
    """A copy of a vector env's batch. What Gymnasium batches as a tuple becomes an object array."""
    if isinstance(space, ARRAY_SPACES):
        return np.asarray(batch).copy()
    if isinstance(space, spaces.Dict):
        return {key: from_batch(part, batch[key]) for key, part in space.spaces.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(from_batch(*pair) for pair in zip(space.spaces, batch, strict=True))
    return np.fromiter(batch, object)


def zeros(space: spaces.Space[Any], count: int) -> Tree:
    if isinstance(space, spaces.Dict):
        return {key: zeros(part, count) for key, part in space.spaces.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(zeros(part, count) for part in space.spaces)
    if isinstance(space, ARRAY_SPACES):
        return np.zeros((count, *(space.shape or ())), space.dtype)
    return np.zeros(count, object)


def concatenate(trees: Sequence[Tree]) -> Tree:
    return each(lambda *leaves: np.concatenate(leaves), *trees)


def split_output(space: spaces.Space[Any], output: Any) -> tuple[Any, Tree]:
    """A policy returns `actions` or `(actions, extras)`, and a batch can be a pair too."""
    if not isinstance(output, tuple) or len(output) != 2:
        return output, {}
    if isinstance(space, spaces.Tuple):
        last = space.spaces[-1]
        is_extras = isinstance(output[1], dict) and not (
            len(space) == 2 and isinstance(last, spaces.Dict) and set(output[1]) == set(last.spaces)
        )
    elif isinstance(space, (*ARRAY_SPACES, spaces.Dict)):
        is_extras = True
    else:
        is_extras = isinstance(output[1], dict) and not isinstance(output[0], dict)
    return output if is_extras else (output, {})
