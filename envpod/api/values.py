"""Values as JSON, and JSON as checked members of a space. docs/json-api.md gives the forms."""

import base64
import datetime
import json
import math
from functools import singledispatch
from typing import Any

import numpy as np
from gymnasium import spaces
from starlette.responses import Response

from envshard.formats.batches import stack
from envshard.formats.spaces import Opaque

_SPELT = {"NaN": math.nan, "Infinity": math.inf, "-Infinity": -math.inf}


class InvalidField(ValueError):
    def __init__(self, field: str, problem: str) -> None:
        super().__init__(f"{field}: {problem}")


def dumps(value: Any) -> str:
    return json.dumps(_plain(value), separators=(",", ":"))


def respond(value: Any, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(dumps(value), status, headers, media_type="application/json")


def _plain(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        kind = value.dtype.kind
        if kind in "biu" or (kind == "f" and value.itemsize <= 8 and np.isfinite(value).all()):
            return value.tolist()
        value = (value.astype(float) if kind == "f" else value).tolist()
    match value:
        case None | bool() | int() | str():
            return value
        case float():
            return value if math.isfinite(value) else json.dumps(value)
        case spaces.GraphInstance():
            return _plain(value._asdict())
        case dict():
            return {str(key): _plain(item) for key, item in value.items()}
        case list() | tuple() | set() | frozenset():
            return [_plain(item) for item in value]
        case bytes() | bytearray():
            return base64.b64encode(value).decode()
        case datetime.date() | datetime.time():
            return value.isoformat()
    return str(value)


def with_any_text(space: Any) -> Any:
    if isinstance(space, spaces.Dict):
        return spaces.Dict([(key, with_any_text(part)) for key, part in space.items()])
    if isinstance(space, spaces.Tuple | spaces.OneOf):
        return type(space)([*map(with_any_text, space.spaces)])
    if isinstance(space, spaces.Sequence) and not space.stack:
        return spaces.Sequence(with_any_text(space.feature_space))
    return Opaque() if isinstance(space, spaces.Text) else space


@singledispatch
def parse(space: Any, data: Any, field: str) -> Any:
    """Raises InvalidField. An opaque space takes any JSON as it is."""
    return data


@parse.register(spaces.Box)
@parse.register(spaces.MultiDiscrete)
@parse.register(spaces.MultiBinary)
def _array(space: Any, data: Any, field: str) -> Any:
    numbers = _numbers(data, space.shape, space.dtype.kind, field)
    try:
        with np.errstate(over="raise"):
            return _member(space, np.array(numbers, space.dtype).reshape(space.shape), field)
    except ArithmeticError:
        raise InvalidField(field, f"a number does not fit {space.dtype}") from None


@parse.register(spaces.Discrete)
def _discrete(space: Any, data: Any, field: str) -> Any:
    first, last = int(space.start), int(space.start) + int(space.n) - 1
    if type(data) is not int or not first <= data <= last:
        raise InvalidField(field, f"expected an integer from {first} to {last}")
    return space.dtype.type(data)


@parse.register(spaces.Text)
def _text(space: Any, data: Any, field: str) -> Any:
    return _member(space, data, field)


@parse.register(spaces.Dict)
def _dict(space: Any, data: Any, field: str) -> Any:
    _check_fields(data, [str(key) for key in space.spaces], field)
    return {key: parse(part, data[str(key)], f"{field}.{key}") for key, part in space.items()}


@parse.register(spaces.Tuple)
def _tuple(space: Any, data: Any, field: str) -> Any:
    pairs = enumerate(zip(space.spaces, _list(data, field, len(space.spaces)), strict=True))
    return tuple(parse(part, item, f"{field}[{index}]") for index, (part, item) in pairs)


@parse.register(spaces.OneOf)
def _one_of(space: Any, data: Any, field: str) -> Any:
    choice, value = _list(data, field, 2)
    index = parse(spaces.Discrete(len(space.spaces)), choice, f"{field}[0]")
    return index, parse(space.spaces[index], value, f"{field}[1]")


@parse.register(spaces.Sequence)
def _sequence(space: Any, data: Any, field: str) -> Any:
    if space.stack:
        return _stacked(space.feature_space, data, field)
    return _each(space.feature_space, data, field)


@parse.register(spaces.Graph)
def _graph(space: Any, data: Any, field: str) -> Any:
    _check_fields(data, ["nodes", "edges", "edge_links"], field)
    nodes, edges, links = _stacked(space.node_space, data["nodes"], f"{field}.nodes"), None, None
    if data["edges"] is not None or data["edge_links"] is not None:
        if space.edge_space is None:
            raise InvalidField(f"{field}.edges", "expected null, since the graph has no edges")
        edges = _stacked(space.edge_space, data["edges"], f"{field}.edges")
        link = spaces.Box(0, 2**31 - 1, (2,), np.int32)
        links = _stacked(link, data["edge_links"], f"{field}.edge_links")
    return _member(space, spaces.GraphInstance(nodes, edges, links), field)


def _each(space: Any, data: Any, field: str) -> tuple[Any, ...]:
    return tuple(parse(space, item, f"{field}[{i}]") for i, item in enumerate(_list(data, field)))


def _stacked(space: Any, data: Any, field: str) -> Any:
    """Members of `space` laid out as Gymnasium batches them: one list for each leaf."""
    if isinstance(space, spaces.Dict):
        _check_fields(data, [str(key) for key in space.spaces], field)
        return {k: _stacked(part, data[str(k)], f"{field}.{k}") for k, part in space.spaces.items()}
    if isinstance(space, spaces.Tuple):
        items = _list(data, field, len(space.spaces))
        return tuple(
            _stacked(part, items[i], f"{field}[{i}]") for i, part in enumerate(space.spaces)
        )
    return stack(space, _each(space, data, field))


def _numbers(data: Any, shape: tuple[int, ...], kind: str, field: str) -> Any:
    if shape:
        items = enumerate(_list(data, field, shape[0]))
        return [_numbers(item, shape[1:], kind, f"{field}[{index}]") for index, item in items]
    if kind == "f" and isinstance(data, str) and data in _SPELT:
        return _SPELT[data]
    types, name = {"f": ((int, float), "a number"), "b": ((bool,), "true or false")}.get(
        kind, ((int,), "an integer")
    )
    if type(data) not in types:
        raise InvalidField(field, f"expected {name}")
    return data


def _list(data: Any, field: str, length: int | None = None) -> list[Any]:
    if not isinstance(data, list) or length not in (None, len(data)):
        raise InvalidField(field, "expected a list" + ("" if length is None else f" of {length}"))
    return data


def _check_fields(data: Any, names: list[str], field: str) -> None:
    if not isinstance(data, dict):
        raise InvalidField(field, f"expected an object with {names}")
    for name in [*names, *data]:
        if name not in data or name not in names:
            raise InvalidField(f"{field}.{name}", "missing" if name in names else "no such field")


def _member(space: Any, value: Any, field: str) -> Any:
    if not space.contains(value):
        raise InvalidField(field, f"not in {str(space)[:200]}")
    return value
