"""Whom a client trusts to vouch for shards."""

import os
import ssl
from collections.abc import Callable
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

VARIABLE = "ENVSHARD_CA"

CaFile = str | os.PathLike[str] | None


class Trust(NamedTuple):
    # Called for each connection, since the CA may be renewed. "" means the system's CAs.
    read_ca: Callable[[], str]
    server_name: str | None = None  # What the certificate must name, unless it is the URL's host.

    def context(self) -> ssl.SSLContext:
        return _context(self.read_ca())


def of_file(path: CaFile) -> Trust | None:
    """Raises ValueError unless the file holds a certificate."""
    if not path:
        return None
    file = Path(path).expanduser().absolute()
    trust = Trust(lambda: file.read_text("utf-8-sig").encode("ascii", "ignore").decode() or "none")
    try:
        trust.context()
    except (OSError, ValueError) as error:
        why = "it holds no PEM certificate" if file.is_file() else error
        raise ValueError(f"the CA file {path} cannot be used: {why}") from None
    return trust


@lru_cache(maxsize=8)
def _context(ca: str) -> ssl.SSLContext:
    context = ssl.create_default_context(cadata=ca or None)
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN  # An issuer's CA may be no root.
    return context
