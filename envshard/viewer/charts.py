"""The curves as SVG. Each point links to its episodes, so the page needs no script."""

from collections.abc import Callable
from datetime import datetime
from typing import Any
from urllib.parse import urlencode

import pygal
from markupsafe import Markup
from pygal.style import Style

from envshard.formats.recordings import Point
from envshard.viewer.search import Curves

COLORS = "#2166ac", "#d6600f", "#1b7837", "#762a83", "#8c6d31", "#c51b7d"

_MARK, _LOST, _ERROR = "#6b7280", "#b91c1c", "#a16207"
_HIGHEST = 1e30  # A sum of returns may be infinite.

Series = tuple[str, list[Any]]
"""A colour and its points."""


def draw(curves: Curves) -> dict[str, Markup]:
    """By their titles."""

    def means(total: Callable[[Point], float]) -> list[Series]:
        return [
            (
                color_of(at),
                [_dot(curves, t, total(p) / p.scored) for t, p in own.items() if p.scored],
            )
            for at, own in enumerate(curves.by_code.values())
        ]

    def counts(ending: str, color: str, count: Callable[[Point], int]) -> Series:
        sums: dict[float, int] = {}
        for points in curves.by_code.values():
            for start, point in points.items():
                sums[start] = sums.get(start, 0) + count(point)
        return color, [_dot(curves, t, sums[t], ending) for t in sorted(sums)]

    failures = [
        counts("error", _ERROR, lambda p: p.errors),
        counts("lost", _LOST, lambda p: p.lost),
    ]
    return {
        "Mean return": _chart(curves, means(lambda point: point.returns)),
        "Mean length": _chart(curves, means(lambda point: point.lengths)),
        "Lost episodes (red) and errors (brown)": _chart(curves, failures),
    }


def color_of(code_number: int) -> str:
    return COLORS[code_number % len(COLORS)]


def _dot(curves: Curves, start: float, value: float, ending: str = "") -> dict[str, Any]:
    query: dict[str, Any] = {"since": start, "until": start + curves.width}
    query |= {"ending": ending} if ending else {"sort": "total_reward"}
    link = {"href": f"episodes?{urlencode(query)}", "target": "_top"}
    value = max(-_HIGHEST, min(_HIGHEST, value))
    return {"value": (start, value), "xlink": link, "label": f"{value:.4g}"}


def _chart(curves: Curves, series: list[Series]) -> Markup:
    starts = [start for points in curves.by_code.values() for start in points]
    first, last = min(starts), max(starts) + curves.width
    heights = [dot["value"][1] for _, dots in series for dot in dots] or [0]
    low, high = min(0, *heights), max(heights)
    high = high if high > low else low + 1
    changes = [min(points) for points in curves.by_code.values()][1:]
    form = "%H:%M:%S" if last - first < 3600 else "%d %b %H:%M"
    ticks = [first + (last - first) * (at + 0.4) / 4 for at in range(4)]
    colors = [_MARK] * len(changes) + [color for color, _ in series]
    chart = pygal.XY(
        width=480,
        height=250,
        margin=8,
        dots_size=3.5,
        show_legend=False,
        include_x_axis=True,
        max_scale=6,
        range=(low, high),
        xrange=(first, last),
        truncate_label=-1,
        value_formatter=lambda value: f"{value:.4g}",
        js=[],
        style=Style(
            colors=colors,
            background="transparent",
            plot_background="transparent",
            font_family="system-ui, sans-serif",
            label_font_size=13,
            major_label_font_size=13,
            guide_stroke_color="#e5e7eb",
            major_guide_stroke_color="#d1d5db",
            opacity=1,
            stroke_width=1.5,
        ),
    )
    chart.x_labels = [{"value": t, "label": f"{datetime.fromtimestamp(t):{form}}"} for t in ticks]
    for start in changes:
        dashed = {"dasharray": "5 4", "width": 1.5}
        chart.add("new code", [(start, low), (start, high)], show_dots=False, stroke_style=dashed)
    for _, dots in series:
        chart.add("", dots)
    return Markup(chart.render(disable_xml_declaration=True))  # It holds no text from the file.
