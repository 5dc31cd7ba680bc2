"""A folder of recordings, as one. It sees what has been written since it was opened."""

import os
import re
import warnings
from collections.abc import Iterator
from pathlib import Path

from envshard.formats import recordings as stored
from envshard.recording.read.episodes import COLUMNS, RecordedEpisode
from envshard.recording.read.file import File, Unreadable

_PAGE = 1000
_ID = re.compile(r"(\w+)-(\d{1,9})(?:-(\d{1,9}))?", re.ASCII)


class Recording:
    """Made by `open`. It gives each pool's episodes in turn, and a vector's env by env."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.folder = Path(folder).expanduser()
        self.problems: dict[Path, str] = {}  # Why these files are left out.
        self._files: dict[Path, File] = {}

    def files(self) -> list[File]:
        """In the order in which their pools were opened."""
        paths = (
            [self.folder] if self.folder.is_file() else self.folder.glob(f"[!.]*{stored.SUFFIX}")
        )
        for path in {*paths} - self._files.keys():
            try:
                self._files[path] = File(path)
                self.problems.pop(path, None)
            except Unreadable as error:
                self.problems[path] = str(error)
        by_pool = {file.header.pool: file for _, file in sorted(self._files.items())}
        return sorted(by_pool.values(), key=lambda file: file.header.started)

    def __iter__(self) -> Iterator[RecordedEpisode]:
        for file in self.files():
            query = f"SELECT {COLUMNS} FROM episodes WHERE key > ? ORDER BY key LIMIT {_PAGE}"
            last, is_live = -1, file.is_live()
            while rows := file.query(query, last):
                yield from (RecordedEpisode(file, row, is_live) for row in rows)
                if rows[-1][0] <= last:
                    raise Unreadable(f"{file.path} is damaged: its episodes are out of order")
                last = rows[-1][0]

    def __len__(self) -> int:
        return sum(file.query("SELECT count(*) FROM episodes")[0][0] for file in self.files())

    def __getitem__(self, id: str) -> RecordedEpisode:
        if not (found := self._find("key = ?", id)):
            raise KeyError(f"{self.folder} has no episode {id!r}")
        return found[0]

    def __contains__(self, id: object) -> bool:
        return bool(self._find("key = ?", id))

    def group(self, group: str) -> list[RecordedEpisode]:
        """The episodes that have this `group`."""
        return self._find("family = ? AND family", str(group).removeprefix("g"))

    def _find(self, condition: str, id: object) -> list[RecordedEpisode]:
        if not (parts := _ID.fullmatch(str(id))):
            return []
        key = stored.key_of(int(parts[2]), int(parts[3] or 1))
        return [
            RecordedEpisode(file, row, file.is_live())
            for file in self.files()
            if file.header.pool == parts[1]
            for row in file.query(f"SELECT {COLUMNS} FROM episodes WHERE {condition}", key)
        ]


def open(folder: str | os.PathLike[str]) -> Recording:
    """A file that cannot be read is left out with a warning, or is a ValueError if all are."""
    recording = Recording(folder)
    if not recording.folder.exists():
        raise FileNotFoundError(f"there is no recording at {recording.folder}")
    if not recording.files() and recording.problems:
        raise ValueError("; ".join(recording.problems.values()))
    for problem in recording.problems.values():
        warnings.warn(f"{problem}; it is left out", RuntimeWarning, stacklevel=2)
    return recording
