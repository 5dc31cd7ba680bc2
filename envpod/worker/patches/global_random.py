"""Gives each slot its own `random` and `numpy.random`.

Swapping the state of the two hidden generators costs many CartPole steps. So both are replaced,
before the env is imported, by stand-ins that draw from the running slot's generators. An env that
never draws pays for one assignment a call.
"""

import os
import random
import secrets
from collections.abc import Callable
from contextvars import ContextVar
from functools import wraps
from typing import Any

import numpy as np

from envpod.worker.patches import rebinding
from envshard.formats import episode_id, values


class Streams:
    """One slot's generators. Each is made at its first draw."""

    __slots__ = (
        "__weakref__",
        "_numpy",
        "_python",
        "_seed",
        "begun",
        "heartbeat",
        "name",
        "slot",
        "untouched",
    )

    def __init__(self) -> None:
        self.slot: int | None = None  # Whose they are, which also tells whose code is running.
        self.name, self.begun = "", 0  # Which give the id of that slot's episode.
        self.heartbeat: Any = None  # That of their instance.
        self.seed(secrets.randbits(63))

    @property
    def episode(self) -> str:
        return self.name and episode_id(self.name, self.begun)

    def seed(self, seed: int) -> None:
        self._seed = seed
        self.untouched: bytes | None = values.encode(seed)  # What `save` gives, until a draw.
        self._python: random.Random | None = None
        self._numpy: np.random.RandomState | None = None

    def python(self) -> random.Random:
        if self._python is None:
            self._python, self.untouched = random.Random(self._seed), None
        return self._python

    def numpy(self) -> np.random.RandomState:
        if self._numpy is None:
            self._numpy, self.untouched = np.random.RandomState(self._seed % 2**32), None
        return self._numpy

    def save(self) -> bytes:
        if self.untouched:
            return self.untouched
        python = numpy = None
        if self._python:
            version, words, gaussian = self._python.getstate()
            python = version, np.array(words, np.uint32), gaussian
        if self._numpy:
            numpy = self._numpy.get_state(legacy=False)
        return values.encode((self._seed, python, numpy))

    def restore(self, data: bytes) -> None:
        saved = values.decode(data)
        seed, python, numpy, *_ = (saved, None, None) if isinstance(saved, int) else saved
        self.seed(seed)
        if python:
            version, words, gaussian = python
            self.python().setstate((version, tuple(words.tolist()), gaussian))
        if numpy:
            self.numpy().set_state(values.checked_state(numpy))


current = [Streams()]
"""Holds the running slot's, on the serial host, where they serve any thread."""

own: ContextVar[Streams] = ContextVar("streams")
"""Where calls overlap. Tasks and `asyncio.to_thread` calls inherit it."""


def running() -> Streams:
    return own.get(current[0])


def install() -> None:
    _check_hidden_generators()
    python = _stand_in(random.Random, lambda: own.get(current[0]).python())
    numpy = _stand_in(np.random.RandomState, lambda: own.get(current[0]).numpy())
    for module, stand_in in ((random, python), (np.random, numpy), (np.random.mtrand, numpy)):
        for name in vars(type(stand_in)):
            if not name.startswith("_") and hasattr(module, name):
                rebinding.replace(module, name, getattr(stand_in, name))
    # SciPy, scikit-learn and NetworkX reach for the hidden instances by these names.
    vars(random)["_inst"] = python
    vars(np.random.mtrand)["_rand"] = numpy
    os.register_at_fork(after_in_child=python.seed)  # As the `random` module does for its own.


def _check_hidden_generators() -> None:
    """Their names are private. If a release moved them, slots would share one unnoticed."""
    hidden = {"random": (random, "_inst"), "numpy.random": (np.random.mtrand, "_rand")}
    for title, (module, name) in hidden.items():
        if getattr(module.shuffle, "__self__", None) is not getattr(module, name, object()):
            raise RuntimeError(
                f"the functions of {title} no longer draw from its {name}, so slots cannot be "
                "given generators of their own; upgrade EnvShard"
            )


def _stand_in(kind: type, target: Callable[[], Any]) -> Any:
    def forward(name: str) -> Callable[..., Any]:
        @wraps(getattr(kind, name))
        def method(_: Any, /, *args: Any, **kwargs: Any) -> Any:
            return getattr(target(), name)(*args, **kwargs)

        return method

    # The methods come after the instance, whose constructor would call `seed`.
    stand_in = type(kind.__name__, (kind,), {})()
    for name in [*(name for name in dir(kind) if not name.startswith("_")), "__reduce__"]:
        if callable(getattr(kind, name)):
            setattr(type(stand_in), name, forward(name))
    return stand_in
