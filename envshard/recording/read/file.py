"""One pool's file, open for reading. Whatever is wrong with it comes out as a ValueError."""

import sqlite3
import struct
import time
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from envshard.errors import ProtocolError
from envshard.formats import RELEASE
from envshard.formats import recordings as stored

_BUSY_SECONDS = 30
_SILENT_SECONDS = 10  # A writer that has not written for so long is taken to have been killed.
_ACCESS = "SQLITE_BUSY", "SQLITE_CANTOPEN", "SQLITE_READONLY", "SQLITE_IOERR"
_DAMAGE = (
    struct.error,
    ValueError,
    TypeError,
    LookupError,
    ArithmeticError,
    RecursionError,
    ProtocolError,
)


class Unreadable(ValueError):
    pass


class File:
    def __init__(self, path: Path) -> None:
        self.path = path
        with self.reading():
            # Not read-only, since SQLite must undo a write in which its trainer was killed.
            address = f"{path.absolute().as_uri()}?mode=rw"
            self._file = sqlite3.connect(address, _BUSY_SECONDS, uri=True, check_same_thread=False)
            weakref.finalize(self, self._file.close)
            self._file.executescript("PRAGMA query_only = ON; PRAGMA trusted_schema = OFF")
            if self.query("PRAGMA application_id") != [(stored.APPLICATION_ID,)]:
                raise Unreadable(f"{path} is no EnvShard recording, or is cut short")
            if (version := self.query("PRAGMA user_version")[0][0]) > stored.FORMAT:
                raise Unreadable(
                    f"{path} has format {version}, and EnvShard {RELEASE} reads formats up to "
                    f"{stored.FORMAT}; upgrade EnvShard"
                )
            ((header,),) = self.query("SELECT header FROM recording")
            self.header = stored.decode_header(header, version)

    def is_live(self) -> bool:
        with self.reading():
            ((written, is_closed),) = self.query("SELECT written, is_closed FROM recording")
            return bool(not is_closed and time.time() < written + _SILENT_SECONDS)

    def query(self, statement: str, *arguments: Any) -> list[Any]:
        """All rows at once, since the writer must wait while a query is open."""
        with self.reading():
            return self._file.execute(statement, arguments).fetchall()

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
