"""Reads an image's layer, for the fork server to write."""

import os
import posixpath
import stat
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from envshard.sandbox.archives import TAR_KINDS
from envshard.sandbox.inside.messages import Contents, Item, Owners
from envshard.sandbox.runtimes import fork_server

if sys.version_info >= (3, 14):
    import tarfile

    from compression.zstd import ZstdError
else:
    from backports.zstd import ZstdError, tarfile

BROKEN = tarfile.TarError, ZstdError

_KINDS = {kind: mode for mode, kind in TAR_KINDS.items()}
_ATTRIBUTE = "SCHILY.xattr."


def unpack(archive: Path, folder: Path, is_flat: bool, most_bytes: int, owners: Owners) -> int:
    """Returns the bytes written. With no range of ids, the files' owners go into `owners`."""
    size, has_owners = 0, not fork_server.current().why_no_range

    def items() -> Iterator[tuple[Item, Contents]]:
        nonlocal size
        with tarfile.open(archive) as members:
            for member in members:
                if (size := size + member.size + 512) > most_bytes:
                    raise OverflowError
                if not (member.ischr() or member.isblk()):
                    file = members.extractfile(member) if member.isfile() else None
                    contents = iter(partial(file.read, 2**20), b"") if file else ()
                    item = _item(member)
                    if not has_owners:
                        owners[item.path] = member.uid, member.gid
                        item = item._replace(owner=None, attributes={})
                    yield item, contents

    fork_server.current().feed(("unpack", str(folder), is_flat), (), items())
    return size


def _item(member: tarfile.TarInfo) -> Item:
    attributes = {
        key.removeprefix(_ATTRIBUTE): os.fsencode(value)
        for key, value in member.pax_headers.items()
        if key.startswith(_ATTRIBUTE)
    }
    return Item(
        _inside(member.name),
        _KINDS.get(member.type, stat.S_IFREG) | stat.S_IMODE(member.mode),
        int(member.mtime * 10**9),
        (member.uid, member.gid),
        os.fsencode(member.linkname) if member.issym() else b"",
        _inside(member.linkname) if member.islnk() else b"",
        attributes or None,
    )


def _inside(name: str) -> bytes:
    return os.fsencode(posixpath.normpath("/" + name.lstrip("/")).rstrip("/"))
