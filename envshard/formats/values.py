"""Python and NumPy values as MessagePack, with their types kept and nothing unpickled.

None, bools, floats, text, bytes, 64-bit integers and dicts with text keys are encoded as they are.
Every other value is an array that starts with a tag, so a tuple does not come back as a list.
"""

import re
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any

import msgspec
import numpy as np
from gymnasium.spaces import GraphInstance, Space

from envshard.errors import ProtocolError
from envshard.formats import MAX_DEPTH, check_size, foreign, spaces

EMPTY_DICT, NONE = b"\x80", b"\xc0"

_pack = msgspec.msgpack.Encoder().encode
_unpack = msgspec.msgpack.Decoder().decode

_PLAIN = frozenset({type(None), bool, float, bytes})
_OWN_FORM = _PLAIN | {str, int}  # MessagePack decodes these to their final form.
_FLOAT64 = np.float64
_COLLECTIONS: dict[str, Any] = {"list": list, "tuple": tuple, "set": set, "frozenset": frozenset}
_DTYPE = re.compile(r"[<>|][biufcSUMm]\d{1,9}(\[\w{1,8}\])?")
_BIT_GENERATORS = ("PCG64", "PCG64DXSM", "MT19937", "Philox", "SFC64")
_TOO_DEEP = f"a value is nested deeper than the limit of {MAX_DEPTH} levels"

OnRepr = Callable[[str], None]


class CannotTravel(TypeError):
    """A value has no form on the wire."""


def encode(value: Any) -> bytes:
    """Equal values give equal bytes in every process, so a checksum of them means something."""
    if type(value) is np.ndarray and value.flags.c_contiguous and value.dtype.kind in "biuf":
        # The usual observation: one copy, and no walk.
        return array_header(value.dtype, value.shape) + value.data
    return _pack(_lower(value, 0, None))


def check_fits(what: str, size: int) -> None:
    """Raise ValueError unless an item that holds this many bytes fits a message."""
    check_size(size + 1024, what, ValueError)


def encode_checked(what: str, value: Any) -> bytes:
    encoded = encode(value)
    check_fits(what, len(encoded))
    return encoded


def encode_sorted(value: Any) -> bytes:
    """As `encode`, but the order of a dict's keys makes no difference."""

    def in_order(node: Any) -> Any:
        if isinstance(node, dict):
            return {key: in_order(node[key]) for key in sorted(node, key=repr)}
        return [*map(in_order, node)] if isinstance(node, list | tuple) else node

    return encode(in_order(value))


def encode_info(info: Any) -> bytes:
    """As `encode`, but what cannot travel is replaced by its repr."""
    try:  # First without tracking each value's key, since that doubles the cost.
        return _pack(_lower(info, 0, None))
    except CannotTravel:
        return _pack(_lower(_without_cycles(info), 0, "info"))


class _Repr(str):
    """The repr of a value that refers back to itself."""


def _without_cycles(info: Any) -> Any:
    if not isinstance(info, dict):
        return info if (text := foreign.repr_if_cyclic(info)) is None else _Repr(text)
    texts = {key: foreign.repr_if_cyclic(part) for key, part in info.items()}
    return {key: info[key] if text is None else _Repr(text) for key, text in texts.items()}


def decode(data: bytes, on_repr: OnRepr | None = None) -> Any:
    """`on_repr` is told the key of each value that `encode_info` replaced."""
    try:
        return _lift(_unpack(data), 0, on_repr)
    except ProtocolError:
        raise
    except RecursionError:
        raise ProtocolError(_TOO_DEEP) from None
    except Exception as error:  # NumPy and Gymnasium refuse bad arguments with many types.
        raise ProtocolError(f"malformed value: {error}") from error


