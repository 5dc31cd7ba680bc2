"""The token: where a request may carry it."""

import base64
import hmac
from collections.abc import Iterable, Iterator
from contextlib import suppress

from envshard.wire import TOKEN_HEADER

REFUSAL = f"the token is missing or wrong; send it as a Bearer token or in {TOKEN_HEADER}"


def is_authorized(headers: Iterable[tuple[str, str]], token: str | None) -> bool:
    """Header values are Latin-1 text, as HTTP servers decode them."""
    return not token or any(hmac.compare_digest(each, token.encode()) for each in _offered(headers))


def _offered(headers: Iterable[tuple[str, str]]) -> Iterator[bytes]:
    for name, text in headers:
        value = text.encode("latin-1", errors="replace")
        if name.lower() == TOKEN_HEADER.lower():
            yield value
        elif name.lower() == "authorization":
            scheme, _, credentials = value.partition(b" ")
            if scheme.lower() == b"bearer":
                yield credentials.strip()
            elif scheme.lower() == b"basic":
                with suppress(ValueError):
                    yield base64.b64decode(credentials).partition(b":")[2]
