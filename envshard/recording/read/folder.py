"""A folder of recordings, as one. It sees what has been written since it was opened."""

import os
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from envshard.formats import recordings as stored
from envshard.recording.read.episodes import COLUMNS, RecordedEpisode
from envshard.recording.read.file import File, Unreadable

_ID = re.compile(r"(\w+)-(\d{1,9})(?:-(\d{1,9}))?", re.ASCII)


class Recording:
    """Made by `open`. It gives each pool's episodes in turn, and a vector's env by env."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.folder = Path(folder).expanduser()
        self.problems: dict[Path, str] = {}  # Why these files, or parts of them, are left out.
        self._files: dict[Path, File] = {}

    def files(self) -> list[File]:
        """In the order in which their pools were opened."""
        paths = (
            [self.folder] if self.folder.is_file() else self.folder.glob(f"[!.]*{stored.SUFFIX}")
        )
        found = {*paths}
        self._files = {path: file for path, file in self._files.items() if path in found}
        self.problems = {path: why for path, why in self.problems.items() if path in self._files}
        for path in found - self._files.keys():
            try:
                self._files[path] = File(path)
            except Unreadable as error:
                self.problems[path] = str(error)
        by_pool = {file.header.pool: file for _, file in sorted(self._files.items())}
        return sorted(by_pool.values(), key=lambda file: file.header.started)

    def __iter__(self) -> Iterator[RecordedEpisode]:
        for file in self.files():
            is_live = False
            with self.noting(file):
                is_live = file.is_live()
            for rows in file.scan(COLUMNS, "key", -1, self.report):
                for row in rows:
                    try:
                        episode = RecordedEpisode(file, row[1:], is_live)
                    except Unreadable as error:
                        self.report(file.path, error)
                    else:
                        yield episode

    def __len__(self) -> int:
        count = 0
        for file in self.files():
            with self.noting(file):
                count += file.query("SELECT count(*) FROM episodes")[0][0]
        return count

    def __getitem__(self, id: str) -> RecordedEpisode:
        if not (found := self._find("key = ?", id)):
            raise KeyError(f"{self.folder} has no episode {id!r}")
        return found[0]

    def __contains__(self, id: object) -> bool:
        return bool(self._find("key = ?", id))

    def group(self, group: str) -> list[RecordedEpisode]:
        """The episodes that have this `group`."""
        return self._find("family = ? AND family", str(group).removeprefix("g"))

    def report(self, path: Path, error: Unreadable) -> None:
        if path not in self.problems:
            self.problems[path] = str(error)
            warnings.warn(f"{error}; only what is sound in it is read", RuntimeWarning, 3)

    @contextmanager
    def noting(self, file: File) -> Iterator[None]:
        """If the file proves damaged, this leaves the `with` block and reports the damage."""
        try:
            yield
        except Unreadable as error:
            self.report(file.path, error)

    def _find(self, condition: str, id: object) -> list[RecordedEpisode]:
        if not (parts := _ID.fullmatch(str(id))):
            return []
        key = stored.key_of(int(parts[2]), int(parts[3] or 1))
        return [
            RecordedEpisode(file, row, file.is_live())
            for file in self.files()
            if file.header.pool == parts[1]
            for row in file.query(
                f"SELECT {COLUMNS} FROM episodes WHERE {condition} ORDER BY key", key
            )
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
