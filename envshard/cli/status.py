"""`envshard status`: each shard's metrics, read twice. Only the list of clients needs the token."""

import json
import queue
import sys
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from functools import partial
from typing import Annotated, Any, get_args

import msgspec
import typer
from rich.console import Group
from rich.live import Live
from rich.table import Table
from rich.text import Text

from envshard.cli import flags
from envshard.cli.actions import AsJson
from envshard.cli.running import console, one_line
from envshard.core.shards.link import Endpoint
from envshard.errors import Cause, EnvShardError, Unavailable
from envshard.net.metrics import read_metrics
from envshard.targets.parsing import parse_target
from envshard.targets.source import NOT_A_SHARD, Source

_LISTING_SECONDS = 10
_FULL = 0.85
_COLUMNS = {
    "shard": "{name}",
    "state": "{state}",
    "slots": "{used}/{slots}",
    "steps/s": "{steps_per_second:,.0f}",
    "step time": "{step_ms:.3g} ms",
    "busy": "{busy:.0%}",
    "limit": "{limit}",
    "calls": "{calls_running}/{concurrency}",
    "restarts": "{restarts}",
    "code": "{code}",
    "release": "{release}",
}

Row = dict[str, Any]


def status(
    target: flags.Target,
    watch: Annotated[bool, typer.Option("--watch", help="Keep the table up to date.")] = False,
    as_json: AsJson = False,
    ca: flags.Ca = None,
) -> None:
    """Show each shard's state, slots, speed, load, restarts and code, and who holds the slots."""
    with closing(parse_target(target, ca=ca)) as source:
        reports = _reports(source)
        if not watch:
            rows = next(reports)
            if as_json:
                print(json.dumps(rows))
            else:
                console().print(_tables(rows))
            if source.is_autoscaled and not rows:
                print("The set has no ready shard. A client wakes it.", file=sys.stderr)
            elif all(row["state"] == "unreachable" for row in rows):
                raise Unavailable(
                    rows[0]["error"] if rows else source.trouble or "no shard is listed"
                )
        elif as_json:
            for rows in reports:
                print(json.dumps(rows), flush=True)
        elif not console().is_terminal:  # `Live` would print nothing until the end.
            for rows in reports:
                console().print(_tables(rows))
        else:
            with Live(auto_refresh=False) as live:
                for rows in reports:
                    live.update(_tables(rows), refresh=True)


def _reports(source: Source) -> Iterator[list[Row]]:
    news: queue.Queue[list[Endpoint] | EnvShardError] = queue.Queue()
    source.start(news.put, news.put)
    try:
        listed = news.get(timeout=_LISTING_SECONDS)
    except queue.Empty:
        raise Unavailable(f"{source} listed no shards: {source.trouble}") from None
    before: dict[Endpoint, Row] | None = None
    with ThreadPoolExecutor(32) as threads:
        while True:
            while not news.empty():
                listed = news.get()
            if isinstance(listed, EnvShardError):
                raise listed
            now = dict(zip(listed, threads.map(partial(_read, source), listed), strict=True))
            if before is not None:
                yield [_row(each, before.get(each, {}), now[each]) for each in listed]
            before = now
            time.sleep(1)


def _read(source: Source, endpoint: Endpoint) -> Row:
    try:
        health = source.probe(endpoint)
        found = read_metrics(source.route(endpoint))
    except msgspec.DecodeError:
        return {"error": f"{endpoint.url} {NOT_A_SHARD}"}
    except (OSError, ValueError, EnvShardError) as error:
        return {"error": f"{endpoint.name}: {error}"}
    if "episodes_total" not in found:
        return {"error": f"{endpoint.name} runs release {health.release}, which is too old to read"}
    read: Row = {**found, "health": health, "time": time.monotonic(), "clients": None}
    with suppress(OSError, msgspec.DecodeError):  # The list of clients needs the token.
        read["clients"] = [
            {"name": each.name, "slots": each.slots, "free_in": each.free_in}
            for each in source.usages(endpoint)
        ]
    return read


