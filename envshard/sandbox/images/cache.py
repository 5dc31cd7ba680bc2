"""The cache of unpacked images, which all of a user's processes on a machine share.

An image's record lists its layers. A process that uses the image holds a shared lock on that
record. A process that pulls holds a shared lock on the cache, and one that removes anything holds
it exclusively.
"""

import fcntl
import hashlib
import os
import time
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import IO

import msgspec

from envshard import user_ids
from envshard.errors import SandboxError
from envshard.sandbox import site
from envshard.sandbox.images import config, layers, names, skopeo
from envshard.sandbox.images.config import Config
from envshard.sandbox.inside.messages import CANNOT_STAND_ALONE, Owners
from envshard.sandbox.runtimes import fork_server

MAX_IMAGE_BYTES = 10 * 2**30
MAX_CACHE_BYTES = 20 * 2**30


class _Record(msgspec.Struct):
    folders: list[str]  # Each is named after the layers up to it.
    archives: list[str]  # Kept, so that an image with the same base need not download them.
    config: Config


class Image:
    """Its layers stay in the cache until `release`."""

    def __init__(self, file: IO[bytes]) -> None:
        record, self.release = msgspec.json.decode(file.read(), type=_Record), file.close
        self.layers = [_cache() / "layers" / each / "fs" for each in record.folders]
        self.config = record.config

    def lacking_owners(self) -> Owners:
        """The owners that its files lack, if a user with no range of ids unpacked them."""
        found = Owners()
        for layer in self.layers:
            top = os.fsencode(layer)
            found = {path: ids for path, ids in found.items() if not os.path.lexists(top + path)}
            with suppress(FileNotFoundError):
                found |= msgspec.msgpack.decode(layer.with_name("owners").read_bytes(), type=Owners)
        return found


def pin(image: str) -> str:
    """The image's digest. A tag is looked up once for each worker."""
    if not image.startswith(names.FOLDER) and (digest := names.parse(image).digest):
        return digest
    note = site.current.folder / f"tag-{_hash(image)}"
    if not note.is_symlink():
        with _locked(note.with_suffix(".lock")):
            if not note.is_symlink():  # A symbolic link and its target appear atomically.
                note.symlink_to(_pull(image, None))
    return os.readlink(note)


def use(image: str, digest: str) -> Image:
    path = _record_of(image, digest)
    while True:
        with suppress(FileNotFoundError):
            file = path.open("rb")
            fcntl.flock(file, fcntl.LOCK_SH)
            if os.fstat(file.fileno()).st_nlink:  # It has not just been evicted.
                os.utime(file.fileno())
                return Image(file)
            file.close()
        with _locked(site.current.folder / f"{path.name}.lock"):
            if not path.exists():
                _pull(image, digest)


def _record_of(image: str, digest: str) -> Path:
    # The name includes the repository, or a digest alone would open an image that is not allowed.
    where = image if image.startswith(names.FOLDER) else names.parse(image).repository
    return _cache() / "records" / _hash(f"{where}@{digest}")


def _pull(image: str, digest: str | None) -> str:
    path, top = None, fork_server.make_own(_cache())
    for name in ("records", "layers", "blobs"):
        (top / name).mkdir(exist_ok=True)
    try:
        with _locked(top / "lock", fcntl.LOCK_SH):
            found = skopeo.download(image, digest, top / "blobs", MAX_IMAGE_BYTES)
            if not (path := _record_of(image, digest or found.digest)).exists():
                settings, archives = config.read(image, found.config), found.archives
                record = _Record(_unpack(image, archives), [a.name for a in archives], settings)
                new = path.with_suffix(f".{os.getpid()}.new")
                new.write_bytes(msgspec.json.encode(record))
                with suppress(FileExistsError):  # Keep the first record: it may be locked.
                    os.link(new, path)
                new.unlink(missing_ok=True)
        return digest or found.digest
    except OverflowError:
        limit = MAX_IMAGE_BYTES / 2**30
        raise ValueError(f"the image {image!r} is too large: the limit is {limit:g} GiB") from None
    finally:
        with (top / "lock").open("w") as lock, suppress(BlockingIOError):
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)  # If busy, the last puller evicts.
            _evict(sparing=path)


