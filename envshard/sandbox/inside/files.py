"""Writes and reads files for the holder, with no program of the sandbox's.

It runs with a sandbox or an image's layer as its root, so no path or link can lead outside.
"""

import errno
import os
import stat
from collections.abc import Iterator
from contextlib import suppress

from envshard.sandbox.inside.messages import FIXED_TIME, Contents, Item, Stream, is_kept

_PIECE_BYTES = 2**20


def put(stream: Stream, owner: tuple[int, int], is_exact: bool = False) -> None:
    """Items with no owner get `owner`. Unless `is_exact`, a link to a folder counts as a folder."""
    folders = {}
    for item, contents in stream:
        name = go_to(item.path, owner)
        try:
            if not item.mode:
                remove(name)
            elif stat.S_ISDIR(item.mode):
                if _put_folder(name, item, is_exact):
                    folders[item.path] = item
            elif not is_exact and stat.S_ISDIR(_mode_of(name)):
                raise OSError(errno.EISDIR, "it is a folder")
            elif item.first:
                _put_hard_link(name, item)
            else:
                _put_file(name, item, contents)
                settle(name, item, owner)
        except OSError as error:
            raise OSError(error.errno, error.strerror, item.path) from None
    for item in reversed(folders.values()):  # Last, since what is put in a folder changes its time.
        settle(go_to(item.path, owner), item, owner)


def get(path: bytes) -> Iterator[tuple[Item, Contents]]:
    """The item at `path` and all under it, with relative paths. The first one's path is empty."""
    top = os.path.realpath(path)
    unread = [(b"", os.stat(top))]
    while unread:
        name, status = unread.pop()
        whole = top + name
        item = describe(whole, name, status)
        if stat.S_ISREG(status.st_mode):
            with open(open_file(whole), "rb", buffering=0) as file:
                yield item, iter(lambda: file.read(_PIECE_BYTES), b"")
        elif not stat.S_ISSOCK(status.st_mode):
            yield item, ()
        if stat.S_ISDIR(status.st_mode):
            for each in sorted(os.listdir(whole), reverse=True):
                with suppress(FileNotFoundError):
                    unread.append((name + b"/" + each, os.lstat(whole + b"/" + each)))


def describe(where: bytes, path: bytes, status: os.stat_result) -> Item:
    mode, owner = status.st_mode, (status.st_uid, status.st_gid)
    target = os.readlink(where) if stat.S_ISLNK(mode) else b""
    keys = sorted(os.listxattr(where, follow_symlinks=False))
    attributes = {key: os.getxattr(where, key, follow_symlinks=False) for key in keys}
    size = status.st_size if stat.S_ISREG(mode) else 0
    return Item(path, mode, status.st_mtime_ns, owner, target, b"", attributes, size=size)


def open_file(path: bytes | str, flags: int = os.O_RDONLY, folder: int | None = None) -> int:
    """Opens a regular file only. It never blocks, even if a named pipe is at the path."""
    fd = os.open(path, flags | os.O_NONBLOCK | os.O_NOCTTY, 0o644, dir_fd=folder)
    if not stat.S_ISREG(os.fstat(fd).st_mode):
        os.close(fd)
        raise OSError(errno.EINVAL, "it is no file", path)
    return fd


def read_lines(path: str) -> list[str]:
    """The lines of a small file, or none if a command has put something else in its place."""
    with suppress(OSError), open(open_file(path), "rb") as file:
        return file.read(_PIECE_BYTES).decode(errors="replace").splitlines()
    return []


def write(path: bytes, contents: Contents, owner: tuple[int, int]) -> None:
    """As a shell's `>` does, it follows a link, and a file that exists keeps its mode and owner."""
    is_new = not os.path.exists(name := go_to(path, owner))
    _fill(open_file(name, os.O_WRONLY | os.O_CREAT | os.O_TRUNC), contents)
    if is_new:
        os.chown(name, *owner)


def make_folder(path: bytes) -> None:
    """Replaces whatever else is at the path."""
    if not stat.S_ISDIR(_mode_of(path)):
        remove(path)
        os.mkdir(path)
        settle(path, Item(path, stat.S_IFDIR | 0o755), (0, 0))


