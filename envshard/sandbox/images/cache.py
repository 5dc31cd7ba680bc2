"""The cache of unpacked images, which all of a user's processes on a machine share.

An image's record lists its layers. Whoever uses the image holds a shared lock on that record, and
whoever adds or removes anything holds the cache's own lock.
"""

import fcntl
import hashlib
import os
import tarfile
import time
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

import msgspec

from envshard import processes
from envshard.sandbox import site
from envshard.sandbox.images import layers, names
from envshard.sandbox.images.skopeo import Source

MAX_IMAGE_BYTES = 10 * 2**30
MAX_CACHE_BYTES = 20 * 2**30


class _Layer(msgspec.Struct):
    folder: str  # Named after the layers up to this one.
    archive: str  # Kept, so that an image with the same base need not download it.


class _Record(msgspec.Struct):
    layers: list[_Layer]
    variables: list[str]
    workdir: str


class Image:
    """Its layers stay in the cache until `release`."""

    def __init__(self, file: IO[bytes]) -> None:
        record, self.release = msgspec.json.decode(file.read(), type=_Record), file.close
        self.layers = [_cache() / "layers" / each.folder / "fs" for each in record.layers]
        self.variables = {k: v for k, _, v in (each.partition("=") for each in record.variables)}
        self.workdir = record.workdir or "/"


def pin(image: str) -> str:
    """The image's digest. A tag is looked up once for each worker."""
    note = site.current.folder / f"tag-{_hash(image)}"
    with suppress(FileNotFoundError):
        return os.readlink(note)
    digest = Source(image).resolve()
    with suppress(FileExistsError):
        os.symlink(digest, note)  # The one way to make a name and its contents at once.
    return os.readlink(note)


def use(image: str, digest: str) -> Image:
    # With the repository, or a digest alone would open an image that is not allowed.
    where = image if image.startswith(names.FOLDER) else names.parse(image).repository
    path = _cache() / "records" / _hash(f"{where}@{digest}")
    while True:
        with suppress(FileNotFoundError):
            file = path.open("rb")
            fcntl.flock(file, fcntl.LOCK_SH)
            if os.fstat(file.fileno()).st_nlink:  # It has not just been evicted.
                os.utime(file.fileno())
                return Image(file)
            file.close()
        with _whole_cache():
            if not path.exists():
                try:
                    _pull(image, digest, path)
                finally:
                    _evict(sparing=path)


def _pull(image: str, digest: str, path: Path) -> None:
    source = Source(image)
    try:
        if source.download_bytes(digest) > MAX_IMAGE_BYTES:
            raise OverflowError
        config, archives = source.download(digest, _cache() / "blobs")
        found = _unpack(archives)
    except OverflowError:
        limit = MAX_IMAGE_BYTES / 2**30
        raise ValueError(f"the image {image!r} is too large: the limit is {limit:g} GiB") from None
    except (tarfile.TarError, zlib.error, EOFError, FileExistsError, FileNotFoundError) as error:
        why = f"a layer is no sound tar or gzip file ({error})"
        raise ValueError(f"the image {image!r} cannot be unpacked: {why}") from None
    record = _Record(found, config.get("Env") or [], config.get("WorkingDir") or "")
    path.with_suffix(".new").write_bytes(msgspec.json.encode(record))
    path.with_suffix(".new").rename(path)


def _unpack(archives: list[Path]) -> list[_Layer]:
    found: list[_Layer] = []
    below: list[Path] = []
    chain, left = "", MAX_IMAGE_BYTES
    for archive in archives:
        folder = _cache() / "layers" / (chain := _hash(chain + archive.name))
        if not (folder / "size").is_symlink():  # It is made last.
            processes.remove(folder)
            folder.mkdir()
            size = layers.unpack(archive, folder / "fs", below, left)
            (folder / "size").symlink_to(str(size))
        left -= _size_of(folder)
        found.append(_Layer(chain, archive.name))
        below.append(folder / "fs")
    if left < 0:
        raise OverflowError
    return found


def _evict(sparing: Path) -> None:
    """The images that were used longest ago go first, and none that is in use."""
    cache = _cache()
    paths = sorted((cache / "records").glob("*[0-9a-f]"), key=os.path.getmtime)
    records = {path: msgspec.json.decode(path.read_bytes(), type=_Record) for path in paths}
    size = _remove_unused(records)
    for path in paths:
        if size > MAX_CACHE_BYTES and path != sparing:
            with path.open("rb") as file, suppress(BlockingIOError):
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                path.unlink()
                del records[path]
                size = _remove_unused(records)


def _remove_unused(records: dict[Any, _Record]) -> int:
    """Returns the size of what is left."""
    used = [layer for record in records.values() for layer in record.layers]
    folders, archives, size = {each.folder for each in used}, {each.archive for each in used}, 0
    for folder in (_cache() / "layers").iterdir():
        if folder.name in folders:
            size += _size_of(folder)
        else:
            (folder / "size").unlink(missing_ok=True)
            processes.remove(folder)
    for archive in (_cache() / "blobs").glob("*/*"):
        if archive.name in archives:
            size += archive.stat().st_size
        else:
            archive.unlink()
    return size


def _size_of(layer: Path) -> int:
    return int(os.readlink(layer / "size"))


@contextmanager
def _whole_cache() -> Iterator[None]:
    for name in ("records", "layers", "blobs"):
        (_cache() / name).mkdir(parents=True, exist_ok=True)
    with (_cache() / "lock").open("w") as lock:
        while True:
            with suppress(BlockingIOError):
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            site.current.extend_deadline()
            time.sleep(0.05)
        yield


def _cache() -> Path:
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return home.resolve() / "envshard" / "images"


def _hash(text: str) -> str:
    """Short, since all the paths of an overlay's layers must fit one page."""
    return hashlib.sha256(text.encode()).hexdigest()[:24]
