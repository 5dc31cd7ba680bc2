"""The argument `record` of `connect` and `local`."""

import os
from dataclasses import dataclass
from typing import Literal

from envshard.env_settings import count_bytes


@dataclass(frozen=True)
class Record:
    """Where a pool records, and how much. One episode in `every` keeps its steps."""

    folder: str | os.PathLike[str]
    every: int = 1
    max_size: str = "10Gi"  # Of the whole folder.

    def __post_init__(self) -> None:
        if not (isinstance(self.folder, str | os.PathLike) and os.fspath(self.folder)):
            raise TypeError(f"record must be a folder or a Record, not {self.folder!r}")
        if type(self.every) is not int or self.every < 1:
            raise ValueError(f"every must be an integer of 1 or more, not {self.every!r}")
        count_bytes("max_size", self.max_size)


RecordArgument = Record | str | os.PathLike[str] | Literal[False] | None


def record_of(given: RecordArgument) -> Record | None:
    """None stands for ENVSHARD_RECORD, and False for no recording."""
    given = (os.environ.get("ENVSHARD_RECORD") or False) if given is None else given
    if given is False:
        return None
    record = given if isinstance(given, Record) else Record(given)
    folder = os.path.abspath(os.path.expanduser(record.folder))
    try:
        os.makedirs(folder, exist_ok=True)
    except OSError as error:
        raise ValueError(f"cannot record in {folder}: {error.strerror}") from None
    if not os.access(folder, os.W_OK):
        raise ValueError(f"cannot record in {folder}: it is not writable")
    return Record(folder, record.every, record.max_size)
