"""The one queue of sets to reconcile.

Each set has a task of its own, so no set waits for another. A set is never reconciled twice at
once: if it is added during its reconcile, it is reconciled again afterwards. Every set is also
added again on a timer until it is gone, so a missed event costs only time.
"""

import asyncio
import enum
import logging
from collections.abc import Awaitable, Callable
from typing import NamedTuple

log = logging.getLogger(__name__)

# Secrets are not watched, so this is also how soon a changed token is noticed.
RESYNC_SECONDS = 15.0
_FIRST_RETRY_SECONDS = 0.25


class Key(NamedTuple):
    namespace: str
    name: str

    def __str__(self) -> str:
        return f"{self.namespace}/{self.name}"


class Outcome(enum.Enum):
    DONE = enum.auto()
    RETRY = enum.auto()
    GONE = enum.auto()


class WorkQueue:
    def __init__(
        self, reconcile: Callable[[Key], Awaitable[Outcome]], resync: float = RESYNC_SECONDS
    ) -> None:
        self._reconcile = reconcile
        self._resync = resync
        self._ready: asyncio.Queue[Key] = asyncio.Queue()
        self._wanted: set[Key] = set()
        self._running: set[Key] = set()
        self._timers: dict[Key, asyncio.TimerHandle] = {}
        self._backoffs: dict[Key, float] = {}

    def add(self, key: Key) -> None:
        if key not in self._wanted and key not in self._running:
            self._ready.put_nowait(key)
        self._wanted.add(key)

    async def work(self) -> None:
        """Reconciles until cancelled."""
        async with asyncio.TaskGroup() as group:
            while True:
                key = await self._ready.get()
                self._wanted.remove(key)
                self._running.add(key)
                group.create_task(self._run(key))

    async def _run(self, key: Key) -> None:
        if timer := self._timers.pop(key, None):
            timer.cancel()
        try:
            outcome = await self._reconcile(key)
        except Exception as error:
            is_bug = not isinstance(error, OSError)
            log.warning("%s: will try again after %r", key, error, exc_info=is_bug)
            outcome = Outcome.RETRY
        self._running.remove(key)
        self._schedule(key, outcome)

    def _schedule(self, key: Key, outcome: Outcome) -> None:
        delay, backoff = self._resync, self._backoffs.pop(key, _FIRST_RETRY_SECONDS)
        if outcome is Outcome.RETRY:
            delay = min(backoff, self._resync)
            self._backoffs[key] = 2 * delay
        if key in self._wanted:
            self._ready.put_nowait(key)
        elif outcome is not Outcome.GONE:
            self._timers[key] = asyncio.get_running_loop().call_later(delay, self.add, key)
