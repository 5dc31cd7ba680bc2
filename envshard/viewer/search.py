"""What the page asks of a recording. Each answer reads an index, and never all the episodes."""

import math
from collections import defaultdict
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Annotated, Any, Literal

import msgspec

from envshard.formats import recordings as stored
from envshard.formats.recordings import Point
from envshard.recording import RecordedEpisode, Recording
from envshard.recording.read.episodes import COLUMNS
from envshard.recording.read.file import File

PAGE = 50

_MOST_POINTS = 160
_SUMS = ", ".join(Point.__struct_fields__)
_FEW = 50_000  # So many episodes are sorted sooner than another index is searched for them.

_Time = Annotated[float, msgspec.Meta(ge=0, le=1e12)]


class Query(msgspec.Struct, omit_defaults=True):
    """It is also the query of a URL."""

    since: _Time | None = None
    until: _Time | None = None
    ending: stored.Ending | Literal["running"] | None = None
    code: str | None = None
    shard: str | None = None
    min_return: float | None = None
    max_return: float | None = None
    sort: Literal["started", "total_reward", "length"] = "started"
    order: Literal["asc", "desc"] = "asc"
    page: Annotated[int, msgspec.Meta(ge=1, le=10**6)] = 1


@dataclass
class Curves:
    width: float = 1  # Of a point, in seconds.
    by_code: dict[str, dict[float, Point]] = field(default_factory=dict)  # Then by their starts.


def curves(recording: Recording, query: Query) -> Curves:
    """The codes come in the order in which they began."""
    files, finest = recording.files(), stored.WIDTHS[0]
    since, until = query.since or 0, query.until or 1e12
    inside = "FROM curves WHERE level = ? AND bucket >= ? AND bucket < ?"
    edges = [
        bucket * finest
        for file in files
        for edge in ("min", "max")
        for (bucket,) in file.query(
            f"SELECT {edge}(bucket) {inside}", 0, since / finest, until / finest
        )
        if isinstance(bucket, int)
    ]
    if not edges:
        return Curves()
    needed = (max(edges) - min(edges)) / _MOST_POINTS
    width = next((each for each in stored.WIDTHS if each > needed), stored.WIDTHS[-1])
    found: dict[str, dict[float, Point]] = defaultdict(lambda: defaultdict(Point))
    span = stored.WIDTHS.index(width), since // width, until / width
    for file in files:
        rows = file.query(f"SELECT bucket, code, {_SUMS} {inside}", *span)
        with file.reading():
            for bucket, code, *sums in rows:
                found[str(code)][bucket * width] += Point(*sums)
    in_order = sorted(found.items(), key=lambda each: (min(each[1]), max(each[1])))
    return Curves(width, {code: dict(sorted(points.items())) for code, points in in_order})


def episodes(recording: Recording, query: Query) -> tuple[list[RecordedEpisode], bool]:
    """One page, and whether another follows."""
    found: list[RecordedEpisode] = []
    for file in recording.files():
        is_live = file.is_live()
        for ending in _endings(query, is_live):
            found += (RecordedEpisode(file, row, is_live) for row in _first(file, query, ending))
    value, stop = attrgetter(query.sort), query.page * PAGE
    found.sort(key=lambda e: (not math.isnan(value(e)), value(e)), reverse=query.order == "desc")
    return found[stop - PAGE : stop], len(found) > stop


def _endings(query: Query, is_live: bool) -> list[int]:
    unended = "running" if is_live else "abandoned"
    return [at for at, each in enumerate(stored.ENDINGS) if query.ending in (None, each or unended)]


def _first(file: File, query: Query, ending: int) -> list[Any]:
    """The rows of this ending that can be on the query's page or before it."""
    conditions = {"ending = ?": ending, "started >= ?": query.since, "started < ?": query.until}
    index = f"INDEXED BY by_{query.sort}"
    if query.since or query.until:
        count = f"SELECT count(*) FROM (SELECT 1 FROM episodes {{}} LIMIT {_FEW})"
        if _ask(file, count, conditions)[0][0] < _FEW:
            index = "INDEXED BY by_started"
    conditions |= {"total_reward >= ?": query.min_return, "total_reward <= ?": query.max_return}
    filters = conditions | {"code = ?": query.code, "shard = ?": query.shard}
    order = f"ORDER BY {query.sort} {query.order} LIMIT {query.page * PAGE + 1}"
    keys = f"SELECT key FROM episodes {index} {{}} {order}"
    return _ask(file, f"SELECT {COLUMNS} FROM episodes WHERE key IN ({keys})", filters)


def _ask(file: File, statement: str, conditions: dict[str, Any]) -> list[Any]:
    given = {text: value for text, value in conditions.items() if value is not None}
    return file.query(statement.format(f"WHERE {' AND '.join(given)}"), *given.values())
