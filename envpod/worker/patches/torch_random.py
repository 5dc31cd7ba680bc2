"""Gives each slot its own state of torch's global generator, which cannot be replaced.

A host swaps the state around each call. That costs as much as a cheap step, and many envs import
torch and never draw. So the swaps stop if new instances have made some calls without a draw.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from xxhash import xxh3_64_intdigest

THREADS_WARNING = (
    "the env uses torch's global generator, which the threads of a shard share, so its results "
    'depend on other envs\'; isolation="process" gives each its own'
)
_WATCHED_CALLS = 500


def _generator() -> Any:
    return getattr(sys.modules.get("torch"), "default_generator", None)


def _read() -> bytes | None:
    return (generator := _generator()) and bytes(generator.get_state().numpy())


class TorchStream:
    """One slot's state of torch's generator, which holds that state from `enter` to `leave`."""

    def __init__(self) -> None:
        self._seed = 0
        self._state: bytes | None = None  # None until the env has drawn from its seed.
        self._entered_with: bytes | None = None

    def forget(self) -> None:
        self._take_state()
        self._state = None

    def seed(self, seed: int) -> None:
        """An env that has seeded torch itself keeps its stream, as it would in process."""
        if not self._is_envs_own():
            self._seed, self._state = (seed + 2**62) % 2**64, None  # Unlike the env's own seeds.
            self._put_state()

    def set_apart(self, row: int) -> None:
        """Reseeds by the row, since the constructors of all rows have seeded torch alike."""
        if self._is_envs_own() and self._state:
            _generator().manual_seed(xxh3_64_intdigest(self._state, row))

    def save(self) -> tuple[bytes, int] | tuple[()]:
        self._take_state()
        return (self._state, self._seed) if self._state else ()

    def restore(self, state: bytes, seed: int | None) -> None:
        self._state, self._seed = state, seed or 0
        self._put_state()

    def enter(self) -> None:
        if _generator():
            self._entered_with = b""
            self._put_state()

    def leave(self) -> None:
        self._take_state()
        swaps.note_call(self._entered_with)
        self._entered_with = None

    def _is_envs_own(self) -> bool:
        self._take_state()
        return self._state is not None and int.from_bytes(self._state[:8], "little") != self._seed

    def _take_state(self) -> None:
        if self._entered_with is not None and (state := _read()) != self._entered_with:
            self._state = self._entered_with = state
            swaps.has_seen_use = True

    def _put_state(self) -> None:
        if self._entered_with is None:
            return
        if self._state is None:
            _generator().manual_seed(self._seed)
        else:
            state = np.frombuffer(self._state, np.uint8).copy()
            _generator().set_state(sys.modules["torch"].from_numpy(state))
        self._entered_with = _read()


class Swaps:
    """Decides whether hosts must swap torch's state around each call."""

    def __init__(self) -> None:
        self.are_on = self.has_seen_use = False
        self._calls_left = self._making = 0
        self._last: bytes | None = None  # The generator's state when it was last looked at.

    def watch(self) -> None:
        """Call for each new instance, and when torch has been imported."""
        self._calls_left, self.are_on = _WATCHED_CALLS, "torch" in sys.modules

    def note_call(self, state: bytes | None) -> None:
        self._last, self._calls_left = state, self._calls_left - 1
        self.are_on = self.has_seen_use or self._calls_left > 0

    def look(self) -> None:
        """Call between env calls, to notice a first draw that came after the swaps had stopped."""
        if not (self.has_seen_use or self._making):
            before, self._last = self._last, _read()
            self.has_seen_use = before is not None and before != self._last
            self.are_on |= self.has_seen_use

    @contextmanager
    def overlooking(self) -> Iterator[None]:
        """Ignores a constructor's draws: it may be making a model whose weights it then loads."""
        self._making += 1
        try:
            yield
        finally:
            self._making, self._last = self._making - 1, _read()


swaps = Swaps()
