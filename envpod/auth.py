"""Checks a request's token, in each header that may carry one."""

import base64
import hmac
import logging
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress

from envshard.protocol import TOKEN_HEADER

log = logging.getLogger("envpod")

Tokens = Sequence[str]
"""The accepted tokens: none without auth, and two during a rotation."""

REFUSAL = f"the token is missing or wrong; send it as a Bearer token or in {TOKEN_HEADER}"
NEEDS_TLS = "this server needs TLS: use https"


def is_authorized(headers: Iterable[tuple[str, str]], tokens: Tokens, caller: object) -> bool:
    """Header values are Latin-1 text, as HTTP servers decode them."""
    if not tokens:
        return True
    offered = list(_offered(headers))
    if any(hmac.compare_digest(each, token.encode()) for each in offered for token in tokens):
        return True
    if offered:
        log.warning("refused a wrong token from %s", caller)
    else:
        log.warning("refused a request with no token from %s", caller)
    return False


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
