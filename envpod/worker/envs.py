"""Makes whatever a factory returns behave as a `gymnasium.Env`."""

import inspect
from collections.abc import Callable
from typing import Any

import gymnasium

from envshard.wire import spaces, values

Env = gymnasium.Env[Any, Any]
Factory = Callable[..., Any]


class Unservable(TypeError):
    """What the factory makes does not fit the shard's settings, or any that it could have."""

    @classmethod
    def vector_env(cls, sign: str) -> "Unservable":
        return cls(
            f"{sign}, so it is a native vector env; "
            "set `vectorized` (--vectorized, spec.env.vectorized)"
        )


def is_envpool(made: Any) -> bool:
    return any(kind.__module__.startswith("envpool.") for kind in type(made).__mro__)


def is_async(env: Any) -> bool:
    """For an instance or a class."""
    core = env.unwrapped if isinstance(env, gymnasium.Wrapper) else env
    found = [inspect.iscoroutinefunction(getattr(core, name, None)) for name in ("reset", "step")]
    if any(found) and core is not env:
        raise Unservable(
            "Gymnasium's wrappers cannot await an async env; name its class as module:Class"
        )
    return any(found)


def adapt(made: Any) -> Env:
    if isinstance(made, gymnasium.vector.VectorEnv) or is_envpool(made):
        raise Unservable.vector_env(f"it makes a {type(made).__name__}")
    if isinstance(made, gymnasium.Env):
        return made
    if not (hasattr(made, "reset") and hasattr(made, "step")):
        raise TypeError(f"the factory made a {type(made).__name__}, which has no reset and step")
    return Game(made) if hasattr(made, "get_initial_user_message") else Plain(made)


class Plain(Env):
    """An object with Gymnasium's `reset` and `step`, and perhaps nothing else."""

    def __init__(self, inner: Any) -> None:
        self.inner = inner
        for name in ("observation_space", "action_space", "render_mode", "metadata"):
            if hasattr(inner, name):
                setattr(self, name, getattr(inner, name))

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        given = {} if options is None else {"options": options}
        # One that draws from the global generators alone has no use for a seed.
        parameters = inspect.signature(self.inner.reset).parameters.values()
        if any(each.name == "seed" or each.kind is each.VAR_KEYWORD for each in parameters):
            given["seed"] = seed
        return self.inner.reset(**given)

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


class Game(Plain):
    """An OpenTinker game."""

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        game = self.inner
        text = game.reset(**{**(options or {}), **({} if seed is None else {"seed": seed})})
        info = {
            "system_prompt": game.get_system_prompt(),
            "initial_user_message": game.get_initial_user_message(),
        }
        if hasattr(game, "get_state") and (state := game.get_state()):
            info["game_state"] = state
        return text, info

    def step(self, action: Any) -> Any:
        result = self.inner.step(action)
        return result.observation, result.reward, result.done, False, result.info or {}


def encode_spaces(env: Env) -> bytes:
    found = [getattr(env, name, None) for name in ("observation_space", "action_space")]
    return values.encode([spaces.describe(space) for space in found])


def encode_details(env: Env) -> bytes:
    details = {"metadata": dict(env.metadata), "render_mode": env.render_mode}
    wrappers = []
    while isinstance(env, gymnasium.Wrapper):
        wrappers.append(type(env).__name__)
        env = env.env
    return values.encode_info({**details, "wrappers": wrappers})
