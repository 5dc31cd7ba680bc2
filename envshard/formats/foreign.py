"""Converts other libraries' values to types that can be sent, without importing the libraries."""

import dataclasses
import datetime
import enum
import os
import reprlib
from collections import deque
from collections.abc import Mapping
from decimal import Decimal
from pathlib import Path, PurePath
from typing import Any
from uuid import UUID

import numpy as np
from gymnasium import spaces
from gymnasium.envs.registration import EnvSpec, WrapperSpec

NOT_FOREIGN = object()

_CONTAINERS = (Mapping, list, tuple, set, frozenset, deque)
_MAX_EXTRA_REFERENCES = 8


def is_array_like(value: Any) -> bool:
    kind = type(value)
    return hasattr(kind, "__array__") or hasattr(kind, "__array_interface__")


def to_array(value: Any) -> Any:
    if hasattr(value, "detach") and hasattr(value, "cpu"):  # A tensor may have a gradient or a GPU.
        value = value.detach().cpu()
    return np.asarray(value)


def plain(value: Any) -> Any:
    """The plain value to send in place of this one, or `NOT_FOREIGN`."""
    if isinstance(value, enum.Enum):
        return value.value
    if (fields := _fields(value)) is not None:
        return fields
    if hasattr(value, "columns") and hasattr(value, "to_numpy"):  # A DataFrame.
        return {name: np.asarray(value[name]) for name in value.columns}
    if is_array_like(value):
        return to_array(value)
    if isinstance(value, range | deque):
        return list(value)
    try:
        return np.asarray(memoryview(value))
    except (TypeError, ValueError):
        return NOT_FOREIGN


def find_conversion(path: str, value: Any) -> str | None:
    """Says which part of the value, which must have no cycle, is the first to lose its type."""
    kind = type(value)
    if kind in (dict, list, tuple):
        items = value.items() if kind is dict else enumerate(value)
        parts = ((key, part) for key, part in items if type(part) not in (str, int, float, bool))
        return next(filter(None, (find_conversion(f"{path}[{k!r}]", v) for k, v in parts)), None)
    if isinstance(value, np.ndarray | np.generic | spaces.Space | bytes) or to_typed(value):
        return None
    bases = (base for base in (dict, list, tuple) if isinstance(value, base))
    sent = {} if isinstance(value, Mapping) else plain(value)
    arrives = next(bases, None) or (None if sent is NOT_FOREIGN else type(sent))
    if arrives is None:
        return None
    return (
        f"{path} was a {kind.__name__} and arrived as a {arrives.__name__}; build it in the env's "
        "factory, or give it in the kwargs of `local`"
    )


def to_typed(value: Any) -> tuple[str, Any] | None:
    """For a value that keeps its type: that type's name, and its content."""
    if isinstance(value, datetime.date | datetime.time):
        kinds = datetime.datetime, datetime.date, datetime.time
        kind: Any = next(kind for kind in kinds if isinstance(value, kind))
        return kind.__name__, kind.isoformat(value)
    if isinstance(value, datetime.timedelta):
        return "timedelta", [value.days, value.seconds, value.microseconds]
    if isinstance(value, Decimal | UUID):
        return "Decimal" if isinstance(value, Decimal) else "UUID", str(value)
    if isinstance(value, PurePath):
        return "Path" if isinstance(value, Path) else "PurePath", os.fspath(value)
    return ("EnvSpec", spec_fields(value)) if isinstance(value, EnvSpec) else None


def from_typed(kind: str, content: Any) -> Any:
    if kind in ("datetime", "date", "time"):
        return getattr(datetime, kind).fromisoformat(content)
    if kind == "timedelta":
        return datetime.timedelta(*content)
    if kind == "EnvSpec":
        return build_spec(content)
    kinds: dict[str, Any] = {"Decimal": Decimal, "UUID": UUID, "Path": Path, "PurePath": PurePath}
    return kinds[kind](content)


