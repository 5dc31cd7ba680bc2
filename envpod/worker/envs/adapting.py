"""Makes whatever a factory returns behave as a `gymnasium.Env`, and describes it to clients."""

import copy
import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import gymnasium
from gymnasium.envs.registration import EnvSpec

from envpod.worker.envs.libraries import (
    gem,
    old_gym,
    openenv,
    opentinker,
    pettingzoo,
    textarena,
    tianshou,
    tools,
)
from envpod.worker.envs.libraries.base import (
    Env,
    IsVectorEnv,
    Plain,
    Unservable,
    is_from,
    signature_of,
)
from envshard.formats import foreign, spaces, values

Factory = Callable[..., Any]

HINTS = "action_class", "observation_class", "num_players"
"""Kwargs that say how to serve an env, and that its constructor need not take."""

_ACCEPTED = (
    "EnvShard serves a gymnasium.Env or any object with its reset(seed=, options=) and "
    "step(action); an env of OpenEnv, OpenTinker, PettingZoo, TextArena, GEM or skyrl-gym; or a "
    "class with a reset and documented tool methods, as TRL takes"
)


def is_async(env: Any) -> bool:
    """`env` is an instance or a class."""
    if isinstance(env, Plain):
        return env.is_async
    core = env.unwrapped if isinstance(env, gymnasium.Wrapper) else env
    found = [inspect.iscoroutinefunction(getattr(core, name, None)) for name in ("reset", "step")]
    if any(found) and core is not env:
        raise Unservable(
            "Gymnasium's wrappers cannot await an async env; name its class as module:Class"
        )
    return any(found)


def adapt(made: Any, num_players: int = 1, **classes: Any) -> Env:
    name = type(made).__name__
    if isinstance(made, gymnasium.vector.VectorEnv) or is_from(made, "envpool"):
        raise IsVectorEnv(f"it makes a {name}")
    if isinstance(made, gymnasium.Env):
        return made
    if is_from(made, "openenv", "Environment"):
        return openenv.OpenEnv(made, **classes)
    if is_from(made, "tianshou", "PettingZooEnv"):
        return tianshou.Agents(made)
    if is_from(made, "pettingzoo"):
        is_parallel = is_from(made, "pettingzoo", "ParallelEnv")
        return (pettingzoo.Parallel if is_parallel else pettingzoo.InTurns)(made)
    if is_from(made, "textarena", "Env"):
        return textarena.TextArena(partial(copy.deepcopy, made), num_players)
    if is_from(made, "gem", "Env"):
        return gem.Gem(made)
    if old_gym.is_one(made):
        return old_gym.OldGym(made)
    if hasattr(made, "get_initial_user_message") and hasattr(made, "step"):
        return opentinker.Game(made)
    if tools.is_tool_class(made):
        return tools.Tools(made)
    if problem := _find_misfit(made):
        raise Unservable(f"the factory made a {name}, {problem}. {_ACCEPTED}")
    return Plain(made)


def _find_misfit(made: Any) -> str | None:
    if missing := [name for name in ("reset", "step") if not callable(getattr(made, name, None))]:
        return f"which has no {' and '.join(missing)}"
    if hasattr(made, "observation_spec") and hasattr(made, "action_spec"):
        return "which has dm_env's interface (shimmy converts it)"
    try:
        signature_of(made.step).bind("action")
    except TypeError:
        return f"whose step{signature_of(made.step)} does not take one action"
    signature = signature_of(made.reset)
    for name, each in signature.parameters.items():
        is_variadic = each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
        if each.default is each.empty and not is_variadic and name not in ("seed", "options"):
            return f"whose reset{signature} needs {name!r}"
    return None


def spaces_of(env: Env | None) -> list[Any]:
    return [getattr(env, name, None) for name in ("observation_space", "action_space")]


def encode_spaces(env: Env | None) -> bytes:
    return values.encode([spaces.describe(foreign.from_gym(space)) for space in spaces_of(env)])


def encode_details(env: Env) -> bytes:
    spec = foreign.spec_fields(env.spec) if isinstance(env.spec, EnvSpec) else None
    details = {"metadata": dict(env.metadata or {}), "render_mode": env.render_mode, "spec": spec}
    wrappers = []
    while isinstance(env, gymnasium.Wrapper):
        wrappers.append(type(env).__name__)
        env = env.env
    return values.encode_info({**details, "wrappers": wrappers})
