"""Gymnasium spaces as plain values, and back."""

from functools import singledispatch
from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.spaces import Space

Description = dict[str, Any]


class Opaque(Space[Any]):
    """Stands for a missing space, or one of a class that Gymnasium does not ship."""

    def __init__(self, name: str = "") -> None:
        super().__init__()
        self.name = name

    @property
    def is_np_flattenable(self) -> bool:
        return False

    def contains(self, x: Any) -> bool:
        return True

    def sample(self, mask: Any = None, probability: Any = None) -> Any:
        raise NotImplementedError(
            f"{self!r} cannot be sampled: the client does not know its values"
        )

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Opaque) and other.name == self.name

    def __repr__(self) -> str:
        return f"Opaque({self.name})"


def subspaces(space: Any) -> list[Space[Any]]:
    """The spaces directly inside this one."""
    match space:
        case spaces.Dict():
            return list(space.spaces.values())
        case spaces.Tuple() | spaces.OneOf():
            return list(space.spaces)
        case spaces.Sequence():
            return [space.feature_space]
        case spaces.Graph():
            return [part for part in (space.node_space, space.edge_space) if part is not None]
    return []


def is_numeric(space: Any) -> bool:
    """Whether its values are made of numbers alone."""
    if inner := subspaces(space):
        return all(map(is_numeric, inner))
    kinds = spaces.Box, spaces.Discrete, spaces.MultiBinary, spaces.MultiDiscrete
    return isinstance(space, kinds)


def is_opaque(space: Space[Any]) -> bool:
    """Whether any part of the space is opaque, so that it cannot be sampled."""
    return isinstance(space, Opaque) or any(map(is_opaque, subspaces(space)))


@singledispatch
def describe(space: Any) -> Description:
    name = space.name if isinstance(space, Opaque) else type(space).__name__
    return {"type": "Opaque", "name": "" if space is None else name}


@describe.register(spaces.Box)
def _box(space: Any) -> Description:
    description = {"type": "Box", "low": space.low, "high": space.high}
    bounded = [space.bounded_below, space.bounded_above]
    if space.dtype.kind != "f" and not np.all(bounded):  # Integers cannot hold an infinity.
        description["bounded"] = bounded
    return description


@describe.register(spaces.Discrete)
def _discrete(space: Any) -> Description:
    dtype = space.dtype.name
    return {"type": "Discrete", "n": int(space.n), "start": int(space.start), "dtype": dtype}


@describe.register(spaces.MultiDiscrete)
def _multi_discrete(space: Any) -> Description:
    return {"type": "MultiDiscrete", "nvec": space.nvec, "start": space.start}


@describe.register(spaces.MultiBinary)
def _multi_binary(space: Any) -> Description:
    return {"type": "MultiBinary", "n": space.n}


@describe.register(spaces.Text)
def _text(space: Any) -> Description:
    lengths = {"min_length": space.min_length, "max_length": space.max_length}
    return {"type": "Text", **lengths, "charset": "".join(space.character_list)}


@describe.register(spaces.Dict)
def _dict(space: Any) -> Description:
    parts = {key: describe(part) for key, part in space.spaces.items()}
    return {"type": "Dict", "spaces": parts, "sort_keys": getattr(space, "sort_keys", True)}


@describe.register(spaces.Tuple)
@describe.register(spaces.OneOf)
def _tuple(space: Any) -> Description:
    kind = "Tuple" if isinstance(space, spaces.Tuple) else "OneOf"
    return {"type": kind, "spaces": [describe(part) for part in space.spaces]}


@describe.register(spaces.Sequence)
def _sequence(space: Any) -> Description:
    return {"type": "Sequence", "space": describe(space.feature_space), "stack": space.stack}


@describe.register(spaces.Graph)
def _graph(space: Any) -> Description:
    edges = None if space.edge_space is None else describe(space.edge_space)
    return {"type": "Graph", "nodes": describe(space.node_space), "edges": edges}


def fits_stored(stored: Any, served: Any) -> bool:
    """Whether descriptions from a checkpoint are of the spaces that are served.

    Up to release 0.4.0, checkpoints left out a Box's `bounded`, and had Gym's spaces as opaque.
    """
    if isinstance(stored, list) and isinstance(served, list):
        return len(stored) == len(served) and all(map(fits_stored, stored, served))
    if not (isinstance(stored, dict) and isinstance(served, dict)):
        return type(stored) is type(served) and _are_equal(stored, served)
    if stored.get("type") == "Opaque" != served.get("type"):
        return bool(stored.get("name"))
    is_rough = stored.get("type") == "Box" and "bounded" not in stored
    keys = [key for key in served if not (is_rough and key == "bounded")]
    return keys == [*stored] and all(fits_stored(stored[key], served[key]) for key in keys)


def _are_equal(one: Any, other: Any) -> bool:
    if isinstance(one, np.ndarray):
        return one.dtype == other.dtype and np.array_equal(one, other)
    return bool(one == other)


def has_own_text_rule(space: Any) -> bool:
    """Whether any part of the space is a `Text` subclass that overrides `contains`."""
    if isinstance(space, spaces.Text):
        return type(space).contains is not spaces.Text.contains
    return any(map(has_own_text_rule, subspaces(space)))


def build(description: Description) -> Space[Any]:
    match description:
        case {"type": "Box", "low": np.ndarray() as low, "high": np.ndarray() as high}:
            box = spaces.Box(low, high, low.shape, low.dtype.type)
            if "bounded" in description:
                below, above = np.asarray(description["bounded"], bool).reshape(2, *low.shape)
                box.bounded_below, box.bounded_above = np.asarray(below), np.asarray(above)
            return box
        case {"type": "Discrete", "n": int(n), "start": int(start), "dtype": str(dtype)}:
            # Discrete had no dtype before Gymnasium 1.2.2.
            rest: dict[str, Any] = {} if dtype == "int64" else {"dtype": dtype}
            return spaces.Discrete(n, start=start, **rest)
        case {"type": "MultiDiscrete", "nvec": np.ndarray() as nvec, "start": start}:
            return spaces.MultiDiscrete(nvec, nvec.dtype.type, start=start)
        case {"type": "MultiBinary", "n": n}:
            return spaces.MultiBinary(n)
        case {"type": "Text", "min_length": low, "max_length": high, "charset": str(charset)}:
            return spaces.Text(high, min_length=low, charset=charset)
        case {"type": "Dict", "spaces": dict(parts), "sort_keys": bool(sort_keys)}:
            # Pairs keep their order, where a mapping would be sorted.
            space: Any = spaces.Dict([(key, build(part)) for key, part in parts.items()])
            space.sort_keys = sort_keys
            return space  # type: ignore[no-any-return]
        case {"type": "Tuple", "spaces": list(parts)}:
            return spaces.Tuple(map(build, parts))
        case {"type": "OneOf", "spaces": list(parts)}:
            return spaces.OneOf([build(part) for part in parts])
        case {"type": "Sequence", "space": part, "stack": bool(stack)}:
            return spaces.Sequence(build(part), stack=stack)
        case {"type": "Graph", "nodes": nodes, "edges": edges}:
            return spaces.Graph(build(nodes), None if edges is None else build(edges))
        case {"type": "Opaque", "name": str(name)}:
            return Opaque(name)
    raise ValueError("not the description of a space")