def spec_fields(spec: EnvSpec) -> dict[str, Any]:
    """The spec's fields, except those that cannot be sent, such as a callable entry point."""
    fields = {f.name: getattr(spec, f.name) for f in dataclasses.fields(spec) if f.init}
    fields["additional_wrappers"] = [
        [each.name, each.entry_point, each.kwargs and _simple(each.kwargs)]
        for each in spec.additional_wrappers
    ]
    return _simple(fields | {"kwargs": _simple(spec.kwargs)})


def build_spec(fields: dict[str, Any]) -> EnvSpec:
    known = {field.name for field in dataclasses.fields(EnvSpec) if field.init}
    given = {name: value for name, value in fields.items() if name in known}
    given["additional_wrappers"] = tuple(WrapperSpec(*w) for w in fields["additional_wrappers"])
    return EnvSpec(**given)


def from_gym(space: Any) -> Any:
    """A space of the old `gym` package as Gymnasium's. Anything else is returned as it is."""
    names = [k.__name__ for k in type(space).__mro__ if k.__module__.startswith("gym.spaces.")]
    match names[:1]:
        case ["Box"]:
            return spaces.Box(space.low, space.high, space.shape, space.dtype.type)
        case ["Discrete"]:
            return spaces.Discrete(space.n, start=getattr(space, "start", 0))
        case ["MultiDiscrete"]:
            return spaces.MultiDiscrete(space.nvec, space.dtype.type)
        case ["MultiBinary"]:
            return spaces.MultiBinary(space.n)
        case ["Text"]:
            charset = "".join(sorted(space.character_set))
            return spaces.Text(space.max_length, min_length=space.min_length, charset=charset)
        case ["Tuple"]:
            return spaces.Tuple(map(from_gym, space.spaces))
        case ["Dict"]:
            return spaces.Dict([(key, from_gym(part)) for key, part in space.spaces.items()])
        case ["Sequence"]:
            return spaces.Sequence(from_gym(space.feature_space))
        case ["Graph"]:
            return spaces.Graph(from_gym(space.node_space), from_gym(space.edge_space))
    return space


def repr_if_cyclic(value: Any) -> str | None:
    """None unless the value refers back to a part of itself. It visits each part once."""
    on_path, done, extra, is_cyclic = {id(value)}, {}, 0, False
    stack = [(value, iter(_parts(value)))]
    while stack:
        if (part := next(stack[-1][1], NOT_FOREIGN)) is NOT_FOREIGN:
            finished = stack.pop()[0]
            on_path.remove(id(finished))
            done[id(finished)] = finished
        elif id(part) in on_path or id(part) in done:
            is_cyclic, extra = is_cyclic or id(part) in on_path, extra + 1
        elif parts := _parts(part):
            on_path.add(id(part))
            stack.append((part, iter(parts)))
    if not is_cyclic:
        return None
    if extra <= _MAX_EXTRA_REFERENCES:
        return repr(value)
    # `repr` follows every path through such a graph, and there are exponentially many.
    return reprlib.repr(value) if type(value) in (dict, list, tuple) else object.__repr__(value)


def _parts(value: Any) -> list[Any]:
    if isinstance(value, _CONTAINERS):
        return list(value.values() if isinstance(value, Mapping) else value)
    if isinstance(value, np.ndarray):
        return list(value.flat) if value.dtype.kind == "O" else []
    return list((_fields(value) or {}).values())


def _fields(value: Any) -> dict[str, Any] | None:
    """The fields of a dataclass or a pydantic model, or None for any other value."""
    if hasattr(type(value), "__dataclass_fields__"):
        return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    return dict(value) if hasattr(type(value), "__pydantic_fields_set__") else None


def _simple(fields: Mapping[str, Any]) -> dict[str, Any]:
    def is_simple(value: Any, depth: int = 0) -> bool:
        if isinstance(value, dict | list | tuple):
            return depth < 8 and all(is_simple(part, depth + 1) for part in _parts(value))
        return value is None or isinstance(value, int | float | str | np.generic | np.ndarray)

    return {name: value for name, value in fields.items() if is_simple(value)}
