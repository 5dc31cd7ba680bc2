"""Updates git's index in a restored sandbox.

The index notes each file's inode and ctime, which differ in a copy. With the old values, commands
such as `git apply --index` treat every file as changed.
"""

import hashlib
import stat
import struct
from collections.abc import Iterator, Mapping
from contextlib import suppress

from envshard.sandbox import tree
from envshard.sandbox.runtime import Files

_INDEX = b".git/index"
_HEAD = struct.Struct(">10I20sH")  # Two times, device, inode, mode, owners, size, hash and flags.
_EXTENDED = 0x4000


def mend(files: Files, entries: tree.Entries, stored: Mapping[bytes, bytes]) -> None:
    for path, entry in entries.items():
        if path.endswith(b"/" + _INDEX) and entry.chunks:
            with suppress(ValueError, IndexError, struct.error):  # Then git cannot read it either.
                index = bytearray(tree.contents_of(entry, stored))
                _mend(index, path.removesuffix(_INDEX), files, entries, stored)
                files.put([(tree.item_of(entry), [bytes(index)])], is_exact=True)


def _mend(
    index: bytearray, top: bytes, files: Files, entries: tree.Entries, stored: Mapping[bytes, bytes]
) -> None:
    if index[:4] != b"DIRC" or index[-20:] not in (bytes(20), hashlib.sha1(index[:-20]).digest()):
        raise ValueError
    listed = [*_read(index)]
    statuses = files.stat([tree.place_of(top + name) for _, name in listed])
    for (at, name), now in zip(listed, statuses, strict=True):
        _, _, seconds, nanoseconds, *_, size, digest, _ = _HEAD.unpack_from(index, at)
        if not now or (*divmod(now.mtime_ns, 10**9), now.size) != (seconds, nanoseconds, size):
            continue
        if entry := entries.get(top + name):  # Its contents may differ despite size and mtime.
            entry = entries[entry.first or entry.path]
            data = entry.target if stat.S_ISLNK(entry.mode) else tree.contents_of(entry, stored)
            if hashlib.sha1(b"blob %d\0%s" % (len(data), data)).digest() != digest:
                continue
        struct.pack_into(">2I", index, at, *divmod(now.ctime_ns, 10**9))
        struct.pack_into(">2I", index, at + 16, now.device % 2**32, now.inode % 2**32)
    index[-20:] = hashlib.sha1(index[:-20]).digest()


def _read(index: bytearray) -> Iterator[tuple[int, bytes]]:
    """Where each entry begins, and its name."""
    (version, count), at, name = struct.unpack_from(">2I", index, 4), 12, b""
    for _ in range(count):
        start = at + _HEAD.size + (2 if _HEAD.unpack_from(index, at)[-1] & _EXTENDED else 0)
        shared = b""
        if version == 4:  # An entry says how many bytes of the previous name to drop.
            dropped, start = index[start] & 127, start + 1
            while index[start - 1] & 128:
                dropped, start = (dropped + 1) << 7 | index[start] & 127, start + 1
            shared = name[: len(name) - dropped]
        end = index.index(0, start)
        yield at, (name := shared + index[start:end])
        at = end + 1 if version == 4 else at + (end - at + 8) // 8 * 8
