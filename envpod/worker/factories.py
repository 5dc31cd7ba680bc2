"""From an env's name to what makes its instances."""

import copy
import importlib
import inspect
from contextlib import suppress
from functools import partial
from typing import Any

import gymnasium
from gymnasium.envs.registration import EnvSpec

from envpod.worker import native
from envpod.worker.envs import Factory, Unservable, is_async
from envshard import fingerprint


class Maker:
    """Makes instances from the shard's kwargs, and those that a client adds."""

    def __init__(
        self, env: str | EnvSpec | Factory, kwargs: dict[str, Any], vectorized: bool
    ) -> None:
        """`env` is an id, `module:id`, `module:callable`, or what `envshard.local` passed on."""
        found = _resolve(env)
        self.module = _module_of(found)  # Where the env's code is.
        if isinstance(found, str):
            found = partial(native.registered if vectorized else gymnasium.make, found)
        self.is_async = inspect.iscoroutinefunction(found) or is_async(found)  # As far as is known.
        self._kwargs, signature = kwargs, None
        with suppress(ValueError, TypeError):  # Some built-in callables have none.
            signature = inspect.signature(found)
        self._make: Factory = native.Shares(found, signature) if vectorized else found
        size = None if vectorized or not signature else signature.parameters.get("num_envs")
        if size and size.default is size.empty and "num_envs" not in kwargs:
            raise Unservable.vector_env("it needs `num_envs`")

    def __call__(self, **given: Any) -> Any:
        return self._make(**copy.deepcopy(self._kwargs) | given)


def _module_of(found: str | Factory) -> str:
    if isinstance(found, str):
        spec = gymnasium.registry.get(found)
        entry = (spec.entry_point or spec.vector_entry_point) if spec else None
        if not callable(entry):
            return importlib.import_module((entry or "gymnasium").partition(":")[0]).__name__
        found = entry
    return fingerprint.module_of(found)


def _resolve(env: str | EnvSpec | Factory) -> str | Factory:
    if isinstance(env, EnvSpec):
        gymnasium.registry[env.id] = env
        return env.id
    if not isinstance(env, str):
        return env
    module_name, _, name = env.rpartition(":")
    if module_name:
        found: object = importlib.import_module(module_name)
        for part in name.split("."):
            found = getattr(found, part, None)
        if callable(found):
            return found
    return name
