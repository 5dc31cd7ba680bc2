"""OpenEnv's sessions, for an OpenEnv `Environment`. The worker's adapter writes the replies."""

import secrets
from typing import Any

from envpod.api.episodes import Episodes, UnknownEpisode
from envshard import EnvShardError
from envshard.formats import OPENENV_SESSION
from envshard.formats.values import CannotTravel

PARSE_ERROR, _BAD_REQUEST, _BAD_PARAMETERS, SERVER_ERROR = -32700, -32600, -32602, -32000

Message = dict[str, Any]


class Sessions:
    def __init__(self, episodes: Episodes) -> None:
        self._episodes = episodes

    async def create(self, is_kept: bool = False) -> str:
        """A session belongs to one connection or request, unless it `is_kept`."""
        session = secrets.token_hex(16)
        await self._episodes.start(_episode_name(session), None, OPENENV_SESSION, is_kept=is_kept)
        return session

    async def end(self, session: str) -> bool:
        return await self._episodes.end(_episode_name(session))

    async def send(self, session: str, kind: str, data: Message) -> Message:
        """Answers one message of OpenEnv's WebSocket."""
        # Not a step: the state may hold a random id, which a replay would not repeat.
        if kind == "state":
            return {
                "type": kind,
                "data": await self._episodes.call(_episode_name(session), "state"),
            }
        if kind == "mcp":
            return {"type": kind, "data": await self.answer_rpc(data, session)}
        action = {"type": kind, "data": data}
        reply: Message = (await self._episodes.step(_episode_name(session), action))[0]
        return reply

    async def answer_rpc(self, request: Any, session: str | None = None) -> Message:
        """Answers a JSON-RPC request. `session` is given if the request came on a WebSocket."""
        fields = request if isinstance(request, dict) else {}
        version, method = fields.get("jsonrpc"), fields.get("method")
        params = fields.get("params", {})
        if not (version == "2.0" and isinstance(method, str) and isinstance(params, dict)):
            problem = "Invalid request: it needs jsonrpc 2.0, a method, and an object as params"
            return rpc_failure(_BAD_REQUEST, problem)
        try:
            reply = await self._dispatch(method, params, session)
        except UnknownEpisode:
            reply = rpc_failure(_BAD_PARAMETERS, f"Unknown session_id: {params.get('session_id')}")
        except CannotTravel as error:
            reply = rpc_failure(_BAD_PARAMETERS, str(error))
        except EnvShardError as error:
            reply = rpc_failure(SERVER_ERROR, str(error))
        return reply | {"jsonrpc": "2.0", "id": request.get("id")}

    async def _dispatch(self, method: str, params: Message, session: str | None) -> Message:
        named = str(params["session_id"]) if params.get("session_id") else None
        if method == "openenv/session/create":
            return {"result": {"session_id": session or await self.create(is_kept=True)}}
        if method == "openenv/session/close":
            if named is None:
                return rpc_failure(_BAD_PARAMETERS, "Invalid params - 'session_id' is required")
            if not await self.end(named):
                raise UnknownEpisode
            return {"result": {"session_id": named, "closed": True}}
        own = session or named or await self.create()
        try:
            action = {"type": "mcp", "data": {"method": method, "params": params}}
            reply: Message = (await self._episodes.step(_episode_name(own), action))[0]
            return reply
        finally:
            if not (session or named):
                await self.end(own)


def rpc_failure(code: int, message: str) -> Message:
    return {"jsonrpc": "2.0", "id": None, "error": {"code": code, "message": message, "data": None}}


def _episode_name(session: str) -> tuple[str, str, str]:
    return "openenv", "session", session  # Three parts, so that no other protocol's name equals it.
