"""Resolves an env's name to a factory of its instances."""

import asyncio
import copy
import difflib
import importlib
import inspect
import sys
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from typing import Any

import gymnasium

from envpod.worker.envs import native_vectors
from envpod.worker.envs.adapting import HINTS, Factory, adapt, is_async
from envpod.worker.envs.libraries import gem, reasoning_gym, skyrl, textarena
from envpod.worker.envs.libraries.base import (
    IsVectorEnv,
    Unservable,
    accepts,
    is_from,
    read_signature,
)
from envshard.fingerprint import sources
from envshard.local_shards.trainer_state import is_shared

_LIBRARIES = {
    "gem": gem.make,
    "reasoning_gym": reasoning_gym.make,
    "skyrl_gym": skyrl.make,
    "textarena": textarena.make,
}


class NeedsLoop(Unservable):
    def __init__(self, made: Any = None) -> None:
        super().__init__("this instance is async, and the first that the shard made was not")
        self.made = made

    def __reduce__(self) -> Any:
        return NeedsLoop, ()


class Maker:
    """Makes instances from the shard's kwargs, and those that a client adds."""

    def __init__(
        self,
        env: str | Factory,
        kwargs: dict[str, Any],
        vectorized: bool,
        shared: Iterable[Any] = (),
    ) -> None:
        """`env` is a name, or the callable that `envshard.local` was given. Each instance gets a
        copy of the kwargs, except for the objects that are `shared` between processes."""
        self._shared = {id(each): each for each in (*shared, *filter(is_shared, kwargs.values()))}
        found, self.module = _resolve(env, vectorized)  # The module is where the env's code is.
        self.is_async = inspect.iscoroutinefunction(found) or is_async(found)  # As far as is known.
        self.calls_overlap = getattr(getattr(found, "func", found), "calls_overlap", False) is True
        self.factory, self._kwargs, signature = found, kwargs, None
        with suppress(ValueError, TypeError):  # Some built-in callables have none.
            signature = read_signature(found)
        self._make: Factory = native_vectors.Shares(found, signature) if vectorized else found
        self._withheld = [name for name in HINTS if signature and not accepts(found, name)]
        size = None if vectorized or not signature else signature.parameters.get("num_envs")
        if size and size.default is size.empty and "num_envs" not in kwargs:
            raise IsVectorEnv("it needs `num_envs`")

    def __call__(self, **given: Any) -> Any:
        kwargs = copy.deepcopy(self._kwargs, dict(self._shared)) | given
        made = self._make(**{k: value for k, value in kwargs.items() if k not in self._withheld})
        hints = {name: kwargs[name] for name in HINTS if name in kwargs}
        return made if inspect.isawaitable(made) else adapt(made, **hints)

    def blocking(self, **given: Any) -> Any:
        """Raises NeedsLoop if the env turns out to be async."""
        try:
            made = self(**given)
        except RuntimeError as error:
            if str(error) == _no_loop_message():
                raise NeedsLoop from error
            raise
        if inspect.isawaitable(made) or is_async(made):
            raise NeedsLoop(made)
        return made


def _no_loop_message() -> str:
    try:
        return str(asyncio.get_running_loop())
    except RuntimeError as error:
        return str(error)


def _resolve(env: str | Factory, vectorized: bool) -> tuple[Factory, str]:
    if not isinstance(env, str):
        is_skyrl = isinstance(env, type) and is_from(env, "skyrl_gym")
        return partial(skyrl.SkyRL, env) if is_skyrl else env, sources.module_of(env)
    module_name, _, name = env.partition(":")
    if module_name not in _LIBRARIES:  # A library's ids may hold colons.
        module_name, _, name = env.rpartition(":")
    if module_name:
        found: object = importlib.import_module(module_name)
        for part in name.split("."):
            found = getattr(found, part, None)
        if callable(found):
            return _resolve(found, vectorized)
    if module_name in _LIBRARIES:
        return partial(_LIBRARIES[module_name], name), module_name
    is_an_id = any(name in (each.id, each.name) for each in gymnasium.registry.values())
    if module_name and name.isidentifier() and not is_an_id:
        similar = difflib.get_close_matches(name, dir(sys.modules[module_name]), 1)
        hint = f"; did you mean {similar[0]}?" if similar else ""
        raise Unservable(f"{module_name} has no {name!r}, and registers no such id{hint}")
    spec = gymnasium.registry.get(name)
    entry = (spec.entry_point or spec.vector_entry_point) if spec else None
    module = sources.module_of(entry) if callable(entry) else (entry or "gymnasium").split(":")[0]
    if not callable(entry):
        importlib.import_module(module)
    return partial(native_vectors.registered if vectorized else gymnasium.make, name), module