def _unpack(image: str, archives: list[Path]) -> list[str]:
    try:
        try:
            return _unpack_groups([[each] for each in archives])
        except OSError as error:
            if error.errno != CANNOT_STAND_ALONE:
                raise
            return _unpack_groups([archives])
    except (*layers.BROKEN, zlib.error, EOFError, OSError) as error:
        kind = SandboxError if "space left" in str(error) else ValueError
        raise kind(f"the image {image!r} cannot be unpacked: {error}") from None


def _unpack_groups(groups: list[list[Path]]) -> list[str]:
    """Each group gets one folder."""
    found: list[str] = []
    left = MAX_IMAGE_BYTES
    for group in groups:
        found.append(_hash("".join([*found[-1:], *(each.name for each in group)])))
        (folder := _cache() / "layers" / found[-1]).mkdir(exist_ok=True)
        with _locked(folder / "lock"):
            if not (folder / "size").is_symlink():  # It is made last, so it marks a whole layer.
                _remove(folder / "fs")
                size, is_flat, owners = 0, len(groups) == 1, Owners()
                for archive in group:
                    size += layers.unpack(archive, folder / "fs", is_flat, left - size, owners)
                others = {path: owner for path, owner in owners.items() if owner != (0, 0)}
                (folder / "owners").write_bytes(msgspec.msgpack.encode(others))
                (folder / "size").symlink_to(str(size))
        if (left := left - _size_of(folder)) < 0:
            raise OverflowError
    return found


def _evict(sparing: Path | None) -> None:
    """The images that were used longest ago go first, and none that is in use."""
    paths = sorted((_cache() / "records").glob("*[0-9a-f]"), key=os.path.getmtime)
    records = {path: msgspec.json.decode(path.read_bytes(), type=_Record) for path in paths}
    size = _remove_unused(records)
    for path in paths:
        if size > MAX_CACHE_BYTES and path != sparing:
            with path.open("rb") as file, suppress(BlockingIOError):
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                path.unlink()
                del records[path]
                size = _remove_unused(records)


def _remove_unused(records: dict[Path, _Record]) -> int:
    """Returns the size of what is left."""
    folders = {each for record in records.values() for each in record.folders}
    archives, size = {each for record in records.values() for each in record.archives}, 0
    for folder in (_cache() / "layers").iterdir():
        if folder.name in folders:
            size += _size_of(folder)
        else:
            (folder / "size").unlink(missing_ok=True)
            _remove(folder)
    for archive in (_cache() / "blobs").glob("*/*"):
        if archive.name in archives:
            size += archive.stat().st_size
        else:
            archive.unlink()
    return size


def _remove(folder: Path) -> None:
    if folder.exists():
        fork_server.current().do(("remove", str(folder)))


def _size_of(layer: Path) -> int:
    return int(os.readlink(layer / "size"))


@contextmanager
def _locked(path: Path, kind: int = fcntl.LOCK_EX) -> Iterator[None]:
    with path.open("w") as lock:
        while True:
            with suppress(BlockingIOError):
                fcntl.flock(lock, kind | fcntl.LOCK_NB)
                break
            site.current.extend_deadline()
            time.sleep(0.05)
        yield


def _cache() -> Path:
    home = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return _cache_in(home, not fork_server.current().why_no_range)


@cache
def _cache_in(home: str | Path, has_range: bool) -> Path:
    """Its files belong to the ids of one range."""
    ids = _hash(str(user_ids.find()))[:8] if has_range else "own"
    return Path(home).resolve() / "envshard" / "images" / f"ids-{ids}"


def _hash(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:24]
