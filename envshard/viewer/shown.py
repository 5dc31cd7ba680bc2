"""Any recorded value as text and pictures, for people, and as JSON, for programs."""

import base64
import io
import json
import math
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, Literal, NamedTuple

import numpy as np

from envshard.adapters import content
from envshard.formats import values

_SMALLEST_PICTURE, _MOST_STACKED = 32, 8


class Block(NamedTuple):
    kind: Literal["label", "text", "picture"]
    text: str = ""
    png: bytes = b""

    @property
    def url(self) -> str:
        return f"data:image/png;base64,{base64.b64encode(self.png).decode()}"


def show(value: Any) -> list[Block]:
    """Blocks in the value's own order. A label is a message's role, or a field's name."""
    if (picture := as_picture(value)) is not None:
        return [Block("picture", png=as_png(picture))]
    if isinstance(value, np.ndarray):
        return [Block("text", np.array2string(value, 10**6, separator=", ", threshold=2**12))]
    if content.is_conversation(value):
        return [block for message in value for block in _message(message)]
    if isinstance(value, Mapping) and not _is_tool_result(value):
        return [
            b for key, each in value.items() for b in (Block("label", as_text(key)), *_field(each))
        ]
    if isinstance(value, tuple | list) and any(as_picture(each) is not None for each in value):
        return [block for each in value for block in show(each)]
    with suppress(ValueError, TypeError, LookupError, AttributeError, OSError):
        if isinstance(found := content.to_content(value), str):
            return [Block("text", values.printable(found))] if found else []
        return [
            Block("picture", png=_png(each["image"]))
            if "image" in each
            else Block("text", values.printable(each["text"]))
            for each in found
        ]
    return [Block("text", as_text(value))]  # `to_content` failed on the value.


def as_picture(value: Any) -> Any:
    """A colour or grey frame, or a stack of grey frames laid side by side. Otherwise None."""
    if content.is_picture(value):
        return value
    if not (isinstance(value, np.ndarray) and value.dtype == np.uint8):
        return None
    frames = value.squeeze()
    if frames.ndim in (2, 3) and min(frames.shape[-2:]) >= _SMALLEST_PICTURE:
        if frames.ndim == 2:
            return frames
        if len(frames) <= _MOST_STACKED:
            return np.hstack([*frames])
    return None


def as_png(picture: Any) -> bytes:
    from PIL import Image  # Late, since most recordings have no picture.

    return _png(Image.fromarray(picture))


def as_text(value: Any) -> str:
    found = as_json(value)
    return found if isinstance(found, str) else json.dumps(found, ensure_ascii=False)


def as_json(value: Any) -> Any:
    """NaN and the infinities become text, and a dict whose keys would merge a list of pairs."""
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind != "c":
        found = value.tolist()
        return found if value.dtype.kind in "biu" else as_json(found)
    if isinstance(value, Mapping):
        fields = {as_text(key): as_json(each) for key, each in value.items()}
        return fields if len(fields) == len(value) else as_json([*value.items()])
    if isinstance(value, list | tuple | set | frozenset):
        return [*map(as_json, value)]
    if isinstance(value, float):
        return value if math.isfinite(value) else json.dumps(value)
    if isinstance(value, bytes | bytearray):
        return base64.b64encode(value).decode()
    return value if isinstance(value, int | None) else values.printable(str(value))


def tool_call(action: Any) -> tuple[str, dict[str, Any]] | None:
    match action:
        case {"tool": str(name), "arguments": dict(arguments)}:
            return values.printable(name), {as_text(k): as_json(v) for k, v in arguments.items()}
    return None


def _message(message: Mapping[str, Any]) -> list[Block]:
    rest = {key: each for key, each in message.items() if key not in ("role", "content") and each}
    return [Block("label", as_text(message["role"])), *show(message["content"]), *show(rest)]


def _field(value: Any) -> list[Block]:
    blocks = show(value)
    is_compact = isinstance(value, Mapping) and not any(block.png for block in blocks)
    return [Block("text", as_text(value))] if is_compact or not blocks else blocks


def _is_tool_result(value: Mapping[Any, Any]) -> bool:
    """Whether it is a tool's result in MCP's form, with no other field to show."""
    own = {"tool_name", "result", "error"}
    return value.keys() >= own and not any(as_json(value[key]) for key in value.keys() - own)


def _png(image: Any) -> bytes:
    image.save(file := io.BytesIO(), "PNG", compress_level=1)
    return file.getvalue()
