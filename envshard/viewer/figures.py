"""Works out the page's figures from a table. Results are cached, for paging and zooming."""

import math
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from envshard.formats import recordings as stored
from envshard.viewer.filters import Filter
from envshard.viewer.table import Array, Table

Columns = dict[str, Array]

_MOST_POINTS = 96
_KEPT = 16


class Sums(NamedTuple):
    episodes: float
    lost: float
    errors: float
    scored: float  # How many episodes `returns` and `lengths` are summed over.
    returns: float
    lengths: float


@dataclass
class Curve:
    """The episodes of one version of an env's code. A point's key is the time it starts at."""

    code: str
    points: dict[float, Sums]
    total: Sums


class Figures:
    def __init__(self, table: Table) -> None:
        self.table = table
        self._matching = lru_cache(_KEPT)(self._find_matching)
        self._by_code = lru_cache(_KEPT)(self._split_by_code)
        self.episodes = lru_cache(_KEPT)(self._sort_episodes)
        self.groups = lru_cache(_KEPT)(self._sum_groups)
        self.tasks = lru_cache(_KEPT)(self._sum_tasks)

    def select(self, wanted: Filter) -> Array:
        """The indices of the table's rows that match, in order."""
        rows, started = self._matching(replace(wanted, since=None, until=None))
        return rows[slice(*started.searchsorted(_span(wanted)))]

    def curves(self, wanted: Filter) -> tuple[float, list[Curve]]:
        """The width of a point in seconds, and the curves in the order in which they began."""
        if not len(rows := self.select(wanted)):
            return 1, []
        first, last = self.table["started"][rows[[0, -1]]].tolist()
        # A power of two, so that a point's edges are exact in a URL.
        width = 2.0 ** math.ceil(math.log2(max(last - first, 0.1) / (_MOST_POINTS - 1)))
        edges = np.arange(first // width, last // width + 2) * width
        curves = []
        for code, started, values in self._by_code(replace(wanted, since=None, until=None)):
            bounds = started.searchsorted(edges.clip(*_span(wanted)))
            if len(filled := np.flatnonzero(np.diff(bounds))):
                with np.errstate(all="ignore"):
                    sums = np.add.reduceat(values[:, : bounds[-1]], bounds[filled], axis=1)
                    total = Sums(*sums.sum(axis=1).tolist())
                points = dict(
                    zip(edges[filled].tolist(), map(Sums._make, sums.T.tolist()), strict=True)
                )
                curves.append((started[bounds[0]], Curve(code, points, total)))
        return width, [curve for _, curve in sorted(curves, key=lambda each: each[0])]

    def _find_matching(self, wanted: Filter) -> tuple[Array, Array]:
        table, names = self.table, self.table.names
        fits = np.ones(len(table), bool)
        for column in ("env", "task", "shard"):
            if (name := getattr(wanted, column)) is not None:
                fits &= table[column] == (names.index(name) if name in names else -1)
        if code := wanted.code:
            begins = [name.startswith(code) or f"+{code}" in name for name in names]
            fits &= np.array(begins)[table["code"]]
        if wanted.ending == "finished":
            fits &= (table["ending"] == stored.TERMINATED) | (table["ending"] == stored.TRUNCATED)
        elif wanted.ending:
            is_wanted = [(each or "running") == wanted.ending for each in stored.ENDINGS]
            fits &= np.array(is_wanted)[table["ending"]]
        if wanted.steps:
            fits &= table["has_steps"] == (wanted.steps == "yes")
        if wanted.min_return is not None:
            fits &= table["total_reward"] >= wanted.min_return
        if wanted.max_return is not None:
            fits &= table["total_reward"] <= wanted.max_return
        rows = np.flatnonzero(fits)
        return rows, table["started"][rows]

    def _split_by_code(self, wanted: Filter) -> list[tuple[str, Array, Array]]:
        table, rows = self.table, self.select(wanted)
        rows = rows[table["ending"][rows] != stored.RUNNING]
        codes = table["code"][rows]
        parts = ((code, rows[codes == code]) for code in np.flatnonzero(np.bincount(codes)))
        return [(table.names[c], table["started"][own], self._values(own)) for c, own in parts]

    def _values(self, rows: Array) -> Array:
        """An array of `[fields of Sums, rows]`."""
        table = self.table
        ending, counts = table["ending"][rows], table["counts"][rows]
        scores = (np.where(counts, table[name][rows], 0) for name in ("total_reward", "length"))
        kinds = ending != stored.RUNNING, ending == stored.LOST, ending == stored.ERROR
        return np.array([*kinds, counts, *scores], float)

    def _sort_episodes(self, wanted: Filter, by: str, is_descending: bool) -> Array:
        rows = self.select(wanted)
        if by == "started":
            return rows[::-1] if is_descending else rows
        return rows[order_by(self.table[by][rows], is_descending)]

    def _sum_groups(self, wanted: Filter) -> tuple[Columns, Array]:
        """Returns the groups' columns, and their members' rows. Forks' returns are left out."""
        table, rows = self.table, self.select(wanted)
        rows = rows[table["family"][rows] != 0]
        rows = rows[np.lexsort((table["family"][rows], table["pool"][rows]))]
        is_first = np.ones(len(rows), bool)
        is_first[1:] = (np.diff(table["family"][rows]) != 0) | (np.diff(table["pool"][rows]) != 0)
        starts = np.flatnonzero(is_first)
        returns = np.where(table["counts"][rows], table["total_reward"][rows], np.nan)
        with np.errstate(all="ignore"):
            scored = np.add.reduceat(table["counts"][rows].astype(int), starts)
            mean = np.add.reduceat(np.nan_to_num(returns), starts) / scored
            spread = np.fmax.reduceat(returns, starts) - np.fmin.reduceat(returns, starts)
        firsts = {name: table[name][rows[starts]] for name in ("task", "env", "started")}
        spans = {"start": starts, "episodes": np.diff(starts, append=len(rows))}
        figures = {"total_reward": mean, "spread": np.where(scored > 1, spread, np.nan)}
        return firsts | spans | figures, rows

    def _sum_tasks(self, wanted: Filter) -> Columns:
        """`groups` counts groups with two scores or more. `equal` is their share with no spread."""
        table, rows = self.table, self.select(wanted)
        rows = rows[table["task"][rows] != 0]
        tasks, size = table["task"][rows], len(table.names)
        sums = Sums._make(np.bincount(tasks, each, size) for each in self._values(rows))
        groups = self.groups(wanted)[0]
        compared = np.bincount(groups["task"], ~np.isnan(groups["spread"]), size)
        with np.errstate(all="ignore"):
            found = {
                "name": np.array(table.names, object),
                "episodes": np.bincount(tasks, None, size),
                "total_reward": np.divide(sums.returns, sums.scored),
                "length": np.divide(sums.lengths, sums.scored),
                "losses": np.add(sums.lost, sums.errors),
                "groups": compared,
                "equal": np.bincount(groups["task"], groups["spread"] == 0, size) / compared,
            }
        return {name: column[found["episodes"] > 0] for name, column in found.items()}


def order_by(values: Array, is_descending: bool) -> Array:
    """Ties keep their order, and NaN comes last either way."""
    if values.dtype == object:
        return values.argsort()[:: -1 if is_descending else 1]
    return (-values if is_descending else values).argsort(kind="stable")


def _span(wanted: Filter) -> tuple[float, float]:
    since = -math.inf if wanted.since is None else wanted.since
    return since, math.inf if wanted.until is None else max(since, wanted.until)
