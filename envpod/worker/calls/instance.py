"""One env, with the global generators that are its own."""

import logging
from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager, nullcontext, suppress
from inspect import isawaitable
from time import monotonic
from typing import Any, TypeVar

from envpod import vitals as v
from envpod.worker.calls.start import StartingState
from envpod.worker.envs.adapting import adapt
from envpod.worker.envs.libraries.base import Env
from envpod.worker.failures import ENV_ERRORS
from envpod.worker.lasting.first_state import FirstState
from envpod.worker.patches import owned_resources, torch_random
from envpod.worker.patches.global_random import Streams
from envpod.worker.patches.log_files import Logs

log = logging.getLogger("envpod")

T = TypeVar("T")

_SLOW_SECONDS = 0.01  # An instance is reused only if it took at least this long to make.


def _nothing() -> None:
    pass


class Instance:
    __slots__ = (
        "_construct",
        "_is_slow",
        "_width",
        "env",
        "first",
        "heartbeat",
        "kwargs",
        "logs",
        "on_closed",
        "start",
        "streams",
        "user",
    )

    def __init__(self, kwargs: bytes, width: int, construct: Callable[[bytes, int], Any]) -> None:
        self.kwargs, self._width, self._construct = kwargs, width, construct
        self.env: Env | None = None  # Made at the first call, wherever the host runs calls.
        self.user: str | None = None  # The only client whose later episodes may reuse the instance.
        self.first: FirstState | None = None  # Only if the env gives notes, or may be reused.
        self.streams, self.logs, self._is_slow = Streams(), Logs(), False
        torch_random.swaps.watch()
        self.on_closed: Callable[[], None] = _nothing  # The host calls it, on the main thread.
        # The first three vitals, by which the host or the supervisor times a call.
        self.heartbeat: Any = [0.0, v.CALLING, 0.0]

    @property
    def sandboxes(self) -> list[Any]:
        return owned_resources.sandboxes_of(self.streams)

    @property
    def can_reuse(self) -> bool:
        """A sandbox, and whatever runs in it, must end with its episode."""
        return self._is_slow and getattr(self.env, "can_reuse", True) and not self.sandboxes

    def twin(self) -> "Instance":
        """Another instance for the same slot and kwargs, whose env is not yet made."""
        twin = type(self)(self.kwargs, self._width, self._construct)
        twin.streams.begin(self.streams.origin, self.streams.row)
        for name in ("slot", "name", "begun"):
            setattr(twin.streams, name, getattr(self.streams, name))
        return twin

    async def describe_to(self, served: Any) -> None:
        await served.learn_from(self)

    async def make(self, served: Any, is_copy: bool) -> Env:
        """With `is_copy`, the env writes nothing to its log files until `logs.release`."""
        began = monotonic()
        with self._making(), self.logs.holding() if is_copy else nullcontext():
            made = self._construct(self.kwargs, self._width)
            env = adapt(await made if isawaitable(made) else made)
        self._is_slow = monotonic() - began >= _SLOW_SECONDS
        self.streams.after_construction()
        served.modules.notice_imports()
        self.env, self.start = env, StartingState(env, self.streams, served.modules)
        if served.snapshots or self._is_slow:
            self.first = FirstState.of(env, served.modules.shared)
        return env

    async def replace(self, served: Any, load: Callable[[], tuple[list[Any], T]]) -> T:
        """Closes the env, and takes the one that `load` returns, with its links if it has any."""
        await self.close()
        self.env, self.first, self._is_slow = None, None, False
        with self._making():
            (env, *links), rest = load()
        served.modules.notice_imports()
        self.env, self.start = env, StartingState(env, self.streams, served.modules)
        if links:
            self.first = FirstState.from_links(links[0])
        else:
            self.first = FirstState.of(env, served.modules.shared)
            self.first.is_of_new_env = False
        return rest

    def put_back(self, seeded: Container[bytes]) -> None:
        """Returns the env to its first state, for another episode."""
        if self.first:
            self.first.put_back(seeded)

    async def close(self) -> None:
        try:
            closing: Any = None if self.env is None else self.env.close()  # type: ignore[func-returns-value]
            if isawaitable(closing):
                await closing
        except ENV_ERRORS:
            log.exception("an env raised in close")
        self.logs.release()  # One of the log files may belong to the whole process.
        for sandbox in self.sandboxes:
            sandbox.close()

    def drop(self) -> None:
        self.env = self.first = None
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
