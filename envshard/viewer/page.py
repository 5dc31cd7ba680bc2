"""Serves the page of `envshard view`. It runs only its own script, and loads nothing but itself."""

import hmac
import math
import threading
from collections.abc import Callable
from datetime import datetime
from typing import Any

import jinja2
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import HTMLResponse, PlainTextResponse, Response
from starlette.routing import Route

from envshard.errors import EnvShardError
from envshard.formats import values
from envshard.recording import Recording
from envshard.viewer import charts, filters, markup, shown, transcripts
from envshard.viewer.filters import Query
from envshard.viewer.replaying import Replayer
from envshard.viewer.views import Context, Views

_LOOPBACK = "127.0.0.1", "localhost", "::1"
_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; img-src 'self' data:; style-src 'self'; "
    "script-src 'self'; connect-src 'self'; form-action 'self'; base-uri 'none'; "
    "frame-ancestors 'none'",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}

Answer = Callable[..., Response]


def create_app(recording: Recording, token: str, replayer: Replayer | None = None) -> Starlette:
    views, lock = Views(recording, replayer), threading.Lock()
    templates = _templates(root=f"/{token}/", folder=recording.folder.absolute())

    def guarded(answer: Answer) -> Answer:
        def guard(request: Request) -> Response:
            arguments = dict(request.path_params)
            # Against DNS rebinding, by which another site's script could read this page.
            if request.url.hostname not in _LOOPBACK:
                return _text("This page answers only as localhost.", 403)
            if not hmac.compare_digest(arguments.pop("token", "").encode(), token.encode()):
                return _text("Use the address that envshard view printed.", 403)
            with lock:
                return answer(request, **arguments)

        return guard

    def page(view: Callable[..., Context]) -> Answer:
        def answer(request: Request, **arguments: str) -> Response:
            table, query = views.refresh(), Query(request.query_params)
            if request.headers.get("If-None-Match") == table.version:
                return Response(None, 304, _HEADERS)
            common = {"query": query, "table": table, "problems": recording.problems.values()}
            try:
                name, context = view.__name__, view(query, **arguments)
                html = templates.get_template(f"{name}.html").render(context | common, view=name)
                status = 400 if query.problems else 200
            except (KeyError, ValueError) as error:
                html = templates.get_template("trouble.html").render(common, why=error.args[0])
                status = 404 if isinstance(error, KeyError) else 422
            return HTMLResponse(values.printable(html), status, _HEADERS)

        return answer

    def frame(request: Request, id: str, number: int) -> Response:
        try:
            return Response(views.frame(id, number), 200, _HEADERS, "image/png")
        except (KeyError, ValueError, EnvShardError) as error:
            return _text(str(error.args[0]), 404 if isinstance(error, KeyError) else 422)

    def file(name: str, kind: str) -> Answer:
        return lambda _: Response(templates.get_template(name).render(), 200, _HEADERS, kind)

    answers = {
        "/": page(views.curves),
        "/{token}/": page(views.curves),
        "/{token}/tasks": page(views.tasks),
        "/{token}/groups": page(views.groups),
        "/{token}/groups/{id}": page(views.group),
        "/{token}/episodes": page(views.episodes),
        "/{token}/episodes/{id}": page(views.episode),
        "/{token}/episodes/{id}/frames/{number:int}": frame,
        "/{token}/style.css": file("style.css", "text/css"),
        "/{token}/page.js": file("page.js", "text/javascript"),
    }
    return Starlette(routes=[Route(path, guarded(answer)) for path, answer in answers.items()])


def _text(text: str, status: int) -> Response:
    return PlainTextResponse(values.printable(text), status, _HEADERS)


def _templates(**constants: Any) -> jinja2.Environment:
    found = jinja2.Environment(
        loader=jinja2.PackageLoader("envshard.viewer"),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: markup.plain(value) if type(value) is str else value,
    )
    found.globals.update(constants, box=charts, endings=filters.ENDINGS)
    found.globals.update(tool_call=shown.tool_call, opening=transcripts.opening)
    found.filters.update(show=shown.show, text=shown.as_text, picture=shown.as_picture)
    found.filters.update(terminal=markup.terminal, marked=markup.marked)
    found.filters.update(time=_time, figure=_figure, whole="{:,.0f}".format)
    return found


def _time(seconds: float) -> str:
    return f"{datetime.fromtimestamp(seconds):%d %b %H:%M:%S}" if 0 <= seconds < 1e11 else "?"


def _figure(value: float, form: str = ".4g") -> str:
    """A mean of nothing is left blank."""
    return "" if math.isnan(value) else format(value, form)
