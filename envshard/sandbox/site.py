"""What this process allows its sandboxes. A shard's worker replaces `current` with its own."""

import os
import weakref
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from envshard import processes


class Site:
    """Outside a shard, whatever the caller asks for is allowed."""

    images: Sequence[str] = ("*",)
    hosts: Sequence[str] = ("*",)
    memory, disk = "2Gi", "1Gi"
    runtime = "native"
    limits_are_ceilings = False
    has_image_folders = True
    replays = False  # Whether commands may be run again, to start a copy's background processes.

    @cached_property
    def folder(self) -> Path:
        """Holds the sandboxes' files."""
        made = processes.Folder()
        weakref.finalize(self, _remove_if_ours, made.path, os.getpid())
        return Path(made.path).resolve()

    def hidden(self) -> list[Path]:
        """Paths within the system's and Python's folders that commands must not see."""
        return []

    def adopt(self, sandbox: Any) -> None:
        """Called for each new sandbox, so that a worker can note which env owns it."""

    def extend_deadline(self) -> None:
        """Restarts the step timeout, during a wait that has a deadline of its own."""

    def note_refusal(self, address: str) -> None:
        """A command has asked for a host that is not allowed. Any thread may call this."""

    def take_warning(self) -> str | None:
        """A warning for the shard's clients, if there is a new one."""
        return None


current = Site()


def _remove_if_ours(folder: str, pid: int) -> None:
    if os.getpid() == pid:
        processes.remove(folder)
