"""EnvShard's own JSON routes."""

from typing import Annotated, Any

from fastapi import APIRouter, Header, Response, Security
from fastapi.security import HTTPBearer
from pydantic import BaseModel, ConfigDict, Field

from envpod.api.episodes import Episodes
from envpod.api.values import respond
from envshard.formats import spaces


class NewEpisode(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)
    seed: Annotated[int, Field(ge=0)] | None = None
    options: dict[str, Any] | None = None
    kwargs: dict[str, Any] | None = None


class Action(BaseModel):
    model_config = ConfigDict(extra="forbid")
    action: Any


class Started(BaseModel):
    id: str
    observation: Any
    info: dict[str, Any]


class Stepped(BaseModel):
    observation: Any
    reward: Any
    terminated: bool | dict[str, bool]
    truncated: bool | dict[str, bool]
    info: dict[str, Any]
    done: bool | None = Field(None, description="Only if the flags are by agent.")


class Problem(BaseModel):
    detail: str
    cause: str | None = Field(None, description="With 410: timeout, crash, memory or shard.")


_PROBLEMS = {
    401: "The token is missing or wrong.",
    404: "The episode is unknown, over or expired.",
    409: "The Idempotency-Key was used for another step.",
    410: "The episode was lost.",
    413: "The body is too large, too deeply nested, or has too many arrays and objects.",
    422: "A field is wrong. The env has not moved.",
    429: "Every slot is in use.",
    500: "The env raised.",
    503: "No shard is available.",
}


def routes(episodes: Episodes) -> APIRouter:
    router = APIRouter(
        prefix="/v1",
        responses={
            code: {"model": Problem, "description": text} for code, text in _PROBLEMS.items()
        },
        # This only describes the token in OpenAPI. The guard checks it.
        dependencies=[Security(HTTPBearer(auto_error=False))],
    )

    @router.get("/env")
    async def describe_env() -> Response:
        served = await episodes.served()
        return respond(
            {
                "id": served.id,
                "kwargs": served.kwargs,
                "client_kwargs": served.client_kwargs,
                "observation_space": spaces.describe(served.observation_space),
                "action_space": spaces.describe(served.action_space),
                "tools": served.tools,
            }
        )

    @router.post("/episodes", status_code=201, response_model=Started)
    async def start_episode(body: NewEpisode | None = None) -> Response:
        body, name = body or NewEpisode(), episodes.new_id()
        episode = await episodes.start(name, body.seed, body.options, body.kwargs)
        return respond({"id": name, "observation": episode.observation, "info": episode.info}, 201)

    @router.post("/episodes/{id}/step", response_model=Stepped)
    async def step_episode(
        id: str, body: Action, idempotency_key: Annotated[str | None, Header(max_length=255)] = None
    ) -> Response:
        step = await episodes.step(id, body.action, idempotency_key or None)
        reply = dict(zip(Stepped.model_fields, step, strict=False))
        if isinstance(reply["terminated"], dict):
            reply["done"] = bool(reply["terminated"] or reply["truncated"])
        return respond(reply)

    @router.delete("/episodes/{id}", status_code=204)
    async def end_episode(id: str) -> None:
        await episodes.find(id)
        await episodes.end(id)

    return router