def _row(endpoint: Endpoint, before: Row, now: Row) -> Row:
    row: Row = {"name": endpoint.name, "url": endpoint.url}
    if "error" in now:
        return {**row, "state": "unreachable", "error": now["error"]}
    gained = {
        name: now[name] - before.get(name, now[name])
        for name in now
        if name not in ("health", "clients")
    }
    # An idle shard shows its mean step time since it started.
    calls = gained if gained["env_call_seconds_count"] > 0 else now
    state = "ready" if now["health"].serving else "starting"
    return {
        **row,
        "state": "draining" if now["draining"] else state,
        "slots": int(now["slots"]),
        "used": int(now["slots_used"]),
        "steps_per_second": max(0, gained["steps_total"]) / (gained["time"] or 1),
        "step_ms": 1000 * calls["env_call_seconds_sum"] / (calls["env_call_seconds_count"] or 1),
        "busy": now["busy_ratio"],
        "limit": _limit(now),
        "calls_running": int(now["calls_running"]),
        "concurrency": int(now["concurrency"]),
        "code": now["health"].code or "unknown",
        "release": now["health"].release,
        "restarts": int(now["worker_restarts_total"]),
        "clients": now["clients"],
        "episodes": _episodes(now),
    }


def _episodes(metrics: Row) -> Row:
    """Sums since the shard started."""
    returns = [metrics[f"episode_returns_total:{sign}"] for sign in ("positive", "negative")]
    return {
        "count": int(metrics["episodes_total"]),
        "steps": int(metrics["episode_steps_total"]),
        "returns": returns[0] - returns[1],
        "tool_errors": int(metrics["tool_errors_total"]),
        "lost": {each: int(metrics[f"episodes_lost_total:{each}"]) for each in get_args(Cause)},
    }


def _limit(metrics: Row) -> str:
    """What holds the shard back, if anything."""
    if metrics["busy_ratio"] < _FULL:
        return "none"
    return "CPU" if metrics["cpu_ratio"] >= _FULL else "concurrency"


def _tables(rows: list[Row]) -> Group:
    parts: list[Table | str] = [_shard_table(rows)]
    if (table := _episode_table(rows)).rows:
        parts += "", table
    if any(row.get("used") and row["clients"] is None for row in rows):
        parts += "", "Who holds the slots shows with the token."
    elif usages := [each for row in rows for each in row.get("clients") or ()]:
        parts += "", _client_table(usages)
    return Group(*parts)


def _episode_table(rows: list[Row]) -> Table:
    table = Table("code", "episodes", "mean return", "mean length", "tool errors", "lost", box=None)
    for code in sorted({row["code"] for row in rows if row.get("episodes")}):
        own = [row["episodes"] for row in rows if row.get("episodes") and row["code"] == code]
        names = "count", "returns", "steps", "tool_errors"
        count, returns, steps, tool_errors = (sum(each[name] for each in own) for name in names)
        lost = sum((Counter[str](each["lost"]) for each in own), Counter[str]())
        if count or tool_errors or lost:
            means = (f"{total / count:.4g}" if count else "" for total in (returns, steps))
            causes = ", ".join(f"{number} by {cause}" for cause, number in lost.most_common())
            table.add_row(
                Text(one_line(code)), f"{count:,}", *means, f"{tool_errors:,}", causes or "0"
            )
    return table


def _client_table(usages: list[Row]) -> Table:
    slots: Counter[str] = Counter()
    for each in usages:
        slots[each["name"]] += each["slots"]
    table = Table("client", "slots", "state", box=None)
    for name, count in slots.most_common():
        left = [each["free_in"] for each in usages if each["name"] == name]
        state = "connected" if None in left else f"departed; free in {max(left)} s"
        table.add_row(Text(one_line(name)), str(count), state)
    return table


def _shard_table(rows: list[Row]) -> Table:
    table = Table(*_COLUMNS, box=None)
    for row in sorted(rows, key=lambda row: row["name"]):
        forms = list(_COLUMNS.values())[: 2 if "error" in row else None]
        table.add_row(*(Text(one_line(form.format(**row))) for form in forms))
    return table
