"""The stream's formats, as docs/protocol.md specifies them: bytes in and out, no sockets."""

from envshard.errors import ProtocolError

RELEASE = "0.2.0"
VERSION = 1
STREAM_PATH = "/v1/stream"
TOKEN_HEADER = "X-Envshard-Token"

MAX_MESSAGE_BYTES = 256 * 2**20
MAX_DEPTH = 64


def check_size(size: int, what: str, error: type[Exception] = ProtocolError) -> None:
    if size > MAX_MESSAGE_BYTES:
        raise error(f"{what} of {size} bytes is over the message limit of 256 MiB")
