"""Any observation as a message's content: text, or a list of text and image blocks.

An image block is `{"type": "image", "image": PIL_IMAGE}`, as TRL and verl take it.
"""

import base64
import importlib
import io
import json
import re
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

Block = dict[str, Any]
Content = str | list[Block]

_ADDRESS = re.compile(r" at 0x[0-9a-f]+")
_SMALLEST_PICTURE = 32  # Pixels a side. A smaller array is a grid of symbols, as in MiniGrid.
_BLOCK_TYPES = "text", "image", "image_url"


def to_content(observation: Any) -> Content:
    if is_picture(observation):
        return [_image_block(observation)]
    if are_blocks(observation):
        return join(map(_from_block, observation), "")
    if is_conversation(observation):
        return join(to_content(each["content"]) for each in observation)
    if isinstance(observation, str | None):
        return observation or ""
    if not isinstance(observation, Mapping):
        return _dumps(observation)
    if observation.keys() >= {"tool_name", "result", "error"}:  # MCP's form of a tool's result.
        return _tool_result(observation["result"], observation["error"])
    pictures = [_image_block(value) for value in observation.values() if is_picture(value)]
    rest = {str(key): value for key, value in observation.items() if not is_picture(value)}
    return join([pictures, _fields_as_text(rest)])


def to_text(observation: Any) -> str:
    """The observation's text, without its images."""
    content = to_content(observation)
    return content if isinstance(content, str) else "\n".join(b.get("text", "") for b in content)


def join(parts: Iterable[Content], separator: str = "\n\n") -> Content:
    """Returns text, or a list of blocks if any part has an image."""
    joined: list[Block] = []
    for part in filter(None, parts):
        for at, block in enumerate([_text_block(part)] if isinstance(part, str) else part):
            if joined and joined[-1]["type"] == block["type"] == "text":
                between = "" if at else separator
                joined[-1] = _text_block(joined[-1]["text"] + between + block["text"])
            else:
                joined.append(block)
    if any(block["type"] != "text" for block in joined):
        return joined
    return "".join(block["text"] for block in joined)


def images_in(content: Content) -> list[Any]:
    return [] if isinstance(content, str) else [b["image"] for b in content if "image" in b]


def with_images(blocks: list[Block]) -> list[Block]:
    """Images travel as arrays. This turns each such block's array back into a PIL image."""
    return [block | _image_block(block["image"]) if "image" in block else block for block in blocks]


def with_urls(content: Content) -> Content:
    """The content in OpenAI's form, which has each image in a URL."""
    if isinstance(content, str):
        return content
    return [_url_block(block["image"]) if "image" in block else block for block in content]


def is_picture(value: Any) -> bool:
    if not (isinstance(value, np.ndarray) and value.dtype == np.uint8 and value.ndim == 3):
        return False
    return value.shape[2] in (3, 4) and min(value.shape[:2]) >= _SMALLEST_PICTURE


def are_blocks(value: Any) -> bool:
    if not (isinstance(value, list) and value):
        return False
    kinds = (each.get("type") if isinstance(each, Mapping) else None for each in value)
    return all(
        isinstance(kind, str) and kind in _BLOCK_TYPES and (kind in each or "data" in each)
        for kind, each in zip(kinds, value, strict=True)
    )


def is_conversation(value: Any) -> bool:
    return isinstance(value, list) and all(
        isinstance(each, Mapping) and "role" in each and "content" in each for each in value
    )


def as_json(value: Any) -> Any:
    """For the `default` of `json.dumps`."""
    if hasattr(value, "__array__") or hasattr(value, "__array_interface__"):
        return np.asarray(value).tolist()
    return _ADDRESS.sub("", str(value))  # A memory address would differ between processes.


def _fields_as_text(fields: dict[str, Any]) -> str:
    if len(fields) == 1 and isinstance(only := next(iter(fields.values())), str):
        return only if "error" not in fields else json.dumps(fields)
    return _dumps(fields) if fields else ""


def _tool_result(result: Any, error: Any) -> Content:
    if error:
        return json.dumps({"error": error["message"]})
    if not (parts := result.get("content") if isinstance(result, Mapping) else None):
        return to_content(result)
    return join(
        (_from_block(p) if p.get("type") == "image" else p.get("text", "") for p in parts), "\n"
    )


def _from_block(block: Mapping[str, Any]) -> Content:
    """MCP has an image in Base64, and OpenAI in a URL. Only a `data:` URL is opened."""
    if block["type"] == "text":
        return str(block.get("text", ""))
    if "image" in block:
        return [_image_block(block["image"])]
    url = block.get("image_url")
    url = url.get("url", "") if isinstance(url, Mapping) else url
    if url and not url.startswith("data:"):
        return str(url)
    encoded = url.partition(",")[2] if url else block["data"]
    return [_image_block(_pillow().open(io.BytesIO(base64.b64decode(encoded))).convert("RGB"))]


def _image_block(image: Any) -> Block:
    is_array = isinstance(image, np.ndarray)
    return {"type": "image", "image": _pillow().fromarray(image) if is_array else image}


def _url_block(image: Any) -> Block:
    if not isinstance(url := image, str):
        image.save(file := io.BytesIO(), "PNG")
        url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
    return {"type": "image_url", "image_url": {"url": url}}


def _text_block(text: str) -> Block:
    return {"type": "text", "text": text}


def _dumps(value: Any) -> str:
    return json.dumps(value, default=as_json, ensure_ascii=False)


def _pillow() -> Any:
    return importlib.import_module("PIL.Image")  # Late, since most envs show no image.
