"""Each view gives the variables of the template that has its name."""

import math
from collections.abc import Sequence
from functools import lru_cache
from itertools import zip_longest
from typing import Any, NamedTuple

from msgspec.structs import replace

from envshard.recording import RecordedEpisode, Recording
from envshard.viewer import charts, transcripts
from envshard.viewer.figures import Columns, Figures, order_by
from envshard.viewer.filters import Query
from envshard.viewer.frames import Frames
from envshard.viewer.replaying import Replayer
from envshard.viewer.table import Array, Follower, Table

ROWS, STEPS = 50, 100  # On one page.

_MOST_MEMBERS = 32  # How many of a group's members are compared, or shown in its row.

Context = dict[str, Any]


class Pages(NamedTuple):
    number: int
    last: int
    total: int
    size: int

    def of(self, items: Any) -> Any:
        return items[(self.number - 1) * self.size : self.number * self.size]


class Views:
    def __init__(self, recording: Recording, replayer: Replayer | None) -> None:
        self._recording, self._follower = recording, Follower(recording)
        self._frames, self._env = Frames(replayer), replayer and replayer.given
        self._figures = Figures(self._follower.table())
        self._episode = lru_cache(4)(recording.__getitem__)

    def refresh(self) -> Table:
        if (table := self._follower.table()) is not self._figures.table:
            self._figures = Figures(table)
            self._episode.cache_clear()
        return table

    def curves(self, query: Query) -> Context:
        sections = []
        for env in [query.filter.env] if query.filter.env else self._figures.table.envs:
            width, curves = self._figures.curves(replace(query.filter, env=env))
            if curves:
                sections.append((env, width, curves, charts.draw(width, curves)))
        return {"sections": sections}

    def tasks(self, query: Query) -> Context:
        columns = self._figures.tasks(query.filter)
        if sought := query.given.get("name", "").strip().lower():
            fits = [sought in name.lower() for name in columns["name"]]
            columns = {name: column[fits] for name, column in columns.items()}
        return _sorted_page(columns, query, "total_reward", "asc")

    def groups(self, query: Query) -> Context:
        table, (columns, members) = self._figures.table, self._figures.groups(query.filter)
        found = _sorted_page(columns, query, "spread", "desc")
        for row in found["rows"]:
            own = members[row["start"] :][: min(row["episodes"], _MOST_MEMBERS)]
            row["members"] = [*map(table.describe, own)]
        return found

    def episodes(self, query: Query) -> Context:
        by = query.sort if query.sort in ("total_reward", "length") else "started"
        rows = self._figures.episodes(query.filter, by, (order := query.order or "asc") == "desc")
        pages = _pages(len(rows), ROWS, query.page)
        shown = [*map(self._figures.table.describe, pages.of(rows))]
        return {"rows": shown, "pages": pages, "sort": (by, order)}

    def episode(self, query: Query, id: str) -> Context:
        episode = self._episode(id)
        steps, first = transcripts.own_steps(episode), episode.first_step or 0
        wanted = _step_among(query, first, len(steps))
        pages = _pages(len(steps), STEPS, query.page if wanted is None else wanted // STEPS + 1)
        return {
            "episode": episode,
            "steps": pages.of(steps),
            "pages": pages,
            "frame": (pages.number - 1) * STEPS if wanted is None else wanted,
            "has_frames": self._frames.has_any(episode),
            "members": self._recording.group(episode.group) if episode.group else [],
            "code": self._code_to_open,
        }

    def group(self, query: Query, id: str) -> Context:
        if not (members := self._recording.group(id)):
            raise KeyError(f"there is no group {id!r}")
        a, b = _chosen(members, query)
        some = {each.id: each for each in (*members[:_MOST_MEMBERS], a, b)}
        paths = {id: transcripts.all_steps(self._recording, each) for id, each in some.items()}
        partings = {id: next(transcripts.partings(paths[a.id], paths[id]), None) for id in paths}
        differences = transcripts.partings(paths[a.id], paths[b.id])
        pairs = [*enumerate(zip_longest(paths[a.id], paths[b.id]))]
        wanted = _step_among(query, 0, len(pairs))
        if wanted is None and "page" not in query.given and (parting := partings[b.id]):
            wanted = parting.number
        pages = _pages(len(pairs), STEPS, query.page if wanted is None else wanted // STEPS + 1)
        return {
            "id": id,
            "members": members,
            "a": a,
            "b": b,
            "partings": partings,
            "other_action": next((each for each in differences if each.what == "action"), None),
            "pairs": pages.of(pairs),
            "pages": pages,
            "code": self._code_to_open,
        }

    def frame(self, id: str, number: int) -> bytes:
        return self._frames.get(self._episode(id), number)

    def _code_to_open(self, step: transcripts.Step) -> str:
        return transcripts.code_to_open(step, self._recording.folder, self._env or None)


def _pages(total: int, size: int, wanted: int) -> Pages:
    last = max(1, math.ceil(total / size))
    return Pages(min(wanted, last), last, total, size)


def _sorted_page(columns: Columns, query: Query, usual: str, usual_order: str) -> Context:
    by, order = usual, usual_order
    if query.sort and query.sort in columns:
        by, order = query.sort, query.order or "asc"
    rows: Array = order_by(columns[by], order == "desc")
    pages = _pages(len(rows), ROWS, query.page)
    some = {name: column[pages.of(rows)].tolist() for name, column in columns.items()}
    shown = [dict(zip(some, row, strict=True)) for row in zip(*some.values(), strict=True)]
    return {"rows": shown, "pages": pages, "sort": (by, order)}


def _step_among(query: Query, first: int, count: int) -> int | None:
    """The index of the query's step among `count` steps that are numbered from `first`."""
    if query.step is None:
        return None
    if first <= query.step < first + count:
        return query.step - first
    query.problems["step"] = f"It has the steps {first:,} to {max(first, first + count - 1):,}."
    return None


def _chosen(members: Sequence[RecordedEpisode], query: Query) -> list[RecordedEpisode]:
    """The two members to compare: the best and the worst, unless the query names others."""
    scored = [e for e in members if e.total_reward is not None and not math.isnan(e.total_reward)]
    ranked = sorted(scored, key=lambda each: -(each.total_reward or 0))
    by_id = {each.id: each for each in members}
    a = by_id.get(query.given.get("a", "")) or (ranked or members)[0]
    others = [each for each in (*members, *ranked) if each is not a] or [a]
    return [a, by_id.get(query.given.get("b", "")) or others[-1]]
