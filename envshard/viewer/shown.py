"""Any recorded value as text and pictures, for people, and as JSON, for programs."""

import base64
import io
import json
import math
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from envshard.adapters import content
from envshard.formats import values


class Shown(NamedTuple):
    text: str
    pictures: list[bytes]  # As PNG.

    @property
    def urls(self) -> list[str]:
        return [f"data:image/png;base64,{base64.b64encode(e).decode()}" for e in self.pictures]


def show(value: Any) -> Shown:
    """As a model would have been shown it."""
    if isinstance(value, np.ndarray) and not content.is_picture(value):
        return Shown(np.array2string(value, 10**6, 4, True, ", "), [])
    with suppress(ValueError, TypeError, LookupError, AttributeError, OSError):
        if isinstance(found := content.to_content(value), str):
            return Shown(values.printable(found), [])
        text = "\n".join(block["text"] for block in found if "text" in block)
        return Shown(values.printable(text), [*map(_png, content.images_in(found))])
    return Shown(as_text(value), [])  # It only looked like one of those forms.


def as_text(value: Any) -> str:
    found = as_json(value)
    return found if isinstance(found, str) else json.dumps(found, ensure_ascii=False)


def as_json(value: Any) -> Any:
    """JSON has no NaN and no infinity, so they become None."""
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind != "c":
        found = value.tolist()
        return found if value.dtype.kind in "biu" else as_json(found)
    if isinstance(value, Mapping):
        return {as_text(key): as_json(each) for key, each in value.items()}
    if isinstance(value, list | tuple | set | frozenset):
        return [*map(as_json, value)]
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, bytes | bytearray):
        return base64.b64encode(value).decode()
    return value if isinstance(value, int | None) else values.printable(str(value))


def tool_call(action: Any) -> tuple[str, dict[str, Any]] | None:
    match action:
        case {"tool": str(name), "arguments": dict(arguments)}:
            return values.printable(name), as_json(arguments)
    return None


def _png(image: Any) -> bytes:
    image.save(file := io.BytesIO(), "PNG")
    return file.getvalue()
