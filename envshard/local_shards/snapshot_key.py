"""The snapshot key of shards outside Kubernetes. It is kept in a file, for later runs."""

import logging
import os
import secrets
import tempfile
from contextlib import suppress
from pathlib import Path

VARIABLE = "ENVSHARD_SNAPSHOT_KEY"

log = logging.getLogger("envshard")

# Used if no key can be kept. Other processes' shards must then rebuild our envs by replay.
_FOR_THIS_PROCESS = secrets.token_urlsafe(32)


def local_key() -> str:
    if key := os.environ.get(VARIABLE, "").strip():
        return key
    try:
        return kept_secret("snapshot-key")
    except OSError as error:
        log.warning("cannot keep a snapshot key (%s); set %s", error, VARIABLE)
        return _FOR_THIS_PROCESS


def kept_secret(name: str) -> str:
    """A secret in a file that only this user can read. It is made when first needed."""
    folder = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config", "envshard")
    if not (path := folder / name).exists():
        folder.mkdir(parents=True, exist_ok=True)
        # Linked into place whole, so that two processes that start at once agree on one.
        with tempfile.NamedTemporaryFile("w", dir=folder) as file, suppress(FileExistsError):
            print(secrets.token_urlsafe(32), file=file, flush=True)
            os.link(file.name, path)
    return path.read_text().strip()
