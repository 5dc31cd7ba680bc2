"""Fills a folder with an image's layer, so that an overlay can stack it on the earlier ones."""

import os
import stat
from collections.abc import Iterator

from envshard.sandbox.inside import files, namespaces
from envshard.sandbox.inside.messages import CANNOT_STAND_ALONE, OPAQUE, Contents, Item, Stream

_DELETED, _EMPTIED = b".wh.", b".wh..wh..opq"


def unpack(folder: str, stream: Stream, is_flat: bool) -> None:
    """With `is_flat`, the folder already holds the earlier layers, and no overlay stacks them."""
    os.makedirs(folder, exist_ok=True)
    os.chown(folder, 0, 0)
    # In the fork server's user namespace, an owner in the layer could be the shard's user.
    users = namespaces.new_users()
    os.chroot(folder)
    namespaces.become_root(users)
    files.put(_without_deletions(stream, is_flat), (0, 0), is_exact=True)


def _without_deletions(stream: Stream, is_flat: bool) -> Iterator[tuple[Item, Contents]]:
    """Applies deletions last. They affect only lower layers, wherever they are in the stream."""
    own, deleted, emptied = {b""}, [], []
    for item, contents in stream:
        parent, _, name = item.path.rpartition(b"/")
        unlisted, above = [], parent
        while above not in own:
            unlisted.append(above)
            above = above.rpartition(b"/")[0]
        own.update(unlisted)
        for path in reversed(unlisted):
            yield Item(path, stat.S_IFDIR | 0o755, keeps_contents=True), ()
        if name == _EMPTIED:
            emptied.append(parent)
        elif name.startswith(_DELETED):
            deleted.append(parent + b"/" + name.removeprefix(_DELETED))
        elif item.first and item.first not in own and not is_flat:
            raise OSError(CANNOT_STAND_ALONE, "a hard link leads to an earlier layer")
        else:
            own.add(item.path)
            yield item, contents
    for path in (*deleted, *emptied):
        name = files.go_to(path, (0, 0))
        if is_flat:
            _keep_only(path, own)
            continue
        try:
            if path not in own:
                os.mknod(name, stat.S_IFCHR)
            elif stat.S_ISDIR(os.lstat(name).st_mode):
                os.setxattr(name, OPAQUE, b"y")
        except PermissionError:
            raise OSError(CANNOT_STAND_ALONE, "the cache is on an overlay") from None


def _keep_only(path: bytes, own: set[bytes]) -> None:
    if path not in own:
        files.remove(path)
    elif os.path.isdir(top := path or b"/") and not os.path.islink(top):
        for name in os.listdir(top):
            _keep_only(path + b"/" + name, own)
