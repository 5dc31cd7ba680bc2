"""Describes a tool class's methods: as JSON schemas, and as they are written."""

import inspect
import re
import typing
from collections.abc import Callable
from types import NoneType, SimpleNamespace, UnionType
from typing import Any

from envpod.worker.envs.libraries.base import Unservable, signature_of, tool_schema

_SECTION = re.compile(r"^(Args|Returns|Raises):[ \t]*$", re.MULTILINE)
_ARGUMENT = re.compile(r"^\s+(\w+)(?: \(.*?\))?:(.*?)(?=^\s+\w+(?: \(.*?\))?:|\Z)", re.M | re.S)
_PLAIN: dict[Any, str] = {str: "string", int: "integer", float: "number", bool: "boolean"}
_PLAIN |= {NoneType: "null", Any: "any"}
_FOREIGN = {("PIL.Image", "Image"): "image", ("torch", "Tensor"): "tensor"}


def source(method: Callable[..., Any]) -> dict[str, Any] | None:
    """The method's docstring and type hints, for TRL to make its own schema from. None if a hint
    cannot be described."""
    try:
        hints = {name: _as_written(hint) for name, hint in _hints(method).items()}
    except LookupError:
        return None
    return {"doc": inspect.getdoc(method), "hints": hints}


def _as_written(hint: Any) -> list[Any]:
    origin, parts = typing.get_origin(hint), typing.get_args(hint)
    if origin is None:
        name = getattr(hint, "__module__", ""), getattr(hint, "__name__", "")
        return [_PLAIN.get(hint) or _FOREIGN.get(name, "object")]
    if origin is typing.Literal and all(type(part) in _PLAIN for part in parts):
        return ["literal", *parts]
    if origin in (typing.Union, UnionType):
        return ["union", *map(_as_written, parts)]
    if origin in (list, dict) or (origin is tuple and len(parts) != 1 and ... not in parts):
        return [origin.__name__, *map(_as_written, parts)]
    raise LookupError(hint)


def schema(name: str, method: Callable[..., Any]) -> dict[str, Any]:
    summary, sections = _sections(method)
    texts = {
        key: " ".join(text.split()) for key, text in _ARGUMENT.findall(sections.get("Args", ""))
    }
    hints, properties, required = _hints(method), {}, []
    definitions: dict[str, Any] = {}
    for key, parameter in signature_of(method).parameters.items():
        if key not in hints:
            raise Unservable(f"the argument {key!r} of the tool {name} has no type hint")
        own = _json_schema(hints[key])
        definitions |= own.pop("$defs", {})  # References to definitions start at the schema's root.
        properties[key] = own | {"description": texts.get(key, "")}
        if parameter.default is parameter.empty:
            required.append(key)
    parameters = {"type": "object", "properties": properties, "required": required}
    if definitions:
        parameters["$defs"] = definitions
    return tool_schema(name, summary.strip(), parameters)


def returns(method: Callable[..., Any]) -> dict[str, Any] | None:
    """The schema of the return value. OpenAI's format omits it, but TRL shows it to the model."""
    if (hint := _hints(method).get("return")) is None:
        return None
    return _json_schema(hint) | {"description": _sections(method)[1].get("Returns", "").strip()}


def _hints(method: Callable[..., Any]) -> dict[str, Any]:
    """A name that only type checkers import stands for any value."""
    signature, unknown = signature_of(method), dict[str, Any]()
    hints = {name: each.annotation for name, each in signature.parameters.items()}
    hints["return"] = signature.return_annotation
    hints = {name: hint for name, hint in hints.items() if hint is not signature.empty}
    written = SimpleNamespace(__annotations__=hints)
    namespace = getattr(inspect.unwrap(method), "__globals__", {})
    while True:
        try:
            return typing.get_type_hints(written, namespace, unknown)
        except NameError as error:
            if not error.name or error.name in unknown:
                raise
            unknown[error.name] = Any


def _sections(method: Callable[..., Any]) -> tuple[str, dict[str, str]]:
    summary, *rest = _SECTION.split(inspect.getdoc(method) or "")
    return summary, dict(zip(rest[::2], rest[1::2], strict=True))


def _json_schema(hint: Any) -> dict[str, Any]:
    from pydantic import PydanticUserError, TypeAdapter

    try:
        return TypeAdapter(hint).json_schema()
    except PydanticUserError:  # A class of the env's own.
        return {"type": "object"}
