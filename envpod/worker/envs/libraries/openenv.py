"""An OpenEnv `Environment`: blocking, async or MCP.

For OpenEnv's own clients, a whole connection is one episode, a *session*. Each of its messages is a
step, whose observation is the reply that OpenEnv's server would give. So it is checked and
recovered as any other episode is.
"""

import asyncio
import importlib
import json
import pkgutil
import typing
from contextlib import AsyncExitStack
from typing import Any

from envpod.worker.envs.libraries.base import (
    Spaceless,
    Unservable,
    accepts,
    is_from,
    resolved,
    tool_call,
    tool_schema,
)
from envshard.errors import InvalidAction, LoseEpisode
from envshard.formats import OPENENV_SESSION, TOOL_ERROR, values

_INTERNAL_ERROR, _NO_SUCH_METHOD, _BAD_PARAMETERS = -32603, -32601, -32602


def _part(name: str) -> Any:
    return importlib.import_module(f"openenv.core.env_server.{name}")


class OpenEnv(Spaceless):
    library = "openenv"
    can_reuse = False  # OpenEnv's own server makes an instance for each session.

    def __init__(self, inner: Any, action_class: Any = None, observation_class: Any = None) -> None:
        super().__init__(inner)
        self._is_mcp = is_from(inner, "openenv", "MCPEnvironment")
        self._action_class = _class_of(inner, "Action", action_class, "action")
        self._observation_class = _class_of(inner, "Observation", observation_class, "return")
        if self._is_mcp and not action_class:
            self._action_class = _part("mcp_types").CallToolAction
            self._observation_class = observation_class or _part("mcp_types").CallToolObservation
        if self._action_class is None:
            raise Unservable(
                f"the action class of {type(inner).__name__} is unknown; annotate `step`, or "
                'give it in the kwargs as "action_class": "module:Class"'
            )
        self.may_overlap = inner.SUPPORTS_CONCURRENT_SESSIONS and (
            self.is_async or not inner.REQUIRES_SINGLE_THREAD_EXECUTOR
        )
        self._is_session = False
        self._connection: AsyncExitStack | None = None

    @property
    def is_async(self) -> bool:
        return any(map(self._has_own, ("reset_async", "step_async")))

    async def about(self) -> dict[str, Any]:
        observation = (self._observation_class or _part("types").Observation).model_json_schema()
        schema = {"action": self._action_class.model_json_schema(), "observation": observation}
        schema |= {
            "state": _part("types").State.model_json_schema(),
            "reset_observation": observation,
        }
        try:
            state = self._state()
        except Exception:  # Some envs have no state before their first reset.
            state = {}
        tools = []
        if self._is_mcp:
            listed = await self._step(_part("mcp_types").ListToolsAction())
            tools = [tool_schema(t.name, t.description, t.input_schema) for t in listed.tools]
        routes = {"schema": schema, "state": state, "metadata": _dump(self.inner.get_metadata())}
        return {"tools": tools, "openenv": routes}

    async def reset(self, *, seed: int | None = None, options: Any = None) -> Any:  # type: ignore[override]
        self._is_session = options == OPENENV_SESSION
        if self._is_session:
            return None, {}
        seen = await self._reset((options or {}) | ({} if seed is None else {"seed": seed}))
        return _fields(seen), dict(seen.metadata)

    async def step(self, action: Any) -> Any:  # type: ignore[override]
        if self._is_session:
            return await self._answer(**action), 0.0, False, False, {}
        if self._is_mcp and (call := tool_call(action)):
            action = {"type": "call_tool", "tool_name": call[0], "arguments": call[1]}
        try:
            if not isinstance(action, dict):
                raise ValueError(f"expected a dict of fields, not a {type(action).__name__}")
            parsed = self._parse(action)
        except ValueError as error:
            raise InvalidAction(str(error)) from None
        seen = await self._step(parsed)
        fields, info = _fields(seen), dict(seen.metadata)
        if self._is_mcp and isinstance(failure := fields.get("error"), dict):
            info[TOOL_ERROR] = str(failure.get("message"))
        return fields, seen.reward, seen.done, False, info

    async def close(self) -> None:  # type: ignore[override]
        if self._connection:
            await self._connection.aclose()
        await resolved(self.inner.close())

    def get_wrapper_attr(self, name: str) -> Any:
        return self._state() if name == "state" else super().get_wrapper_attr(name)

    def _has_own(self, name: str) -> bool:
        return getattr(type(self.inner), name) is not getattr(_part("interfaces").Environment, name)

    def _parse(self, fields: dict[str, Any]) -> Any:
        return _part("serialization").deserialize_action(fields, self._action_class)

    def _state(self) -> Any:
        state = self.inner.state
        return _dump(state) if hasattr(state, "model_dump") else dict(state or {})

    async def _reset(self, data: dict[str, Any]) -> Any:
        reset = self.inner.reset_async if self._has_own("reset_async") else self.inner.reset
        return await self._run("reset", **{k: v for k, v in data.items() if accepts(reset, k)})

    async def _step(self, action: Any) -> Any:
        return await self._run("step", action)

    async def _run(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        await self._connect()
        if self._has_own(f"{name}_async"):
            return await getattr(self.inner, f"{name}_async")(*args, **kwargs)
        if self.is_async and not self.inner.REQUIRES_SINGLE_THREAD_EXECUTOR:
            return await asyncio.to_thread(getattr(self.inner, name), *args, **kwargs)
        return getattr(self.inner, name)(*args, **kwargs)

    async def _connect(self) -> None:
        """Tools may keep state in their MCP session, so one stays open."""
        if self._is_mcp and self._connection is None:
            self._connection = AsyncExitStack()
            await self._connection.enter_async_context(self.inner.mcp_session())

    async def _answer(self, type: str, data: dict[str, Any]) -> dict[str, Any]:
        from pydantic import ValidationError

        if type == "mcp":
            return await self._answer_mcp(**data)
        try:
            seen = await (self._reset(data) if type == "reset" else self._step(self._parse(data)))
        except ValidationError as error:
            problem = {"message": "Invalid message", "code": "VALIDATION_ERROR"}
            return {"type": "error", "data": problem | {"errors": json.loads(error.json())}}
        except LoseEpisode:
            raise
        except Exception as error:
            return {"type": "error", "data": {"message": str(error), "code": "EXECUTION_ERROR"}}
        fields = _fields(seen)
        reply = {"observation": fields, "reward": seen.reward, "done": seen.done}
        metadata = {"metadata": fields["metadata"]} if seen.metadata else {}
        return {"type": "observation", "data": reply | metadata}

    async def _answer_mcp(self, method: str, params: dict[str, Any]) -> dict[str, Any]:
        def failure(code: int, message: str) -> dict[str, Any]:
            return {"error": {"code": code, "message": message, "data": None}}

        if method not in ("tools/list", "tools/call"):
            return failure(_NO_SUCH_METHOD, f"Method not found: {method}")
        if method == "tools/call" and not params.get("name"):
            return failure(_BAD_PARAMETERS, "Missing 'name' in params")
        if not self._is_mcp:
            return failure(_INTERNAL_ERROR, "Environment does not support MCP")
        try:
            await self._connect()
            client = self.inner.mcp_client
            if method == "tools/list":
                return {"result": {"tools": [*map(_dump, await client.list_tools())]}}
            result = await client.call_tool(params["name"], params.get("arguments", {}))
            return {"result": values.decode(values.encode_info(vars(result)))}
        except Exception as error:
            return failure(_INTERNAL_ERROR, str(error))


def _class_of(env: Any, base: str, given: Any, annotation: str) -> Any:
    """Finds the Action or Observation class in the kwargs, type arguments or `step`'s hints."""
    if given:
        return pkgutil.resolve_name(given) if isinstance(given, str) else given
    generics = [g for kind in type(env).__mro__ for g in vars(kind).get("__orig_bases__", ())]
    found = [argument for generic in generics for argument in typing.get_args(generic)]
    for method in (type(env).step, type(env).step_async):
        try:
            found.append(typing.get_type_hints(method).get(annotation))
        except NameError:  # The annotation names a class that only type checkers import.
            continue
    wanted = getattr(_part("types"), base)
    return next((k for k in found if isinstance(k, type) and wanted in k.__mro__[1:]), None)


def _dump(model: Any, **how: Any) -> Any:
    try:
        return model.model_dump(mode="json", **how)
    except ValueError:  # The model holds what JSON cannot, such as an array.
        return model.model_dump(**how)


def _fields(observation: Any) -> Any:
    return _dump(observation, exclude={"reward", "done"})