def go_to(path: bytes, owner: tuple[int, int]) -> bytes:
    """Enters the path's parent folder, making it if need be, and returns the path's last name."""
    folder, _, name = path.rpartition(b"/")
    try:
        os.chdir(b"/" + folder)
    except OSError:  # It is missing, or its path is longer than Linux takes at once.
        os.chdir("/")
        for part in filter(None, folder.split(b"/")):
            if not os.path.lexists(part):
                os.mkdir(part)
                os.chown(part, *owner)
                os.utime(part, ns=(FIXED_TIME, FIXED_TIME))
            elif not os.path.exists(part):  # A link to a folder that is still to be made.
                os.makedirs(os.path.realpath(part))
            os.chdir(part)
    return name or b"."


def remove(name: bytes) -> None:
    """Removes a tree of any depth, and leaves the working folder as it was."""
    unremoved = [[name]]
    while unremoved[-1] or len(unremoved) > 1:
        if not unremoved[-1]:
            unremoved.pop()
            os.chdir("..")
            os.rmdir(unremoved[-1].pop())
            continue
        try:
            with suppress(FileNotFoundError):
                os.unlink(unremoved[-1][-1])
            unremoved[-1].pop()
        except IsADirectoryError:
            os.chdir(unremoved[-1][-1])
            unremoved.append(os.listdir(b"."))


def settle(name: bytes, item: Item, owner: tuple[int, int]) -> None:
    """Sets owner, attributes, mode and time. chown is first: it clears set-id and capabilities."""
    try:
        os.chown(name, *(item.owner or owner), follow_symlinks=False)
    except OSError as error:
        if error.errno != errno.EINVAL:
            raise
        why = "the user {} or the group {} is beyond the sandbox's range of ids"
        raise OSError(errno.EINVAL, why.format(*item.owner or owner), item.path) from None
    if not stat.S_ISLNK(item.mode):
        if item.attributes is not None:
            for key in filter(is_kept, os.listxattr(name)):
                os.removexattr(name, key)
            for key in filter(is_kept, item.attributes):
                os.setxattr(name, key, item.attributes[key])
        os.chmod(name, stat.S_IMODE(item.mode))
    os.utime(name, ns=(item.mtime_ns, item.mtime_ns), follow_symlinks=False)


def _mode_of(name: bytes) -> int:
    try:
        return os.lstat(name).st_mode
    except FileNotFoundError:
        return 0


def _put_folder(name: bytes, item: Item, is_exact: bool) -> bool:
    """Returns whether the folder needs `settle`."""
    is_new = not (stat.S_ISDIR(_mode_of(name)) if is_exact else os.path.isdir(name))
    if is_new:
        remove(name)
        os.mkdir(name)
    elif item.only is not None:
        os.chdir(name)
        for each in set(os.listdir(b".")).difference(item.only):
            remove(each)
    return is_new or not item.keeps_contents


def _put_hard_link(name: bytes, item: Item) -> None:
    here = os.open(".", os.O_RDONLY)
    try:
        first = go_to(item.first, (0, 0))
        there = os.open(".", os.O_RDONLY)
        os.fchdir(here)
        try:
            status = os.lstat(first, dir_fd=there)
            if not (_mode_of(name) and os.path.samestat(os.lstat(name), status)):
                remove(name)
                os.link(first, name, src_dir_fd=there, follow_symlinks=False)
        finally:
            os.close(there)
    finally:
        os.close(here)


def _put_file(name: bytes, item: Item, contents: Contents) -> None:
    if item.keeps_contents:
        return
    if stat.S_ISREG(item.mode) and stat.S_ISREG(_mode_of(name)) and os.lstat(name).st_nlink == 1:
        try:  # In place, since a server may have it open.
            return _fill(open_file(name, os.O_WRONLY | os.O_TRUNC | os.O_NOFOLLOW), contents)
        except OSError as error:
            if error.errno != errno.ETXTBSY:
                raise
    remove(name)
    if stat.S_ISREG(item.mode):
        _fill(open_file(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL), contents)
    elif stat.S_ISLNK(item.mode):
        os.symlink(item.target, name)
    else:
        os.mknod(name, stat.S_IFMT(item.mode))


def _fill(fd: int, contents: Contents) -> None:
    with open(fd, "wb") as file:
        for piece in contents:
            if isinstance(piece, int):
                file.truncate(file.seek(piece, os.SEEK_CUR))
            else:
                file.write(piece)
