"""The pieces that a sandbox's files travel in. Each is known by its SHA-256, and may list more."""

import hashlib

import msgspec

from envshard.errors import ProtocolError

CHUNK_BYTES = 2**20 - 64  # So that a blob with its framing stays within a mebibyte.
MAX_FRESH_BYTES = 192 * 2**20  # The new blobs of one snapshot must fit a message.


class Blob(msgspec.Struct, array_like=True, gc=False):
    children: list[bytes]
    payload: bytes


def digest_of(blob: bytes) -> bytes:
    return hashlib.sha256(blob).digest()


def encode(children: list[bytes], payload: bytes) -> tuple[bytes, bytes]:
    """Returns the blob's digest, and the blob."""
    blob = msgspec.msgpack.encode(Blob(children, payload))
    return digest_of(blob), blob


def decode(blob: bytes) -> Blob:
    try:
        return msgspec.msgpack.decode(blob, type=Blob)
    except msgspec.DecodeError as error:
        raise ProtocolError(f"malformed blob: {error}") from None
