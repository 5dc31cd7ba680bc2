"""The page of `envshard view`. It runs no script, and loads nothing but itself."""

import hmac
import threading
from collections.abc import Callable, Iterator
from datetime import datetime
from itertools import islice
from typing import Any
from urllib.parse import urlencode

import jinja2
import msgspec
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import HTMLResponse, PlainTextResponse, Response
from starlette.routing import Route

from envshard.adapters.content import is_picture
from envshard.errors import EnvShardError
from envshard.formats import recordings as stored
from envshard.formats import values
from envshard.recording import RecordedEpisode, Recording
from envshard.recording.read.turns import Turn
from envshard.viewer import charts, search, shown
from envshard.viewer.replaying import Replayer, repeat
from envshard.viewer.search import Query

_TURNS = 100  # On one page.
_MEMBERS = 16  # Side by side on one page.
_CHARACTERS = 40_000  # Of one value.
_LOOPBACK = "127.0.0.1", "localhost", "::1"
_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; img-src data:; style-src 'unsafe-inline'; "
    "form-action 'self'; frame-ancestors 'none'",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}

Context = dict[str, Any]


def create_app(recording: Recording, token: str, replayer: Replayer | None = None) -> Starlette:
    views, lock = _Views(recording, replayer), threading.Lock()
    templates = _templates(root=f"/{token}/", folder=recording.folder)

    def route(path: str, view: Callable[..., Context]) -> Route:
        def answer(request: Request) -> Response:
            arguments = dict(request.path_params)
            # Under another name, a web page whose address was pointed here could read it.
            if request.url.hostname not in _LOOPBACK:
                return PlainTextResponse("This page answers only as localhost.", 403, _HEADERS)
            if not hmac.compare_digest(arguments.pop("token", "").encode(), token.encode()):
                return PlainTextResponse(
                    "Use the address that envshard view printed.", 403, _HEADERS
                )
            given = {name: text for name, text in request.query_params.items() if text}
            try:
                with lock:
                    query = msgspec.convert(given, Query, strict=False)
                    page = templates.get_template(f"{view.__name__}.html").render(
                        view(query, **arguments), query=query, problems=recording.problems.values()
                    )
            except (KeyError, ValueError) as error:
                status = 404 if isinstance(error, KeyError) else 400
                return PlainTextResponse(values.printable(str(error.args[0])), status, _HEADERS)
            return HTMLResponse(values.printable(page), headers=_HEADERS)

        return Route(path, answer)

    paths: dict[str, Callable[..., Context]] = {
        "/": views.curves,
        "/{token}/": views.curves,
        "/{token}/episodes": views.episodes,
        "/{token}/episodes/{id}": views.episode,
        "/{token}/groups/{id}": views.group,
    }
    return Starlette(routes=[route(path, view) for path, view in paths.items()])


class _Views:
    """Each gives the variables of the template that has its name."""

    def __init__(self, recording: Recording, replayer: Replayer | None) -> None:
        self._recording, self._replayer = recording, replayer

    def curves(self, query: Query) -> Context:
        found, files = search.curves(self._recording, query), self._recording.files()
        versions = []
        for at, (code, points) in enumerate(found.by_code.items()):
            total = msgspec.structs.asdict(sum(points.values(), stored.Point()))
            span = {"since": min(points), "until": max(points) + found.width}
            versions.append({"code": code, "color": charts.color_of(at), **span, **total})
        return {
            "charts": charts.draw(found) if versions else {},
            "versions": versions,
            "envs": sorted({file.header.env.id for file in files}),
            "is_live": not files or any(file.is_live() for file in files),
        }

    def episodes(self, query: Query) -> Context:
        found, has_more = search.episodes(self._recording, query)
        return {"episodes": found, "has_more": has_more}

    def episode(self, query: Query, id: str) -> Context:
        episode, first = self._recording[id], (query.page - 1) * _TURNS
        turns, trouble = [*islice(_numbered(episode), first, first + _TURNS + 1)], None
        frames: dict[int, Any] = {}
        if self._replayer and not episode.why_not_replayable():
            try:
                frames.update(
                    _frames(self._replayer, episode, [turn for _, turn in turns[:_TURNS]])
                )
            except (EnvShardError, ValueError) as error:
                trouble = f"Frames are missing: {error}"
        return {
            "episode": episode,
            "turns": turns[:_TURNS],
            "has_more": len(turns) > _TURNS,
            "frames": frames,
            "trouble": trouble,
            "members": self._recording.group(episode.group) if episode.group else [],
            "is_live": episode.ending is None,
        }

    def group(self, query: Query, id: str) -> Context:
        if not (members := self._recording.group(id)):
            raise KeyError(f"there is no group {id!r}")
        some = members[(query.page - 1) * _MEMBERS :]
        columns = [(each, [*islice(_numbered(each), _TURNS)]) for each in some[:_MEMBERS]]
        return {"id": id, "columns": columns, "has_more": len(some) > _MEMBERS, "frames": {}}


def _numbered(episode: RecordedEpisode) -> Iterator[tuple[int | None, Turn]]:
    steps = 0
    for at, turn in enumerate(episode.turns):
        steps += turn.is_step
        yield steps if turn.is_step or not at else None, turn


def _frames(
    replayer: Replayer, episode: RecordedEpisode, turns: list[Turn]
) -> Iterator[tuple[int, Any]]:
    """With the `id` of each turn: the observation if that is a picture, or else a rendering."""
    wanted = {id(turn) for turn in turns if not turn.has_failed}
    renders = "rgb_array" in replayer.render_modes
    with replayer.opened(episode, renders) as env:
        for recorded, now in repeat(env, episode):
            if id(recorded) in wanted and (recorded.observation is None or renders):
                has_own = is_picture(now.observation) or env.render_mode != "rgb_array"
                yield id(recorded), now.observation if has_own else env.render()
            wanted.discard(id(recorded))
            if not wanted:
                break


def _templates(**constants: Any) -> jinja2.Environment:
    loader = jinja2.PackageLoader("envshard.viewer")
    found = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True)
    found.globals.update(constants, link=_link, id_of=id, tool_call=shown.tool_call)
    found.filters.update(show=shown.show, text=shown.as_text, clip=_clip, time=_time)
    return found


def _link(query: Query, **changes: Any) -> str:
    changed = msgspec.structs.replace(query, **{"page": 1} | changes)
    return f"?{urlencode(msgspec.to_builtins(changed))}"


def _clip(text: str) -> str:
    if len(text) <= _CHARACTERS:
        return text
    half = _CHARACTERS // 2
    return f"{text[:half]}\n[{len(text) - _CHARACTERS:,} characters are not shown]\n{text[-half:]}"


def _time(seconds: float) -> str:
    return f"{datetime.fromtimestamp(seconds):%d %b %H:%M:%S}" if 0 <= seconds < 1e11 else "?"
