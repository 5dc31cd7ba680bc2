"""OpenEnv's WebSocket, with one env for each connection, and its descriptive routes."""

import json
import uuid
from contextlib import suppress
from typing import Any

from fastapi import APIRouter, HTTPException, Request, Response, WebSocket, WebSocketDisconnect
from gymnasium import spaces

from envpod.api import guard
from envpod.api.episodes import Episodes, UnknownEpisode
from envpod.api.sessions import PARSE_ERROR, SERVER_ERROR, Sessions, rpc_failure
from envpod.api.values import InvalidField, dumps, respond
from envshard import CapacityError, EnvError, EnvShardError, EpisodeLost
from envshard.formats.spaces import describe

_CODES: dict[type[Exception], str] = {
    ValueError: "VALIDATION_ERROR",
    TypeError: "VALIDATION_ERROR",
    CapacityError: "CAPACITY_REACHED",
    EnvError: "EXECUTION_ERROR",
    UnknownEpisode: "SESSION_ERROR",
    EnvShardError: "SESSION_ERROR",
}

_SESSION_MESSAGES = "reset", "step", "state", "mcp"


class Conversation:
    def __init__(self, episodes: Episodes, session: str | None = None) -> None:
        """A given `session` was created over /mcp, and outlives this connection."""
        self._episodes, self._sessions = episodes, Sessions(episodes)
        self._session, self._owns_session = session, session is None
        self._state: dict[str, Any] = {"episode_id": None, "step_count": 0}

    async def answer(self, text: bytes) -> dict[str, Any] | None:
        """The reply, or None if the client has asked to close."""
        if excess := guard.find_excess(text):
            return _error("INVALID_JSON", excess)
        try:
            message = json.loads(text)
        except ValueError as error:
            return _error("INVALID_JSON", str(error))
        try:
            data = (message.get("data") or {}) if isinstance(message, dict) else None
            if not isinstance(data, dict):
                expected = "expected an object with `type` and an object as `data`"
                raise InvalidField("message", expected)
            if (kind := message.get("type")) in _SESSION_MESSAGES and await self._serves_openenv():
                self._session = self._session or await self._sessions.create()
                return await self._sessions.send(self._session, kind, data)
            match kind:
                case "reset":
                    return await self._reset(data)
                case "step":
                    return await self._step(data)
                case "state":
                    return {"type": "state", "data": self._state}
                case "close":
                    return None
            return _error("UNKNOWN_TYPE", "type must be reset, step, state or close")
        except tuple(_CODES) as error:
            code = next(code for kind, code in _CODES.items() if isinstance(error, kind))
            reply = _error(code, str(error))
            if isinstance(error, EpisodeLost):
                reply["data"]["cause"] = error.cause
            return reply

    async def answer_rpc(self, text: bytes) -> dict[str, Any]:
        """Answers a JSON-RPC message of the /mcp WebSocket."""
        try:
            self._session = self._session or await self._sessions.create()
        except EnvShardError as error:
            return rpc_failure(SERVER_ERROR, str(error))
        return await _answer_rpc(self._sessions, text, self._session)

    async def end(self) -> None:
        await self._episodes.end(self)
        if self._session and self._owns_session:
            await self._sessions.end(self._session)

    async def _serves_openenv(self) -> bool:
        return (await self._episodes.served()).library == "openenv"

    async def _reset(self, data: dict[str, Any]) -> dict[str, Any]:
        seed, episode_id = data.pop("seed", None), data.pop("episode_id", None)
        if seed is not None and (type(seed) is not int or seed < 0):
            raise InvalidField("seed", "expected an integer of 0 or more")
        episode = await self._episodes.start(self, seed, data or None, is_kept=False)
        self._state = {"episode_id": episode_id or str(uuid.uuid4()), "step_count": 0}
        return await self._observed(episode.observation, None, False, episode.info)

    async def _step(self, data: dict[str, Any]) -> dict[str, Any]:
        if self._state["episode_id"] is None:
            raise UnknownEpisode("this connection has no episode; send reset first")
        space = (await self._episodes.served()).action_space
        action: Any = data
        if not isinstance(space, spaces.Dict):
            if "action" not in data:
                raise InvalidField("action", "missing")
            action = data["action"]
        elif "metadata" not in space.spaces:
            data.pop("metadata", None)
        observation, reward, terminated, truncated, info = await self._episodes.step(self, action)
        self._state["step_count"] += 1
        return await self._observed(observation, reward, bool(terminated or truncated), info)

    async def _observed(
        self, observation: Any, reward: float | None, done: bool, info: dict[str, Any]
    ) -> dict[str, Any]:
        if not isinstance((await self._episodes.served()).observation_space, spaces.Dict):
            observation = {"value": observation}
        data = {"observation": observation, "reward": reward, "done": done}
        return {"type": "observation", "data": data | ({"metadata": info} if info else {})}


