"""Reads one pool's file. Whatever is wrong with it comes out as a ValueError.

The file is opened for each query, since a folder may have more files than a process may keep open.
"""

import sqlite3
import struct
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any

from lz4.block import LZ4BlockError

from envshard.errors import ProtocolError
from envshard.formats import RELEASE, values
from envshard.formats import recordings as stored

_ROWS = 2000
_BUSY_SECONDS = 30
_SILENT_SECONDS = 10  # A writer that has not written for so long is taken to have been killed.
_ACCESS = "SQLITE_BUSY", "SQLITE_CANTOPEN", "SQLITE_READONLY", "SQLITE_IOERR"
_DAMAGE = (
    struct.error,
    ValueError,
    TypeError,
    LookupError,
    ArithmeticError,
    RuntimeError,
    LZ4BlockError,
    ProtocolError,
)


class Unreadable(ValueError):
    pass


Report = Callable[[Path, Unreadable], None]


class File:
    def __init__(self, path: Path) -> None:
        self.path, self._tasks = path, dict[int | None, str | None]({None: None})
        # Not read-only, since SQLite must undo a write in which its trainer was killed.
        self._address = f"{path.absolute().as_uri()}?mode=rw"
        with self.reading():
            if self.query("PRAGMA application_id") != [(stored.APPLICATION_ID,)]:
                raise Unreadable(f"{path} is no EnvShard recording, or is cut short")
            if (version := self.query("PRAGMA user_version")[0][0]) > stored.FORMAT:
                raise Unreadable(
                    f"{path} has format {version}, and EnvShard {RELEASE} reads formats up to "
                    f"{stored.FORMAT}; upgrade EnvShard"
                )
            ((header,),) = self.query("SELECT header FROM recording")
            self.header = stored.decode_header(header, version)
            self.version: int = version

    def live_until(self) -> float:
        """The time at which the writer counts as gone, unless it writes again."""
        with self.reading():
            ((written, is_closed),) = self.query("SELECT written, is_closed FROM recording")
            return 0.0 if is_closed else float(written + _SILENT_SECONDS)

    def is_live(self) -> bool:
        return time.time() < self.live_until()

    def shared(self, digest: int | None) -> dict[str, Any] | None:
        """The options or kwargs that are stored under this digest."""
        if digest is None:
            return None
        with self.reading():
            return dict(values.decode(_read_shared(self, digest)))

    def task(self, options: int | None) -> str | None:
        if options not in self._tasks:
            self._tasks[options] = stored.task_of(self.shared(options))
        return self._tasks[options]

    def query(self, statement: str, *arguments: Any) -> list[Any]:
        """All rows at once, since the writer must wait while a query is open."""
        with self.reading(), closing(self._connect()) as file:
            return file.execute(statement, arguments).fetchall()

    def scan(self, columns: str, by: str, after: int, report: Report) -> Iterator[list[Any]]:
        """Yields lists of rows `(by, *columns)` whose unique column `by` is above `after`.

        At damage, the scan goes on backwards from the file's end, to get the rows behind it.
        """
        statement = (
            f"SELECT {by}, {columns} FROM episodes WHERE {by} > ? AND {by} < ? ORDER BY {by}"
        )
        before, order = 2**63 - 1, "ASC"
        while True:
            rows: list[Any] = []
            try:
                with self.reading(), closing(self._connect()) as file:
                    for row in file.execute(f"{statement} {order} LIMIT {_ROWS}", (after, before)):
                        if not after < row[0] < before:
                            raise ValueError("its episodes are out of order")
                        after, before = (row[0], before) if order == "ASC" else (after, row[0])
                        rows.append(row)
                is_last = len(rows) < _ROWS
            except Unreadable as error:
                report(self.path, error)
                is_last, order = order == "DESC", "DESC"
            yield rows
            if is_last:
                return

    @contextmanager
    def reading(self) -> Iterator[None]:
        try:
            yield
        except Unreadable:
            raise
        except sqlite3.Error as error:
            is_access = getattr(error, "sqlite_errorname", "").startswith(_ACCESS)
            what = "cannot be read" if is_access else "is damaged or cut short"
            raise Unreadable(f"{self.path} {what}: {error}") from None
        except _DAMAGE as error:
            raise Unreadable(f"{self.path} is damaged: {error}") from None

    def _connect(self) -> sqlite3.Connection:
        file = sqlite3.connect(self._address, timeout=_BUSY_SECONDS, uri=True)
        file.executescript("PRAGMA query_only = ON; PRAGMA trusted_schema = OFF")
        return file


@lru_cache(maxsize=256)
def _read_shared(file: File, digest: int) -> bytes:
    ((data,),) = file.query("SELECT data FROM shared WHERE digest = ?", digest)
    if stored.digest_of(data) != digest:
        raise ValueError("an episode's options were altered")
    return bytes(data)
