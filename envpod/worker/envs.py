"""From an env's name to instances that all behave as a `gymnasium.Env`."""

import importlib
import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import gymnasium
from gymnasium.envs.registration import EnvSpec

from envshard.wire import spaces, values

Env = gymnasium.Env[Any, Any]
Factory = Callable[..., Any]


def find_factory(env: str | EnvSpec | Factory) -> Factory:
    """`env` is an id, `module:id`, `module:callable`, or what `envshard.local` passed on."""
    if isinstance(env, EnvSpec):
        gymnasium.registry[env.id] = env
        return partial(gymnasium.make, env.id)
    if not isinstance(env, str):
        return env
    module_name, _, name = env.rpartition(":")
    if module_name:
        found: object = importlib.import_module(module_name)
        for part in name.split("."):
            found = getattr(found, part, None)
        if callable(found):
            return found
    return partial(gymnasium.make, name)


def adapt(made: Any) -> Env:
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

    def close(self) -> None:
        if hasattr(self.inner, "close"):
            self.inner.close()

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
