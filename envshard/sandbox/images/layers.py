"""Unpacks an image's layer into a folder that an overlay can stack."""

import os
import stat
import tarfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO

from envshard.sandbox import site
from envshard.sandbox.writing import Writer, inside

_DELETED, _EMPTIED = b".wh.", b".wh..wh..opq"
_SET_ID = stat.S_ISUID | stat.S_ISGID


def unpack(archive: Path, folder: Path, below: Sequence[Path], most_bytes: int) -> int:
    """`below` are the earlier layers, the lowest first. Returns the bytes that it has written."""
    writer, size = Writer(folder), 0
    with tarfile.open(archive) as members:
        for member in members:
            size += member.size + 512
            if size > most_bytes:
                raise OverflowError
            site.current.extend_deadline()
            _add(writer, member, members, below)
    writer.finish()
    return size


def _add(
    writer: Writer, member: tarfile.TarInfo, members: tarfile.TarFile, below: Sequence[Path]
) -> None:
    name, target = inside(os.fsencode(member.name)), os.fsencode(member.linkname)
    parent, last = os.path.split(name)
    mode, mtime = member.mode & ~_SET_ID, int(member.mtime * 10**9)
    if last == _EMPTIED:
        writer.make_opaque(parent)
    elif last.startswith(_DELETED):
        writer.node(os.path.join(parent, last.removeprefix(_DELETED)), stat.S_IFCHR)
    elif member.isdir():
        writer.folder(name, mode | 0o700, mtime)  # Root in a container is bound by no mode.
    elif member.issym():
        writer.symlink(name, target, mtime)
    elif member.islnk() and not writer.has_file(target) and (path := _find(target, below)):
        with open(path, "rb") as file:
            writer.file(name, _chunks(file), mode | 0o400, mtime)
    elif member.islnk():
        writer.hard_link(name, target)
    elif member.isfile():
        contents = members.extractfile(member)
        assert contents is not None
        writer.file(name, _chunks(contents), mode | 0o400, mtime)
    elif member.isfifo():
        writer.node(name, stat.S_IFIFO | mode, mtime)


def _find(name: bytes, below: Sequence[Path]) -> Path | None:
    """A file of an earlier layer, reached by no link."""
    paths = (layer / os.fsdecode(inside(name)) for layer in reversed(below))
    return next((path for path in paths if path.resolve() == path and path.is_file()), None)


def _chunks(file: IO[bytes]) -> Iterator[bytes]:
    return iter(lambda: file.read(2**20), b"")
