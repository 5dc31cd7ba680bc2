"""Writes a pool's file, one transaction for each batch."""

import sqlite3
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import astuple

from envshard.formats import recordings as stored
from envshard.recording.write.open_episodes import OpenEpisode

_BUSY_SECONDS = 30
_COLUMNS = OpenEpisode.__struct_fields__.index("details")


class Writer:
    """Uses SQLite's rollback journal, since a write-ahead log is not safe on NFS."""

    def __init__(self, folder: Path, header: stored.Header) -> None:
        path = folder / f"{header.pool}{stored.SUFFIX}"
        unfinished = path.with_suffix(".tmp")  # So that no reader meets a file without its tables.
        first = sqlite3.connect(unfinished)
        try:
            first.executescript(f"BEGIN; {stored.SCHEMA}")
            row = msgspec.msgpack.encode(header), header.started
            first.execute("INSERT INTO recording VALUES (?, ?, 0)", row)
            first.commit()
        finally:
            first.close()
        self._file = sqlite3.connect(unfinished.rename(path), timeout=_BUSY_SECONDS)
        self._file.executescript("PRAGMA synchronous = NORMAL; PRAGMA cache_size = -16384")

    def write(
        self, episodes: list[OpenEpisode], shared: dict[int, bytes], now: float, is_last: bool
    ) -> None:
        rows = [
            (*astuple(episode)[:_COLUMNS], _json(episode.details) if episode.details else "")
            for episode in episodes
        ]
        steps = []
        for episode in episodes:
            if episode.entries:
                steps.append((episode.key, episode.parts, stored.encode_entries(episode.entries)))
                episode.entries, episode.parts = None, episode.parts + 1
        with self._file as file:
            # A row that is replaced gets a later rowid, by which a reader follows the file.
            self._insert("INSERT OR REPLACE INTO episodes", rows)
            self._insert("INSERT INTO steps", steps)
            self._insert("INSERT OR IGNORE INTO shared", [*shared.items()])
            file.execute("UPDATE recording SET written = ?, is_closed = ?", (now, is_last))

    def close(self) -> None:
        self._file.close()

    def _insert(self, statement: str, rows: list[tuple[Any, ...]]) -> None:
        """Many rows a statement, since each statement gives up the GIL and must wait for it."""
        for at in range(0, len(rows), 1024):
            some = rows[at : at + 1024]
            while some:
                # A power of two, so that SQLite compiles few different statements.
                count = 2 ** (len(some).bit_length() - 1)
                marks = ",".join([f"({','.join('?' * len(some[0]))})"] * count)
                fields = [field for row in some[:count] for field in row]
                self._file.execute(f"{statement} VALUES {marks}", fields)
                del some[:count]


def _json(details: stored.Details) -> str:
    return msgspec.json.encode(details).decode()
