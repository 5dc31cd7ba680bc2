"""The arguments that `connect` and `local` share, checked before anything is started."""

import getpass
import os
import socket
from dataclasses import dataclass

from envshard.protocol.messages import MAX_NAME_LENGTH
from envshard.recording.settings import Record


@dataclass(frozen=True)
class PoolOptions:
    min_shards: int
    timeout: float
    wait_timeout: float
    on_new_code: str = "warn"
    name: str | None = None
    record: Record | None = None
    ca: str | os.PathLike[str] | None = None

    def __post_init__(self) -> None:
        if self.on_new_code not in ("warn", "raise"):
            raise ValueError(f"on_new_code must be 'warn' or 'raise', not {self.on_new_code!r}")
        if not isinstance(self.min_shards, int) or self.min_shards < 1:
            raise ValueError(f"min_shards must be an integer of 1 or more, not {self.min_shards!r}")
        if not (self.timeout > 0 and self.wait_timeout > 0):
            raise ValueError("timeout and wait_timeout must be positive numbers of seconds")
        if not isinstance(self.name, str | None):
            raise TypeError(f"name must be text, not {self.name!r}")
        if self.name is not None and not 0 < len(self.name) <= MAX_NAME_LENGTH:
            raise ValueError(f"name must have 1 to {MAX_NAME_LENGTH} characters")

    def client_name(self) -> str:
        name = self.name or f"{_user()}@{socket.gethostname()}:{os.getpid()}"
        return name.encode(errors="replace").decode()[:MAX_NAME_LENGTH]


def _user() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # A container's user often has no name.
        return "unknown"
