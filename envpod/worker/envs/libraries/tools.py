"""A class in TRL's style: `reset(**row)`, and public methods that are tools."""

import inspect
import logging
import re
from functools import cached_property
from typing import Any

from envpod.worker.envs.libraries import tool_schemas
from envpod.worker.envs.libraries.base import (
    Spaceless,
    accepts,
    is_from,
    resolved,
    signature_of,
    tool_call,
)
from envshard.errors import InvalidAction, LoseEpisode
from envshard.formats import TOOL_ERROR, values

log = logging.getLogger("envpod")

_NO_TOOLS = frozenset({"reset", "get_reward", "close"})
_MODES = "RGB", "RGBA", "L"
_TEXT_OR_NONE = re.compile(r"(<class ')?(typing\.)?(Optional\[str\]|str|None|str \| None)('>)?")

_failures_seen: set[tuple[str, type]] = set()


def is_tool_class(made: Any) -> bool:
    """A class with `step` counts only if its `reset` is annotated to return text or None."""
    if not callable(getattr(made, "reset", None)):
        return False
    if not hasattr(made, "step"):
        return bool(_methods(made))
    return bool(_TEXT_OR_NONE.fullmatch(str(signature_of(made.reset).return_annotation)))


class Tools(Spaceless):
    library = "tools"
    takes_drawn_seeds = False

    @cached_property
    def names(self) -> list[str]:
        """Not set by `__init__`, because a stored snapshot may lack it."""
        return [*_methods(self.inner)]

    @property
    def is_async(self) -> bool:
        methods = (getattr(self.inner, name, None) for name in (*self.names, *_NO_TOOLS))
        return any(map(inspect.iscoroutinefunction, methods))

    async def about(self) -> dict[str, Any]:
        methods = {name: getattr(self.inner, name) for name in self.names}
        return {
            "tools": [tool_schemas.schema(name, method) for name, method in methods.items()],
            "tool_returns": {name: tool_schemas.returns(each) for name, each in methods.items()},
            "tool_sources": {name: tool_schemas.source(each) for name, each in methods.items()},
            "takes_rows": True,
            "is_terminal": is_from(self.inner, "envshard", "Terminal"),
            "has_reward": hasattr(self.inner, "get_reward"),
        }

    async def reset(self, *, seed: int | None = None, options: Any = None) -> Any:  # type: ignore[override]
        given = {"seed": seed} if seed is not None and accepts(self.inner.reset, "seed") else {}
        return _in_colour(await resolved(self.inner.reset(**given | (options or {})))), {}

    async def step(self, action: Any) -> Any:  # type: ignore[override]
        if (call := tool_call(action)) is None:
            raise InvalidAction(
                f'an action is {{"tool": NAME, "arguments": {{...}}}}, with a name of {self.names}'
            )
        (name, arguments), info = call, {}
        try:
            if name not in self.names:
                raise LookupError(f"Tool {name} not found.")
            result = _in_colour(await resolved(getattr(self.inner, name)(**arguments)))
        except LoseEpisode:
            raise
        except Exception as error:  # The model gets the error as its observation, as in TRL.
            result, info[TOOL_ERROR] = {"error": str(error)}, f"{type(error).__name__}: {error}"
            _log_failure(name if name in self.names else "that is unknown", error)
        try:
            values.encode(result)
        except values.CannotTravel:
            result = str(result)
        return result, None, False, False, info


def _methods(made: Any) -> dict[str, Any]:
    found = inspect.getmembers(type(made), inspect.isfunction)
    return {n: f for n, f in found if n[0] != "_" and n not in _NO_TOOLS and inspect.getdoc(f)}


def _log_failure(tool: str, error: Exception) -> None:
    """Most failures are a model's mistakes. The first of each kind is logged as an error, so that
    `local` shows it too."""
    level = logging.WARNING if (tool, type(error)) in _failures_seen else logging.ERROR
    _failures_seen.add((tool, type(error)))
    log.log(level, "the tool %s raised %s: %r", tool, type(error).__name__, str(error)[:1000])


def _in_colour(result: Any) -> Any:
    """Converts an image with a palette to RGB, since only an image's array is sent."""
    if isinstance(result, list):
        return [
            each | {"image": _in_colour(each["image"])} if _is_image_block(each) else each
            for each in result
        ]
    is_odd = is_from(result, "PIL", "Image") and getattr(result, "mode", "RGB") not in _MODES
    return result.convert("RGB") if is_odd else result


def _is_image_block(value: Any) -> bool:
    return isinstance(value, dict) and "image" in value
