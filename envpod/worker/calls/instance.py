"""One env, with the global generators that are its own."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from inspect import isawaitable
from time import monotonic
from typing import Any, TypeVar

from envpod import vitals as v
from envpod.worker.calls.start import StartingState
from envpod.worker.envs.adapting import adapt
from envpod.worker.envs.libraries.base import Env
from envpod.worker.failures import ENV_ERRORS
from envpod.worker.patches import owned_resources, torch_random
from envpod.worker.patches.global_random import Streams

log = logging.getLogger("envpod")

T = TypeVar("T")


def _nothing() -> None:
    pass


class Instance:
    __slots__ = (
        "_construct",
        "_width",
        "env",
        "heartbeat",
        "kwargs",
        "on_closed",
        "start",
        "streams",
        "user",
    )

    def __init__(self, kwargs: bytes, width: int, construct: Callable[[bytes, int], Any]) -> None:
        self.kwargs, self._width, self._construct = kwargs, width, construct
        self.env: Env | None = None  # Made at the first call, wherever the host runs those.
        self.user: str | None = None  # The one client for whose later episodes it may be kept.
        self.streams = Streams()
        torch_random.swaps.watch()
        self.on_closed: Callable[[], None] = _nothing  # The host calls it, on the main thread.
        self.heartbeat: Any = [0.0, v.CALLING, 0.0]  # The first three vitals, for whoever times it.

    @property
    def sandboxes(self) -> list[Any]:
        return owned_resources.sandboxes_of(self.streams)

    @property
    def can_reuse(self) -> bool:
        """A sandbox, and whatever runs in it, must end with its episode."""
        return getattr(self.env, "can_reuse", True) and not self.sandboxes

    def twin(self) -> "Instance":
        """Another of the same kind, not yet made."""
        twin = type(self)(self.kwargs, self._width, self._construct)
        twin.streams.begin(self.streams.origin, self.streams.row)
        for name in ("slot", "name", "begun"):
            setattr(twin.streams, name, getattr(self.streams, name))
        return twin

    async def describe_to(self, served: Any) -> None:
        await served.learn_from(self)

    async def make(self) -> Env:
        with self._making():
            made = self._construct(self.kwargs, self._width)
            env = adapt(await made if isawaitable(made) else made)
        self.streams.after_construction()
        self.env, self.start = env, StartingState(env, self.streams)
        return env

    async def replace(self, load: Callable[[], tuple[Env, T]]) -> T:
        """Close the env that a reused instance has, and take the one that `load` gives."""
        await self.close()
        self.env = None
        with self._making():
            env, rest = load()
        self.env, self.start = env, StartingState(env, self.streams)
        return rest

    async def close(self) -> None:
        try:
            closing: Any = None if self.env is None else self.env.close()  # type: ignore[func-returns-value]
            if isawaitable(closing):
                await closing
        except ENV_ERRORS:
            log.exception("an env raised in close")
        for sandbox in self.sandboxes:
            sandbox.close()

    def drop(self) -> None:
        self.env = None
        with suppress(AttributeError):
            del self.start

    @contextmanager
    def _making(self) -> Iterator[None]:
        self.heartbeat[v.BEAT], self.heartbeat[v.ACTIVITY] = monotonic(), v.MAKING
        self.streams.heartbeat = self.heartbeat
        try:
            with torch_random.swaps.overlooking():
                yield
        finally:
            self.heartbeat[v.BEAT], self.heartbeat[v.ACTIVITY] = monotonic(), v.CALLING
