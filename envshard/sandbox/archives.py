"""Turns the files that users give into a stream for a sandbox, and a stream into a tar file."""

import base64
import codecs
import io
import os
import posixpath
import stat
import tarfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from envshard.sandbox.inside.messages import Contents, Item, Stream

MAX_TRANSFER_BYTES = 128 * 2**20
TAR_KINDS = {
    stat.S_IFREG: tarfile.REGTYPE,
    stat.S_IFDIR: tarfile.DIRTYPE,
    stat.S_IFLNK: tarfile.SYMTYPE,
    stat.S_IFIFO: tarfile.FIFOTYPE,
}

Files = Mapping[str, Any]
"""By name: text, bytes, or a dict with a `mode` and `text`, `base64`, `link` or `folder`."""


def read_folder(folder: Path) -> dict[str, Any]:
    """The folder's contents as `Files` that can be written as JSON. Links are not followed."""
    if not folder.is_dir():
        raise ValueError(f"{folder} is no folder")
    found: dict[str, Any] = {}
    for path in sorted(folder.rglob("*")):
        name, mode = path.relative_to(folder).as_posix(), path.lstat().st_mode & 0o777
        if path.is_symlink():
            found[name] = {"link": os.readlink(path)}
        elif path.is_file():
            found[name] = describe(path.read_bytes(), mode)
        elif path.is_dir() and not any(path.iterdir()):
            found[name] = {"folder": True, "mode": mode}
    return found


def describe(contents: bytes, mode: int) -> dict[str, Any]:
    try:
        return {"text": contents.decode(), "mode": mode}
    except UnicodeDecodeError:
        return {"base64": base64.b64encode(contents).decode(), "mode": mode}


def runnable(name: str, given: Any) -> Any:
    """Strips a script's byte-order mark and Windows line endings, with which it cannot run."""
    item, contents = _item(name, given, "/")
    contents = contents.removeprefix(codecs.BOM_UTF8)
    is_script = name.endswith((".sh", ".bash")) or contents.startswith(b"#!")
    is_binary = b"\0" in contents  # A self-extracting script ends in an archive.
    if is_binary or not (stat.S_ISREG(item.mode) and is_script):
        return given
    return describe(contents.replace(b"\r\n", b"\n"), stat.S_IMODE(item.mode))


def stream(files: Files, folder: str) -> list[tuple[Item, Contents]]:
    """Names that are not absolute start from `folder`."""
    if not isinstance(files, Mapping):
        raise TypeError(f"files must map names to contents, and cannot be {files!r:.80}")
    # Arrow gives each row every name that any row has, with None for the files that it lacks.
    items = (_item(name, given, folder) for name, given in files.items() if given is not None)
    return [(item, [contents]) for item, contents in items]


def as_tar(found: Stream) -> bytes:
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w", format=tarfile.GNU_FORMAT) as archive:
        for item, contents in found:
            if kind := TAR_KINDS.get(stat.S_IFMT(item.mode)):
                member = tarfile.TarInfo(os.fsdecode(b"." + item.path))
                member.type, member.mode = kind, stat.S_IMODE(item.mode)
                member.mtime, member.linkname = item.mtime_ns // 10**9, os.fsdecode(item.target)
                member.uid, member.gid = item.owner or (0, 0)
                data = bytearray()
                for piece in contents:
                    data += bytes(piece)
                    check_size(packed.tell() + len(data))
                member.size = len(data)
                archive.addfile(member, io.BytesIO(data))
    return packed.getvalue()


def check_size(size: int) -> None:
    if size > MAX_TRANSFER_BYTES:
        raise OSError(f"it is over {MAX_TRANSFER_BYTES >> 20} MiB")


def _item(name: Any, given: Any, folder: str) -> tuple[Item, bytes]:
    is_name = isinstance(name, str) and name and "\0" not in name
    if not (path := is_name and posixpath.normpath(posixpath.join(folder, name)).lstrip("/")):
        raise ValueError(f"{name!r} is no name of a file")
    kind, mode, contents, target = stat.S_IFREG, 0o644, b"", ""
    match given:
        case bytes():
            contents = given
        case str(text) | {"text": str(text)}:
            contents = text.encode()
        case {"base64": str(text)}:
            contents = base64.b64decode(text, validate=True)
        case {"link": str(target)}:
            kind = stat.S_IFLNK
        case {"folder": True}:
            kind, mode = stat.S_IFDIR, 0o755
        case _:
            raise TypeError(f"the file {name!r} must be text or bytes, not {given!r:.80}")
    if isinstance(given, Mapping) and given.get("mode") is not None:
        if type(given["mode"]) is not int:
            raise TypeError(f"the mode of {name!r} must be a number, such as 0o755")
        mode = given["mode"] & 0o777
    return Item(os.fsencode(f"/{path}"), kind | mode, target=os.fsencode(target)), contents
