"""The three JSON protocols as one application, and the status that each failure gets."""

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError

from envpod.api import openenv, opentinker, v1
from envpod.api.episodes import Episodes, ReusedKey, UnknownEpisode
from envpod.api.siblings import Siblings
from envpod.api.values import respond
from envshard import CapacityError, EnvError, EnvShardError, EpisodeLost
from envshard.errors import UsageError
from envshard.formats.values import CannotTravel

_STATUSES: dict[type[Exception], int] = {
    UnknownEpisode: 404,
    UsageError: 404,  # The episode was ended during the step.
    ReusedKey: 409,
    EpisodeLost: 410,
    CannotTravel: 413,  # The JSON is too deep, once the stream's own levels are added.
    ValueError: 422,
    CapacityError: 429,
    EnvError: 500,
    EnvShardError: 503,
}


def create_app(episodes: Episodes, siblings: Siblings | None = None) -> FastAPI:
    """The application checks no token, so it belongs behind the `Guard`."""
    app = FastAPI(title="EnvShard", version="1", docs_url=None, redoc_url=None)
    app.include_router(v1.routes(episodes))
    app.include_router(opentinker.routes(episodes, siblings))
    app.include_router(openenv.routes(episodes))
    for kind in (*_STATUSES, RequestValidationError):
        app.add_exception_handler(kind, _explain)
    return app


async def _explain(_: Request, error: Exception) -> Response:
    if isinstance(error, RequestValidationError):
        problems = (f"{'.'.join(map(str, e['loc']))}: {e['msg']}" for e in error.errors())
        return respond({"detail": "; ".join(problems)}, 422)
    status = next(status for kind, status in _STATUSES.items() if isinstance(error, kind))
    body: dict[str, object] = {"detail": str(error)}
    if isinstance(error, EpisodeLost):
        body["cause"] = error.cause
    return respond(body, status, {"Retry-After": "1"} if status in (429, 503) else None)
