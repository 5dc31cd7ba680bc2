"""Lays curves out for `chart.html`, which draws them as SVG."""

import math
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime
from typing import Any, NamedTuple

from envshard.viewer.figures import Curve, Sums

LEFT, RIGHT, TOP, BOTTOM = 52, 470, 10, 196
COLORS = 6

_HIGHEST = 1e300  # A sum of returns may be infinite.


class Dot(NamedTuple):
    x: float
    y: float
    label: str
    query: dict[str, Any]  # The filter that lists the dot's episodes.


class Series(NamedTuple):
    style: str
    runs: list[list[Dot]]  # A line joins the dots of each run.


@dataclass
class Chart:
    title: str
    series: list[Series]
    marks: list[float]  # Where the code changed.
    times: list[tuple[float, str]]
    levels: list[tuple[float, str]]


_Point = tuple[float, float, float, dict[str, Any]]  # Its start, value, count and query.


def draw(width: float, curves: list[Curve]) -> list[Chart]:
    starts = sorted({start for curve in curves for start in curve.points})
    runs = [_runs(curve, starts) for curve in curves]
    changes = sorted(run[0] for each in runs for run in each)[1:]

    def means(total: Callable[[Sums], float]) -> dict[str, list[list[_Point]]]:
        return {
            f"c{at % COLORS} code-{at}": [
                [
                    (start, total(p) / p.scored, p.scored, {"code": curve.code or None})
                    for start in run
                    if (p := curve.points[start]).scored
                ]
                for run in own
            ]
            for at, (curve, own) in enumerate(zip(curves, runs, strict=True))
        }

    def counts(ending: str, count: Callable[[Sums], float]) -> list[list[_Point]]:
        sums: dict[float, float] = defaultdict(float)
        for curve in curves:
            for start, point in curve.points.items():
                sums[start] += count(point)
        return [[(start, n, 0, {"ending": ending})] for start, n in sorted(sums.items()) if n]

    failures = {
        "lost": counts("lost", lambda p: p.lost),
        "error": counts("error", lambda p: p.errors),
    }
    titled = {
        "Mean return": means(lambda point: point.returns),
        "Mean length": means(lambda point: point.lengths),
        "Lost episodes (red) and errors (brown)": failures,
    }
    return [
        _lay_out(title, series, width, (starts[0], starts[-1] + width), changes)
        for title, series in titled.items()
        if any(run for each in series.values() for run in each)
    ]


def _runs(curve: Curve, starts: list[float]) -> list[list[float]]:
    """Splits the curve's points at the times when only other versions of the code ran."""
    runs: list[list[float]] = []
    before = -2
    for start in curve.points:
        if (at := bisect_left(starts, start)) != before + 1:
            runs.append([])
        runs[-1].append(start)
        before = at
    return runs


def _lay_out(
    title: str,
    series: dict[str, list[list[_Point]]],
    width: float,
    span: tuple[float, float],
    changes: list[float],
) -> Chart:
    heights = [_bounded(point[1]) for runs in series.values() for run in runs for point in run]
    levels = _levels(min(0, *heights), max(0, *heights))
    first, last = span
    form = "%H:%M:%S" if last - first < 3600 else "%d %b %H:%M"

    def x(time: float) -> float:
        return round(LEFT + (RIGHT - LEFT) * (time - first) / (last - first), 1)

    def y(value: float) -> float:
        share = (_bounded(value) - levels[0]) / (levels[-1] - levels[0])
        return round(BOTTOM - (BOTTOM - TOP) * share, 1)

    def dot(start: float, value: float, count: float, query: dict[str, Any]) -> Dot:
        noun = "episode" if count == 1 else "episodes"
        of = f" over {count:,.0f} {noun}" if count else ""
        label = f"{value:.4g}{of}, {datetime.fromtimestamp(start):{form}}"
        when = {"since": start, "until": start + width}
        return Dot(x(start + width / 2), y(value), label, query | when)

    times = (first + (last - first) * share for share in (0.1, 0.5, 0.9))
    return Chart(
        title,
        [Series(style, [[dot(*p) for p in run] for run in runs]) for style, runs in series.items()],
        [*map(x, changes)],
        [(x(time), f"{datetime.fromtimestamp(time):{form}}") for time in times],
        [(y(level), f"{level:.3g}") for level in levels],
    )


def _levels(low: float, high: float) -> list[float]:
    """Round numbers for the axis, which enclose `low` and `high`."""
    rough = max(high - low, 1e-300) / 4 if high > low else 0.25
    unit = 10.0 ** math.floor(math.log10(rough))
    step = next(unit * factor for factor in (1, 2, 2.5, 5, 10) if unit * factor >= rough)
    stop = math.ceil(high / step) if high > low else 4
    return [number * step for number in range(math.floor(low / step), stop + 1)]


def _bounded(value: float) -> float:
    return max(-_HIGHEST, min(_HIGHEST, value))
