"""Saves the files of gVisor's checkpoint as blobs, and writes them again.

The pages that the last save lacked go into compressed packs. A root names the packs, and says for
each page of each file where in them it is. A chunk of a sandbox's file that the client holds
serves as a pack too, so that starting a process does not send all the files again.
"""

import zlib
from collections import Counter
from collections.abc import Container, Iterator, Mapping
from functools import lru_cache, partial
from pathlib import Path

import lz4.block
import msgspec
import numpy as np
from xxhash import xxh3_128_digest

from envshard.errors import SandboxError
from envshard.formats import blobs
from envshard.sandbox import site
from envshard.sandbox.tree import Saved

_PAGE = 4096
_PACK = 250  # Pages in a pack. That many fit a blob, even if they do not compress.
_SLOTS = 256  # Page numbers for each pack: enough for a chunk, which has more pages than a pack.
_SMALLEST_CHUNK = 2**16  # Smaller chunks are not reused: a root lists each, at every step.


class _Pack:
    def __init__(self, digest: bytes = b"", skip: int | None = None) -> None:
        """Only a file's chunk, which is uncompressed, has `skip`: the bytes before a page."""
        self.digest, self.skip, self.size = digest, skip, 0

    def read(self, blob: bytes) -> memoryview:
        payload = blobs.decode(blob).payload
        data = memoryview(lz4.block.decompress(payload) if self.skip is None else payload)
        self.size = len(data := data[self.skip :]) // _PAGE
        return data


_Place = tuple[_Pack, int]


class _File(msgspec.Struct, array_like=True):
    name: str
    size: int
    places: bytes  # Each page's number among the packs', as its difference from the one before.


class Pages:
    def __init__(self) -> None:
        self._places: dict[bytes, _Place] = {}  # By a page's hash.

    def save(self, folder: Path, known: Container[bytes], most_bytes: int) -> Saved:
        """A pack that is mostly out of date is not used again, so that its client can drop it."""
        uses = Counter(pack for pack, _ in self._places.values())
        kept = {pack for pack, n in uses.items() if pack.digest in known and 4 * n >= pack.size}
        packer, files = _Packer(most_bytes), []
        places, numbers = dict[bytes, _Place](), dict[_Pack, int]()
        for path in sorted(folder.iterdir()):
            found = []
            for page in _pages_of(path):
                if (key := xxh3_128_digest(page)) not in places:
                    old = self._places.get(key)
                    places[key] = old if old and old[0] in kept else packer.add(page)
                pack, slot = places[key]
                found.append(numbers.setdefault(pack, len(numbers)) * _SLOTS + slot)
            steps = np.diff(found, prepend=0).astype("<i4").tobytes()
            files.append(_File(path.name, path.stat().st_size, zlib.compress(steps, 1)))
        packer.seal()
        digests = [pack.digest for pack in numbers]
        index = msgspec.msgpack.encode(([pack.skip for pack in numbers], files))
        root, blob = blobs.encode(digests, index)
        self._places = places
        return Saved(root, {root, *digests}, packer.fresh | {root: blob})

    def learn(self, chunks: dict[bytes, int], at_hand: Mapping[bytes, bytes]) -> None:
        """`chunks` are all those of the sandbox's files, each with its number in its file."""
        if new := [each for each in chunks if len(at_hand.get(each, b"")) >= _SMALLEST_CHUNK]:
            self._places = {key: at for key, at in self._places.items() if at[0].digest in chunks}
        for digest in new:
            pack = _Pack(digest, -chunks[digest] * blobs.CHUNK_BYTES % _PAGE)
            data = pack.read(at_hand[digest])
            for slot in range(pack.size):
                self._places[xxh3_128_digest(data[slot * _PAGE : (slot + 1) * _PAGE])] = pack, slot

    def write(self, folder: Path, root: bytes, stored: Mapping[bytes, bytes]) -> None:
        top = blobs.decode(stored[root])
        skips, files = msgspec.msgpack.decode(
            top.payload, type=tuple[list[int | None], list[_File]]
        )
        packs = [*map(_Pack, top.children, skips)]

        @lru_cache(maxsize=256)
        def unpacked(pack: _Pack) -> memoryview:
            site.current.extend_deadline()
            return pack.read(stored[pack.digest])

        for each in files:
            with open(folder / Path(each.name).name, "wb", 2**20) as file:
                for place in np.frombuffer(zlib.decompress(each.places), "<i4").cumsum().tolist():
                    pack, slot = packs[place // _SLOTS], place % _SLOTS
                    file.write(page := unpacked(pack)[slot * _PAGE : (slot + 1) * _PAGE])
                    self._places[xxh3_128_digest(page)] = pack, slot
                file.truncate(each.size)


class _Packer:
    def __init__(self, most_bytes: int) -> None:
        self.fresh: dict[bytes, bytes] = {}
        self._most_bytes, self._size = most_bytes, 0
        self._pack, self._pages = _Pack(), list[bytes]()

    def add(self, page: memoryview) -> _Place:
        if len(self._pages) == _PACK:
            self.seal()
        self._pages.append(bytes(page))
        return self._pack, len(self._pages) - 1

    def seal(self) -> None:
        if not self._pages:
            return
        digest, blob = blobs.encode([], lz4.block.compress(b"".join(self._pages)))
        self._pack.digest, self._pack.size = digest, len(self._pages)
        self.fresh[digest], self._size = blob, self._size + len(blob)
        self._pack, self._pages = _Pack(), []
        if self._size > self._most_bytes:
            raise SandboxError(
                f"over {self._most_bytes >> 20} MiB of its sandbox's memory and files are new "
                "since its last snapshot; put large files in the image"
            )


def _pages_of(path: Path) -> Iterator[memoryview]:
    """The last page is padded with zeros."""
    with open(path, "rb", buffering=0) as file:
        for data in iter(partial(file.read, 256 * _PAGE), b""):
            site.current.extend_deadline()
            piece = memoryview(data + bytes(-len(data) % _PAGE))
            for at in range(0, len(piece), _PAGE):
                yield piece[at : at + _PAGE]
