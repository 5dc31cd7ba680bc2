"""The key with which local shards sign snapshots. It is kept, since checkpoints outlive them."""

import os
import secrets
import tempfile
from contextlib import suppress
from pathlib import Path

VARIABLE = "ENVSHARD_SNAPSHOT_KEY"


def local_key() -> str:
    if key := os.environ.get(VARIABLE, "").strip():
        return key
    folder = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config", "envshard")
    path = folder / "snapshot-key"
    try:
        if not path.exists():
            folder.mkdir(parents=True, exist_ok=True)
            # Linked into place whole, so that two trainers that start at once agree on one.
            with tempfile.NamedTemporaryFile("w", dir=folder) as file, suppress(FileExistsError):
                print(secrets.token_urlsafe(32), file=file, flush=True)
                os.link(file.name, path)
        return path.read_text().strip()
    except OSError as error:
        raise OSError(f"cannot keep a snapshot key in {path} ({error}); set {VARIABLE}") from None
