"""Gives each slot its own `random` and `numpy.random`, and holds its state of torch's generator.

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
from envpod.worker.patches.torch_random import TorchStream
from envshard.formats import episode_id, values
from envshard.formats.entries import Origin


class Streams:
    """One slot's generators. Each is made at its first draw."""

    __slots__ = (
        "__weakref__",
        "_numpy",
        "_python",
        "_seed",
        "_untouched",
        "begun",
        "heartbeat",
        "name",
        "origin",
        "row",
        "slot",
        "torch",
        "was_seeded",
    )

    def __init__(self) -> None:
        # The slot that owns the generators. It also tells whose code is running.
        self.slot: int | None = None
        self.name, self.begun = "", 0  # Together they give the id of the slot's episode.
        self.heartbeat: Any = None  # The instance's heartbeat.
        self.torch = TorchStream()
        self.begin(None)

    @property
    def episode(self) -> str:
        return self.name and episode_id(self.name, self.begun)

    def begin(self, origin: Origin | None, row: int = 0) -> None:
        """For a slot that has yet to draw. Only a vector's slots have a `row`."""
        self.origin, self.row, self.was_seeded = origin, row, False
        self.torch.forget()
        self.seed([*origin] if origin else secrets.randbits(63))

    def after_construction(self) -> None:
        """Sets the rows apart: a constructor that seeds would make all draw the same numbers."""
        if not self.row:
            return
        for generator in (self._python, self._numpy):
            if generator and self.was_seeded:
                generator.seed((int(generator.random() * 2**32) + self.row) % 2**32)
        self.torch.set_apart(self.row)

    def seed(self, seed: int | list[int]) -> None:
        """A list has one seed each for `random`, NumPy and torch."""
        self._seed, self._untouched = seed, values.encode(seed)
        self._python: random.Random | None = None
        self._numpy: np.random.RandomState | None = None
        self.torch.seed(self._seed_at(2))

    def python(self) -> random.Random:
        if self._python is None:
            self._python = random.Random(self._seed_at(0))
        return self._python

    def numpy(self) -> np.random.RandomState:
        if self._numpy is None:
            self._numpy = np.random.RandomState(self._seed_at(1) % 2**32)
        return self._numpy

    def save(self) -> bytes:
        python, numpy, torch = None, None, self.torch.save()
        if self._python:
            version, words, gaussian = self._python.getstate()
            python = version, np.array(words, np.uint32), gaussian
        if self._numpy:
            numpy = self._numpy.get_state(legacy=False)
        if python or numpy or torch:
            return values.encode((self._seed, python, numpy, *torch))
        return self._untouched

    def restore(self, data: bytes) -> None:
        saved = values.decode(data)
        seed, python, numpy, *torch = saved if isinstance(saved, tuple) else (saved, None, None)
        self.seed(seed)
        if python:
            version, words, gaussian = python
            self.python().setstate((version, tuple(words.tolist()), gaussian))
        if numpy:
            self.numpy().set_state(values.checked_state(numpy))
        if torch:
            self.torch.restore(*torch)

    def _seed_at(self, at: int) -> int:
        return self._seed if isinstance(self._seed, int) else self._seed[at]


current = [Streams()]
"""On the serial host: holds the running slot's generators, which every thread then uses."""

own: ContextVar[Streams] = ContextVar("streams")
"""Where calls overlap: a call's generators. Tasks and `asyncio.to_thread` calls inherit them."""


def running() -> Streams:
    return own.get(current[0])


def install() -> None:
    _check_hidden_generators()
    python = _stand_in(random.Random, lambda: own.get(current[0]).python())
    numpy = _stand_in(np.random.RandomState, lambda: own.get(current[0]).numpy())
    _note_seeding(type(python))
    _note_seeding(type(numpy))
    for module, stand_in in ((random, python), (np.random, numpy), (np.random.mtrand, numpy)):
        for name in vars(type(stand_in)):
            if not name.startswith("_") and hasattr(module, name):
                rebinding.replace(module, name, getattr(stand_in, name))
    # SciPy, scikit-learn and NetworkX reach for the hidden instances by these names.
    vars(random)["_inst"] = python
    vars(np.random.mtrand)["_rand"] = numpy
    os.register_at_fork(after_in_child=python.seed)  # As the `random` module does for its own.


def _check_hidden_generators() -> None:
    """The generators' names are private. If a release moved one, slots would share it unnoticed."""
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

    # The instance is made before the methods are set, since its constructor calls `seed`.
    stand_in = type(kind.__name__, (kind,), {})()
    for name in [*(name for name in dir(kind) if not name.startswith("_")), "__reduce__"]:
        if callable(getattr(kind, name)):
            setattr(type(stand_in), name, forward(name))
    return stand_in


def _note_seeding(kind: Any) -> None:
    forward = kind.seed

    @wraps(forward)
    def seed(*args: Any, **kwargs: Any) -> None:
        running().was_seeded = True
        forward(*args, **kwargs)

    kind.seed = seed