@lru_cache(maxsize=1024)
def array_header(dtype: np.dtype[Any], shape: tuple[int, ...] | None) -> bytes:
    """What precedes the buffer of an encoded array, or of a NumPy scalar if `shape` is None."""
    size = dtype.itemsize * int(np.prod(shape or ()))
    fields = ["scalar", dtype.str] if shape is None else ["array", dtype.str, shape]
    packed = _pack([*fields, bytes(size)])
    return packed[: len(packed) - size]


def _lower(value: Any, depth: int, key: str | None) -> Any:
    """`key` is the value's place in an info, or None outside one."""
    kind = type(value)
    if kind in _PLAIN:
        return value
    if kind is str:
        return value if value.isascii() else _lower_text(value)
    if kind is _FLOAT64:  # The usual NumPy scalar, in a tenth of the time of the others.
        return ["float64", float(value)]
    if kind is int:
        if -(2**63) <= value < 2**64:
            return value
        return ["int", value.to_bytes(value.bit_length() // 8 + 1, "big", signed=True)]
    if isinstance(value, np.generic) and value.dtype.kind not in "OV":
        return ["scalar", value.dtype.str, value.tobytes()[: value.dtype.itemsize]]
    try:
        if depth >= MAX_DEPTH:
            raise CannotTravel(_TOO_DEEP)
        return _lower_compound(value, depth + 1, key)
    except CannotTravel:
        if key is None:
            raise
        return ["repr", printable(key), printable(repr(value))]


def _lower_text(text: str) -> Any:
    try:
        text.encode()
    except UnicodeEncodeError:  # Tokenizers can emit half of a surrogate pair.
        return ["str", text.encode(errors="surrogatepass")]
    return text


def printable(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()


def _lower_compound(value: Any, depth: int, key: str | None) -> Any:
    if isinstance(value, np.ndarray):
        if value.dtype.kind == "O":
            return ["objects", value.shape, *(_lower(item, depth, key) for item in value.flat)]
        if value.dtype.kind in "biufcSUMm":
            return ["array", value.dtype.str, value.shape, np.asarray(value).tobytes()]
        raise CannotTravel(f"an array of dtype {value.dtype} cannot travel")
    if type(value) is dict:
        return _lower_mapping(value, depth, key)
    if isinstance(value, Space) or type(value).__module__.startswith("gym.spaces."):
        return ["space", _lower(spaces.describe(foreign.from_gym(value)), depth, None)]
    if isinstance(value, list | tuple):
        sequence = "list" if isinstance(value, list) else "tuple"
        tag = "graph" if isinstance(value, GraphInstance) else sequence
        return [tag, *(_lower(item, depth, key) for item in value)]
    if isinstance(value, Mapping):
        return _lower_mapping(value, depth, key)
    if isinstance(value, set | frozenset):
        members = sorted((_lower(item, depth, key) for item in value), key=_pack)
        return ["set" if isinstance(value, set) else "frozenset", *members]
    if isinstance(value, complex):
        return ["complex", value.real, value.imag]
    if isinstance(value, bytearray):
        return ["bytearray", bytes(value)]
    if isinstance(value, np.random.Generator):
        return ["generator", _lower(value.bit_generator.state, depth, None)]
    # A subclass of a plain type, such as an IntEnum, arrives as that type.
    if type(value) is _Repr:
        return ["repr", printable(key or ""), printable(value)]
    if isinstance(value, str):
        return _lower_text(str.__str__(value))
    base: Any
    for base in (int, float, bytes):
        if isinstance(value, base):
            return _lower(base(value), depth, key)
    if typed := foreign.to_typed(value):
        return ["typed", typed[0], _lower(typed[1], depth, None)]
    try:
        plain = foreign.plain(value)
    except Exception as error:  # Its own conversion may raise anything.
        raise CannotTravel(f"a {type(value).__qualname__} cannot travel: {error}") from error
    if plain is not foreign.NOT_FOREIGN and not isinstance(value, np.generic):
        return _lower(plain, depth, key)
    raise CannotTravel(f"a value of type {type(value).__qualname__} cannot travel")


def _lower_mapping(value: Mapping[Any, Any], depth: int, key: str | None) -> Any:
    items = {name: _lower(item, depth, key and f"{key}[{name!r}]") for name, item in value.items()}
    for name in items:
        if type(name) is not str or not name.isascii():
            return ["dict", *([_lower(name, depth, key), item] for name, item in items.items())]
    return items


def _lift(node: Any, depth: int, on_repr: OnRepr | None) -> Any:
    kind = type(node)
    if kind in _OWN_FORM:
        return node
    if kind is list:
        tag = node[0]
        if tag == "float64" and type(node[1]) is float:
            return _FLOAT64(node[1])
        if tag == "scalar":
            dtype = dtype_named(node[1])
            if not dtype.itemsize:
                return dtype.type()
            (scalar,) = np.frombuffer(node[2], dtype)
            return scalar
        if tag == "int":
            return int.from_bytes(_binary(node[1]), "big", signed=True)
        if tag == "str":
            return _binary(node[1]).decode(errors="surrogatepass")
        if tag == "repr":
            if on_repr:
                on_repr(str(node[1]))
            return str(node[2])
    if depth >= MAX_DEPTH:
        raise ProtocolError(_TOO_DEEP)
    if kind is dict:
        if _OWN_FORM.issuperset(map(type, node.values())):
            return node
        return {name: _lift(item, depth + 1, on_repr) for name, item in node.items()}
    if kind is list:
        return _lift_compound(node[0], node[1:], depth + 1, on_repr)
    raise ValueError("MessagePack extension types are not used")


def _lift_compound(tag: str, fields: list[Any], depth: int, on_repr: OnRepr | None) -> Any:
    if tag == "array":
        dtype, shape, buffer = fields
        return np.frombuffer(buffer, dtype_named(dtype)).reshape(shape).copy()
    if tag == "dict":
        return {_lift(name, depth, on_repr): _lift(item, depth, on_repr) for name, item in fields}
    if tag == "objects":
        items = (_lift(item, depth, on_repr) for item in fields[1:])
        return np.fromiter(items, object, len(fields) - 1).reshape(fields[0])
    members = [_lift(item, depth, on_repr) for item in fields]
    if tag in _COLLECTIONS:
        return _COLLECTIONS[tag](members)
    match tag, members:
        case "graph", [nodes, edges, links]:
            return GraphInstance(nodes, edges, links)
        case "complex", [float(real), float(imaginary)]:
            return complex(real, imaginary)
        case "bytearray", [bytes(buffer)]:
            return bytearray(buffer)
        case "space", [description]:
            return spaces.build(description)
        case "typed", [str(kind), content]:
            return foreign.from_typed(kind, content)
        case "generator", [state]:
            return generator_from(state)
    raise ValueError(f"unknown tag or wrong fields: {str(tag)[:40]!r}")


def generator_from(state: dict[str, Any]) -> np.random.Generator:
    name = state["bit_generator"]
    if name not in _BIT_GENERATORS:
        raise ValueError(f"unknown bit generator {name!r}")
    bits = getattr(np.random, name)(0)
    bits.state = checked_state(state)
    return np.random.Generator(bits)


def checked_state(state: dict[str, Any]) -> dict[str, Any]:
    """NumPy trusts a generator's position, and would read memory that is not the generator's."""
    if not (0 <= state["state"].get("pos", 0) <= 624 and 0 <= state.get("buffer_pos", 0) <= 4):
        raise ProtocolError("a generator's position is out of range")
    return state


def _binary(node: Any) -> bytes:
    if type(node) is not bytes:
        raise ValueError("expected binary data")
    return node


@lru_cache(maxsize=256)
def dtype_named(name: str) -> np.dtype[Any]:
    if not _DTYPE.fullmatch(name):
        raise ValueError(f"dtype {name[:40]!r} is not allowed")
    return np.dtype(name)
