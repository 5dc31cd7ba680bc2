"""What the process that holds sandboxes allows them. A shard's worker installs its own."""

import os
import tempfile
import weakref
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from envshard import processes

_NOBODY = 65534


class Site:
    """Outside a shard, whatever the caller asks for is allowed."""

    images: Sequence[str] = ("*",)
    hosts: Sequence[str] = ("*",)
    memory, disk = "2Gi", "1Gi"
    limits_are_ceilings = False
    has_image_folders = True

    @cached_property
    def folder(self) -> Path:
        """Holds the sandboxes' files."""
        made = Path(tempfile.mkdtemp(prefix="envshard-sandboxes-")).resolve()
        weakref.finalize(self, _remove_if_ours, made, os.getpid())
        return made

    def hidden(self) -> list[Path]:
        """What commands must not see of the system's and Python's folders."""
        return []

    def adopt(self, sandbox: Any) -> None:
        """The running env has made it."""

    def extend_deadline(self) -> None:
        """The running call waits for something that has a deadline of its own."""

    def note_refusal(self, address: str) -> None:
        """A command has asked for a host that is not allowed. Any thread may call this."""

    def take_warning(self) -> str | None:
        """What the shard's clients should be told, if anything is new."""
        return None


current = Site()


def stand_in() -> int | None:
    """The user that commands run as, if this process is root."""
    return _NOBODY if os.geteuid() == 0 else None


def hand_over(path: str | bytes | Path) -> None:
    """Makes it the commands' own."""
    if user := stand_in():
        os.chown(path, user, user, follow_symlinks=False)


def _remove_if_ours(folder: Path, pid: int) -> None:
    if os.getpid() == pid:
        processes.remove(folder)
