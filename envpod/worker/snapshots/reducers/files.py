"""Keeps a text file that an env reads from, with its position. The copy reads it from memory."""

import io
import os
import pickle
from typing import Any

_NEWLINES = None, "", "\n", "\r\n", "\r"


class _Content(io.BytesIO):
    name: Any = None


def reduce(file: "io.TextIOWrapper[Any]") -> Any:
    if file.closed or not file.readable():
        return NotImplemented
    name = getattr(file, "name", None)
    is_on_disk = not isinstance(file.buffer, io.BytesIO) and isinstance(name, str | os.PathLike)
    if is_on_disk and file.writable():
        raise pickle.PicklingError(f"a copy's writes would not reach the open file {name}")
    position = file.tell()  # Raises if the file is being read by `next`.
    try:
        file.seek(0)
        lines = file.readlines()
        file.buffer.seek(0)
        content = file.buffer.read()
    finally:
        file.seek(position)
    text = content, file.encoding, file.errors
    # A file does not tell which `newline` it was opened with.
    newline = next(each for each in _NEWLINES if _open(*text, each).readlines() == lines)
    return restore, (*text, newline, position, name)


def restore(
    content: bytes, encoding: str, errors: str, newline: str | None, position: int, name: Any
) -> Any:
    file = _open(content, encoding, errors, newline)
    file.buffer.name = name
    file.seek(position)
    return file


def _open(content: bytes, encoding: str, errors: str | None, newline: str | None) -> Any:
    return io.TextIOWrapper(_Content(content), encoding, errors, newline)
