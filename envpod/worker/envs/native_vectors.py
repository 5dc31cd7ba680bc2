"""Native vector envs. Each is served as one env, whose actions and observations are batches."""

import inspect
import random
from collections.abc import Callable
from functools import partial
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv

from envpod.worker.envs.adapting import Factory
from envpod.worker.envs.libraries.base import Env, Unservable, is_from
from envshard.formats import BY_ROW

_FIX = "drop `vectorized` (--vectorized, spec.env.vectorized)"


def registered(env_id: str, **kwargs: Any) -> Any:
    if gymnasium.spec(env_id).vector_entry_point is None:
        raise Unservable(f"{env_id} has no vector_entry_point; {_FIX}")
    return gymnasium.make_vec(env_id, vectorization_mode="vector_entry_point", **kwargs)


class Shares:
    """Makes a `Share` for each call, from a factory of native vector envs."""

    def __init__(self, factory: Factory, signature: inspect.Signature | None) -> None:
        self._factory = factory
        parameters = signature.parameters if signature else {}
        takes_any = not signature or any(p.kind is p.VAR_KEYWORD for p in parameters.values())
        if not (takes_any or "num_envs" in parameters):
            raise Unservable(f"it takes no `num_envs`, so it is no native vector env; {_FIX}")
        self._needs_seed = (
            "seed" in parameters and parameters["seed"].default is inspect.Parameter.empty
        )
        self._takes_seed = takes_any or "seed" in parameters

    def __call__(self, **kwargs: Any) -> "Share":
        make = partial(self._factory, **kwargs)
        made = make(seed=0) if self._needs_seed else make()
        if not (isinstance(made, VectorEnv) or is_from(made, "envpool")):
            raise Unservable(f"it makes a {type(made).__name__}, which is no vector env; {_FIX}")
        found = len(made) if is_from(made, "envpool") else made.num_envs
        if found != kwargs["num_envs"]:
            raise Unservable(f"it makes {found} envs when given num_envs={kwargs['num_envs']}")
        if not is_from(made, "envpool"):
            return Share(made)
        if not self._takes_seed:
            raise Unservable("EnvPool is seeded when it is made, so the factory must take `seed`")
        if made.is_async:
            raise Unservable("an EnvPool must step all its envs at once; leave out `batch_size`")
        return EnvPoolShare(made, make)


class Share(Env):
    """A vector env as one endless env. Its observation also holds the rows' rewards and flags."""

    def __init__(self, vector: Any) -> None:
        self.vector = vector
        self.observation_space = getattr(
            vector, "single_observation_space", vector.observation_space
        )
        self.action_space = getattr(vector, "single_action_space", vector.action_space)
        self.metadata, self.render_mode = dict(vector.metadata), vector.render_mode
        self.mode = AutoresetMode(self.metadata.pop("autoreset_mode", AutoresetMode.NEXT_STEP))
        if self.mode is AutoresetMode.DISABLED:
            raise Unservable("a native vector env must autoreset, in the next or the same step")

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        observations, info = self._reset(seed, options)
        count = self.vector.num_envs
        return (observations, np.zeros(count), np.zeros(count, bool), np.zeros(count, bool)), info

    def step(self, action: Any) -> Any:
        observations, rewards, terminated, truncated, info = self.vector.step(action)
        return (observations, rewards, terminated, truncated), 0.0, False, False, info

    @property  # type: ignore[misc]
    def np_random(self) -> Any:
        return self.vector.np_random

    def close(self) -> None:
        self.vector.close()

    def has_wrapper_attr(self, name: str) -> bool:
        return hasattr(self._owner(name), name) or self._is_in_rows(name)

    def get_wrapper_attr(self, name: str) -> Any:
        if hasattr(owner := self._owner(name), name) or not self._is_in_rows(name):
            return getattr(owner, name)
        return lambda *args, **kwargs: {BY_ROW: [*owner.call(name, *args, **kwargs)]}

    def set_wrapper_attr(self, name: str, value: Any, *, force: bool = True) -> bool:
        if not (force or self.has_wrapper_attr(name)):
            return False
        owner, by_row = self._owner(name), value.get(BY_ROW) if type(value) is dict else None
        if hasattr(owner, "set_attr") and not hasattr(owner, name):
            owner.set_attr(name, by_row or [value] * owner.num_envs)
        elif by_row:
            raise ValueError(f"{name} is the vector env's own, so it takes no value for each row")
        else:
            setattr(owner, name, value)
        return True

    def _is_in_rows(self, name: str) -> bool:
        """`SyncVectorEnv` and `AsyncVectorEnv` hold an env for each row."""
        inner = self.vector.unwrapped
        return hasattr(inner, "set_attr") and all(inner.call("has_wrapper_attr", name))

    def _owner(self, name: str) -> Any:
        return self.vector if hasattr(self.vector, name) else self.vector.unwrapped

    def _reset(self, seed: int | None, options: Any) -> Any:
        return self.vector.reset(seed=seed, options=options)


class EnvPoolShare(Share):
    """EnvPool ignores the seed of a reset, so a seeded reset makes a new pool."""

    np_random = None

    def __init__(self, vector: Any, make: Callable[..., Any]) -> None:
        super().__init__(vector)
        self._make, self._is_seeded = make, False

    def _reset(self, seed: int | None, options: Any) -> Any:
        if seed is None and not self._is_seeded:
            seed = random.getrandbits(30)  # From the slot's own generator, which a replay restores.
        if seed is not None:
            self.vector.close()
            self.vector, self._is_seeded = self._make(seed=seed), True
        return self.vector.reset(**({} if options is None else {"options": options}))
