"""torch's global generator, which cannot be given to each slot as `random` is.

An isolated instance has it to itself, and it is then saved and seeded with the slot's others.
Elsewhere, its use is noticed.
"""

import sys
from typing import Any

import numpy as np

from envpod.worker.patches.global_random import Streams
from envshard.formats import values

WARNING = (
    "the env uses torch's global generator, which all the envs of a shard share, so their results "
    'depend on each other; isolation="process" gives each its own'
)


def _generator() -> Any:
    return getattr(sys.modules.get("torch"), "default_generator", None)


def _state() -> bytes | None:
    return (generator := _generator()) and bytes(generator.get_state().numpy())


class Watch:
    """Draws of a constructor do not count: it may be making a model whose weights it then loads."""

    def __init__(self) -> None:
        self._state: bytes | None = None
        self._has_seen_use = False
        self._making = 0

    def has_seen_use(self) -> bool:
        if not (self._has_seen_use or self._making):
            before, self._state = self._state, _state()
            self._has_seen_use = before is not None and before != self._state
        return self._has_seen_use

    def pause(self) -> None:
        self.has_seen_use()
        self._making += 1

    def resume(self) -> None:
        self._making -= 1
        self._state = _state()


watch = Watch()


class IsolatedStreams(Streams):
    __slots__ = ("_torch_seed",)

    def __init__(self) -> None:
        self._torch_seed = (generator := _generator()) and generator.initial_seed()
        super().__init__()

    def seed(self, seed: int) -> None:
        """An env that has seeded torch itself keeps its stream, as it would in process."""
        super().seed(seed)
        self.untouched = None
        if (generator := _generator()) and generator.initial_seed() == self._torch_seed:
            # Another seed than the env itself is likely to give it.
            self._torch_seed = generator.manual_seed((seed + 2**62) % 2**64).initial_seed()

    def save(self) -> bytes:
        own = values.decode(super().save())
        state = _state()
        return values.encode((*own, state, self._torch_seed) if state else own)

    def restore(self, data: bytes) -> None:
        super().restore(data)
        saved = values.decode(data)
        if isinstance(saved, tuple) and saved[3:] and (generator := _generator()):
            state = np.frombuffer(saved[3], np.uint8).copy()
            generator.set_state(sys.modules["torch"].from_numpy(state))
            self._torch_seed = saved[4]
