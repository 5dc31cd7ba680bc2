"""Base classes that give other libraries' envs the interface of a `gymnasium.Env`."""

import inspect
import sys
from functools import lru_cache
from types import FunctionType, MethodType
from typing import Any, ClassVar

import gymnasium

from envshard.errors import InvalidAction

Env = gymnasium.Env[Any, Any]

_TAKES_ANYTHING = inspect.signature(lambda *_, **__: None)


class Unservable(TypeError):
    """The factory's env cannot be served with this shard's settings, or cannot be served at all."""


class IsVectorEnv(Unservable):
    setting = "vectorized"

    def __init__(self, sign: str) -> None:
        super().__init__(
            f"{sign}, so it is a native vector env; "
            "set `vectorized` (--vectorized, spec.env.vectorized)"
        )


def is_from(thing: Any, package: str, name: str | None = None) -> bool:
    """Whether an instance or a class derives from that package's class, without importing it."""
    bases = (thing if isinstance(thing, type) else type(thing)).__mro__
    return any(package_of(base) == package and name in (None, base.__name__) for base in bases)


def package_of(kind: type) -> str:
    return str(getattr(kind, "__module__", "")).partition(".")[0]  # SWIG's types may have none.


def fields_of(thing: Any) -> Any:
    """Reads `__dict__` without running the object's code, which a proxy would count as a use."""
    try:
        return object.__getattribute__(thing, "__dict__")
    except AttributeError:
        return {}


def read_signature(function: Any) -> inspect.Signature:
    # The default format would evaluate names that only type checkers import.
    if sys.version_info >= (3, 14):
        from annotationlib import Format

        return inspect.signature(function, annotation_format=Format.FORWARDREF)
    return inspect.signature(function)


def signature_of(function: Any) -> inspect.Signature:
    """A method's signature is cached, since reading one takes longer than a cheap reset."""
    if isinstance(function, MethodType) and isinstance(function.__func__, FunctionType):
        return _bound_signature(function.__func__)
    try:
        return read_signature(function)
    except ValueError:  # A compiled method may have none.
        return _TAKES_ANYTHING


@lru_cache(maxsize=256)
def _bound_signature(function: FunctionType) -> inspect.Signature:
    return read_signature(MethodType(function, object()))


def accepts(function: Any, name: str) -> bool:
    parameters = signature_of(function).parameters.values()
    return any(each.name == name or each.kind is each.VAR_KEYWORD for each in parameters)


async def resolved(value: Any) -> Any:
    return await value if inspect.isawaitable(value) else value


class Plain(Env):
    """An object with Gymnasium's `reset` and `step`, and perhaps nothing else.

    A subclass may define them with `async def`. That alone does not make the env `is_async`.
    """

    library: ClassVar[str | None] = None
    can_reuse: ClassVar[bool] = True
    # If False, the env gets only seeds that the caller chose.
    takes_drawn_seeds: ClassVar[bool] = True
    may_overlap = True  # Whether calls of several instances may run at once.

    def __init__(self, inner: Any) -> None:
        self.inner = inner
        for name in ("render_mode", "metadata"):
            if getattr(inner, name, None) is not None:
                setattr(self, name, getattr(inner, name))

    @property
    def observation_space(self) -> Any:  # type: ignore[override]
        return getattr(self.inner, "observation_space", None)

    @property
    def action_space(self) -> Any:  # type: ignore[override]
        return getattr(self.inner, "action_space", None)

    @property
    def core(self) -> Any:
        """The object that holds the env's `np_random`, if there is one."""
        return self.inner

    @property
    def is_async(self) -> bool:
        methods = (getattr(self.inner, name, None) for name in ("reset", "step"))
        return any(map(inspect.iscoroutinefunction, methods))

    async def about(self) -> dict[str, Any]:
        """What clients are told about the env, beside its spaces. Called before any reset."""
        return {}

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        declared = signature_of(self.inner.reset).parameters.get("options")
        is_required = declared is not None and declared.default is declared.empty
        given = {"options": options} if options is not None or is_required else {}
        # An env that draws only from the global generators may take no seed.
        if accepts(self.inner.reset, "seed"):
            given["seed"] = seed
        result = self.inner.reset(**given)
        # An env in the style of Gym before 0.26 takes no seed, and returns only an observation.
        is_pair = isinstance(result, tuple | list) and len(result) == 2
        is_old = "seed" not in given and not (is_pair and isinstance(result[1], dict))
        return (result, {}) if is_old and not inspect.isawaitable(result) else result

    def step(self, action: Any) -> Any:
        return self.inner.step(action)

    def close(self) -> Any:
        return self.inner.close() if hasattr(self.inner, "close") else None

    def has_wrapper_attr(self, name: str) -> bool:
        return hasattr(self.inner, name)

    def get_wrapper_attr(self, name: str) -> Any:
        return getattr(self.inner, name)

    def set_wrapper_attr(self, name: str, value: Any, *, force: bool = True) -> bool:
        if force or hasattr(self.inner, name):
            setattr(self.inner, name, value)
            return True
        return False


class Spaceless(Plain):
    """For libraries whose envs have no spaces, or use those attribute names for something else."""

    observation_space = action_space = None


def tool_call(action: Any) -> tuple[str, dict[str, Any]] | None:
    if not (
        isinstance(action, dict) and "tool" in action and action.keys() <= {"tool", "arguments"}
    ):
        return None
    name, arguments = action["tool"], action.get("arguments") or {}
    if not (isinstance(name, str) and isinstance(arguments, dict)):
        raise InvalidAction("in a tool call, `tool` is a name and `arguments` is a dict")
    return name, arguments


def tool_schema(name: str, description: str, parameters: dict[str, Any]) -> dict[str, Any]:
    """In the form of OpenAI's functions."""
    function = {"name": name, "description": description, "parameters": parameters}
    return {"type": "function", "function": function}
