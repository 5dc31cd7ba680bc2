"""All of a folder's episodes, without their steps, as columns in memory.

Every view is worked out from them, so a file needs no index and no sums, whatever its format.
"""

import math
import time
from collections import defaultdict
from contextlib import suppress
from functools import lru_cache
from itertools import count
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from envshard.formats import recordings as stored
from envshard.recording import Recording
from envshard.recording.read.episodes import COLUMNS, Row
from envshard.recording.read.file import File

Array = NDArray[Any]

_NAMED = "pool", "env", "task", "shard", "code", "cause"
_ROW = np.dtype(
    [
        *((name, "i8") for name in ("key", "family", "length")),
        *((name, "f8") for name in ("started", "seconds", "total_reward")),
        *((name, "i4") for name in _NAMED),  # Each is an index into `Table.names`.
        ("ending", "i1"),
        *((name, "?") for name in ("has_steps", "has_score", "is_whole")),
    ]
)
_LATEST = 1e11  # The latest timestamp that is shown as a date.
_decode_details = lru_cache(maxsize=4096)(msgspec.json.Decoder(stored.Details).decode)


class Table:
    """Episodes in the order in which they began. `total_reward` is NaN if there is no score."""

    def __init__(self, rows: list[Array], names: list[str], is_live: bool, version: str) -> None:
        self.names, self.is_live, self.version = names, is_live, version
        joined = np.concatenate([np.empty(0, _ROW), *rows])
        order = joined["started"].argsort(kind="stable")
        self._columns = {name: joined[name][order] for name in _ROW.names or ()}
        # A fork or a restored episode has only a part of its return.
        self._columns["counts"] = self["is_whole"] & np.isfinite(self["total_reward"])
        self.envs = sorted(names[each] for each in np.flatnonzero(np.bincount(self["env"])))

    def __getitem__(self, name: str) -> Array:
        return self._columns[name]

    def __len__(self) -> int:
        return len(self["key"])

    def describe(self, at: int) -> dict[str, Any]:
        """One row, with the field names of a `RecordedEpisode`."""
        row = {name: column[at].item() for name, column in self._columns.items()}
        row |= {name: self.names[row[name]] for name in _NAMED}
        return row | {
            "id": stored.id_of(row["pool"], row["key"]),
            "group": f"g{stored.id_of(row['pool'], row['family'])}" if row["family"] else None,
            "ending": stored.ENDINGS[row["ending"]],
            "total_reward": row["total_reward"] if row["has_score"] else None,
        }


class Follower:
    """Reads only what has been written since it last looked."""

    def __init__(self, recording: Recording) -> None:
        self._recording, self._parts = recording, dict[File, _Part]()
        # Each new name gets the next number. 0 stands for no name.
        self._numbers: dict[str, int] = defaultdict(count(1).__next__, {"": 0})
        self._state: object = None

    def table(self) -> Table:
        self._parts = {file: self._parts.get(file) or _Part() for file in self._recording.files()}
        for file, part in self._parts.items():
            with suppress(FileNotFoundError), self._recording.noting(file):
                self._follow(file, part)
        now = time.time()
        lives = [now < part.live_until for part in self._parts.values()]
        parts = [*zip(self._parts.values(), lives, strict=True)]
        state = (
            [(part, part.changes, is_live) for part, is_live in parts],
            {*self._recording.problems},
        )
        if state != self._state:
            rows = [part.rows if is_live else _abandoned(part.rows) for part, is_live in parts]
            self._state = state
            self._table = Table(rows, [*self._numbers], any(lives), str(time.time_ns()))
        return self._table

    def _follow(self, file: File, part: "_Part") -> None:
        status = file.path.stat()
        if (stamp := (status.st_mtime_ns, status.st_size)) == part.stamp:
            return
        part.stamp, part.live_until = stamp, file.live_until()
        found, after = [], part.last if file.version > 1 else -1  # Format 1 writes rows in place.
        for rows in file.scan(COLUMNS, "rowid", after, self._recording.report):
            part.last = max(part.last, *(row[0] for row in rows), -1)
            found.append(self._convert(file, rows))
        if sum(map(len, found)):
            latest_first = np.concatenate([part.rows, *found])[::-1]
            part.rows = latest_first[np.unique(latest_first["key"], return_index=True)[1]]
            part.changes += 1

    def _convert(self, file: File, rows: list[Any]) -> Array:
        with suppress(ValueError), file.reading():
            return self._as_array(file, rows)
        sound = [np.empty(0, _ROW)]
        for row in rows:
            with self._recording.noting(file), file.reading():
                sound.append(self._as_array(file, [row]))
        return np.concatenate(sound)

    def _as_array(self, file: File, rows: list[Any]) -> Array:
        found, numbers = [], self._numbers
        origin = numbers[file.header.pool], numbers[file.header.env.id]
        for row in msgspec.convert([row[1:] for row in rows], list[Row]):
            key, ending, started, seconds, length, total, shard, code, family, has_steps, text = row
            if not (0 <= ending < len(stored.ENDINGS) and 0 <= started < _LATEST):
                raise ValueError("an episode has no ending or no time")
            details = _decode_details(text or "{}")
            has_score = stored.has_score(ending, details)
            total = total if has_score and total is not None else math.nan
            task, cause = numbers[file.task(details.options) or ""], numbers[details.cause or ""]
            names = *origin, task, numbers[shard], numbers[code], cause
            flags = has_steps, has_score, details.first_step == 0
            found.append((key, family, length, started, seconds, total, *names, ending, *flags))
        return np.array(found, _ROW)


class _Part:
    """What is known of one file."""

    def __init__(self) -> None:
        self.rows: Array = np.empty(0, _ROW)
        self.stamp, self.live_until = (0, 0), 0.0
        self.last, self.changes = -1, 0


def _abandoned(rows: Array) -> Array:
    changed = rows.copy()
    changed["ending"][rows["ending"] == stored.RUNNING] = stored.ABANDONED
    return changed
