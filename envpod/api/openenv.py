"""OpenEnv's WebSocket, with one env for each connection, and its descriptive routes."""

import json
import uuid
from contextlib import suppress
from typing import Any

from fastapi import APIRouter, Response, WebSocket, WebSocketDisconnect
from gymnasium import spaces

from envpod.api import guard
from envpod.api.episodes import Episodes, UnknownEpisode
from envpod.api.values import InvalidField, dumps, respond
from envshard import CapacityError, EnvError, EnvShardError
from envshard.wire.spaces import describe

_CODES: dict[type[Exception], str] = {
    ValueError: "VALIDATION_ERROR",
    TypeError: "VALIDATION_ERROR",
    CapacityError: "CAPACITY_REACHED",
    EnvError: "EXECUTION_ERROR",
    UnknownEpisode: "SESSION_ERROR",
    EnvShardError: "SESSION_ERROR",
}


class Conversation:
    def __init__(self, episodes: Episodes) -> None:
        self._episodes = episodes
        self._state: dict[str, Any] = {"episode_id": None, "step_count": 0}

    async def answer(self, text: bytes) -> dict[str, Any] | None:
        """None if the client is leaving."""
        if guard.is_too_deep(text):
            return _error("INVALID_JSON", guard.TOO_DEEP)
        try:
            message = json.loads(text)
        except ValueError as error:
            return _error("INVALID_JSON", str(error))
        try:
            if not isinstance(message, dict) or not isinstance(
                data := message.get("data") or {}, dict
            ):
                raise InvalidField(
                    "message", "expected an object with `type` and an object as `data`"
                )
            match message.get("type"):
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
            return _error(
                next(c for kind, c in _CODES.items() if isinstance(error, kind)), str(error)
            )

    async def _reset(self, data: dict[str, Any]) -> dict[str, Any]:
        seed, episode_id = data.pop("seed", None), data.pop("episode_id", None)
        if seed is not None and (type(seed) is not int or seed < 0):
            raise InvalidField("seed", "expected an integer of 0 or more")
        episode = await self._episodes.start(self, seed, data or None)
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
        return await self._observed(observation, reward, terminated or truncated, info)

    async def _observed(
        self, observation: Any, reward: float | None, done: bool, info: dict[str, Any]
    ) -> dict[str, Any]:
        if not isinstance((await self._episodes.served()).observation_space, spaces.Dict):
            observation = {"value": observation}
        data = {"observation": observation, "reward": reward, "done": done}
        return {"type": "observation", "data": data | ({"metadata": info} if info else {})}


def _error(code: str, message: str) -> dict[str, Any]:
    return {"type": "error", "data": {"message": message, "code": code}}


def _schema(space: spaces.Space[Any], lone_field: str) -> dict[str, Any]:
    fields = space.spaces if isinstance(space, spaces.Dict) else {lone_field: space}
    properties = {name: {"x-space": describe(part)} for name, part in fields.items()}
    return {"type": "object", "properties": properties, "required": list(properties)}


def routes(episodes: Episodes) -> APIRouter:
    router = APIRouter(tags=["OpenEnv"])

    @router.websocket("/ws")
    async def converse(socket: WebSocket) -> None:
        conversation = Conversation(episodes)
        await socket.accept()
        try:
            with suppress(WebSocketDisconnect):
                while (received := await socket.receive())["type"] == "websocket.receive":
                    reply = await conversation.answer(
                        received.get("bytes") or (received.get("text") or "").encode()
                    )
                    if reply:
                        await socket.send_text(dumps(reply))
                    if not reply or reply["data"].get("code") == "CAPACITY_REACHED":
                        await socket.close()
                        return
        finally:
            await episodes.end(conversation)

    @router.get("/schema")
    async def schema() -> Response:
        served = await episodes.served()
        state = {"episode_id": {"type": ["string", "null"]}, "step_count": {"type": "integer"}}
        return respond(
            {
                "action": _schema(served.action_space, "action"),
                "observation": _schema(served.observation_space, "value"),
                "state": {"type": "object", "properties": state},
            }
        )

    @router.get("/metadata")
    async def metadata() -> Response:
        name = (await episodes.served()).id
        return respond({"name": name, "description": f"{name}, served by EnvShard"})

    return router
