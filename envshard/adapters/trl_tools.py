"""Gives a function the signature and docstring from which TRL reads a tool's schema."""

import importlib
import inspect
import operator
import re
import typing
from functools import reduce
from typing import Any, Literal

_TYPES = {"string": str, "integer": int, "number": float, "boolean": bool, "null": type(None)}
_GENERICS: dict[str, Any] = {"list": list, "tuple": tuple, "dict": dict}
_FOREIGN = {"image": ("PIL.Image", "Image"), "tensor": ("torch", "Tensor")}


def describe(function: Any, schema: dict[str, Any], written: Any, returns: Any) -> Any:
    """`written` has the method's own docstring and type hints, if the shard sent them.

    They are used if the docstring describes every argument, as TRL demands. Otherwise, both are
    made from the JSON schemas of the arguments and of what the tool `returns`.
    """
    properties = schema["parameters"].get("properties", {})
    if written and all(re.search(rf"^\s*{name}:", written["doc"], re.M) for name in properties):
        hints = {name: _from_written(hint) for name, hint in written["hints"].items()}
        function.__doc__ = written["doc"]
    else:
        hints = {name: _from_schema(each) for name, each in properties.items()}
        if returns:
            hints["return"] = _from_schema(returns)
        function.__doc__ = _docstring(schema, properties, returns)
    parameters = [inspect.Parameter("self", inspect.Parameter.POSITIONAL_ONLY)]
    required, kind = schema["parameters"].get("required", ()), inspect.Parameter.KEYWORD_ONLY
    for name in properties:
        default = inspect.Parameter.empty if name in required else None
        parameters.append(inspect.Parameter(name, kind, default=default, annotation=hints[name]))
    function.__name__, function.__annotations__ = schema["name"], hints
    function.__signature__ = inspect.Signature(parameters)
    return function


def _from_written(hint: list[Any]) -> Any:
    kind, *parts = hint
    if kind == "literal":
        return operator.getitem(Literal, tuple(parts))
    inner = tuple(map(_from_written, parts))
    if kind == "union":
        return operator.getitem(typing.Union, inner)
    if kind in _GENERICS:
        return _GENERICS[kind][inner] if inner else getattr(typing, kind.title())
    if kind in _FOREIGN:
        return getattr(importlib.import_module(_FOREIGN[kind][0]), _FOREIGN[kind][1])
    # Each unknown type gets a class of its own, so that a union of two keeps both members.
    return Any if kind == "any" else _TYPES.get(kind) or type("Object", (), {})


def _from_schema(schema: dict[str, Any]) -> Any:
    match schema:
        case {"enum": [*choices]}:
            return operator.getitem(Literal, tuple(choices))
        case {"anyOf": [*kinds]}:
            return reduce(operator.or_, map(_from_schema, kinds))
        case {"type": "array", "items": dict(items)} if items:
            return list[_from_schema(items)]  # type: ignore[misc]
        case {"type": "array"}:
            return list
        case {"type": str(name)} if name in _TYPES:
            return _TYPES[name]
    return dict if "type" in schema or "$ref" in schema else Any


def _docstring(schema: dict[str, Any], properties: dict[str, Any], returns: Any) -> str:
    lines = [schema["description"] or schema["name"]]
    if properties:
        lines += "", "Args:"
    for name, each in properties.items():
        lines.append(f"    {name}: {' '.join((each.get('description') or name).split())}")
    if returns and returns["description"]:
        lines += "", "Returns:", f"    {returns['description']}"
    return "\n".join(lines)