async def _answer_rpc(sessions: Sessions, text: bytes, session: str | None) -> dict[str, Any]:
    if excess := guard.find_excess(text):
        return rpc_failure(PARSE_ERROR, excess)
    try:
        request = json.loads(text)
    except ValueError:
        return rpc_failure(PARSE_ERROR, "Parse error")
    return await sessions.answer_rpc(request, session)


def _error(code: str, message: str) -> dict[str, Any]:
    return {"type": "error", "data": {"message": message, "code": code}}


def _schema(space: spaces.Space[Any], lone_field: str) -> dict[str, Any]:
    fields = space.spaces if isinstance(space, spaces.Dict) else {lone_field: space}
    properties = {name: {"x-space": describe(part)} for name, part in fields.items()}
    return {"type": "object", "properties": properties, "required": list(properties)}


def routes(episodes: Episodes) -> APIRouter:
    router = APIRouter(tags=["OpenEnv"])

    async def openenv_routes() -> Any:
        if own := (await episodes.served()).details.get("openenv"):
            return own
        raise HTTPException(404, "this route is only for an OpenEnv Environment")

    @router.websocket("/ws")
    @router.websocket("/mcp")
    async def converse(socket: WebSocket) -> None:
        conversation = Conversation(episodes, socket.query_params.get("session_id"))
        answer = conversation.answer
        if socket.url.path.endswith("/mcp"):
            await openenv_routes()
            answer = conversation.answer_rpc
        await socket.accept()
        try:
            with suppress(WebSocketDisconnect):
                while (received := await socket.receive())["type"] == "websocket.receive":
                    reply = await answer(
                        received.get("bytes") or (received.get("text") or "").encode()
                    )
                    if reply:
                        await socket.send_text(dumps(reply))
                    if not reply or reply.get("data", {}).get("code") == "CAPACITY_REACHED":
                        await socket.close()
                        return
        finally:
            await conversation.end()

    @router.get("/schema")
    async def schema() -> Response:
        served = await episodes.served()
        if own := served.details.get("openenv"):
            return respond(own["schema"])
        state = {"episode_id": {"type": ["string", "null"]}, "step_count": {"type": "integer"}}
        return respond(
            {
                "action": _schema(served.action_space, "action"),
                "observation": _schema(served.observation_space, "value"),
                "state": {"type": "object", "properties": state},
            }
        )

    @router.get("/state")
    async def fresh_state() -> Response:
        return respond((await openenv_routes())["state"])

    @router.post("/mcp")
    async def mcp(request: Request) -> Response:
        await openenv_routes()
        return respond(await _answer_rpc(Sessions(episodes), await request.body(), None))

    @router.get("/metadata")
    async def metadata() -> Response:
        served = await episodes.served()
        if own := served.details.get("openenv"):
            return respond(own["metadata"])
        name = served.id
        return respond({"name": name, "description": f"{name}, served by EnvShard"})

    return router
