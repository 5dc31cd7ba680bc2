"""Runs a driver on an event loop, and turns the core's outcomes into futures."""

import asyncio
import itertools
import threading
import time
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

from envshard.client.driver import Driver
from envshard.client.signals import deferral
from envshard.client.steps import StepInbox
from envshard.core.slots.state import Kind, Slot
from envshard.errors import UsageError


class LoopSession:
    def __init__(self, driver: Driver) -> None:
        self.driver, self.core = driver, driver.core
        self.loop = asyncio.get_running_loop()
        steps = StepInbox(driver.report_repr)
        self.inbox = steps.outcomes  # Takes the answers to calls as well.
        self.owner = self.core.owner(Kind.EPISODE, steps)
        self.actions: dict[int, bytes] = {}  # The actions of this turn of the loop, by slot index.
        self.indices = itertools.count()
        self.listeners: dict[int, Callable[[Any], None]] = {}
        self.progress = asyncio.Event()
        self._closing = False
        self._flush_due = False
        self._timer: asyncio.TimerHandle | None = None
        self._timer_at = 0.0
        self._waiting_since: float | None = None
        is_main = threading.current_thread() is threading.main_thread()
        self._defer_signals = deferral if is_main else nullcontext()
        # One descriptor stands for all the driver's sockets.
        self.loop.add_reader(driver.poller.fileno(), self._receive)
        self.flush_soon()

    def check_open(self) -> None:
        self.driver.check_open()
        if self._closing:
            raise UsageError("the pool is closed")
        if asyncio.get_running_loop() is not self.loop:
            raise UsageError(
                "a pool belongs to the event loop that opened it; open one in this loop"
            )

    def flush_soon(self) -> None:
        """Calls made in the same turn of the loop share one message for each shard."""
        if not self._flush_due:
            self._flush_due = True
            self.loop.call_soon(self.flush_now)

    def flush_now(self) -> None:
        self._flush_due = False
        if not self._closing:
            with self._defer_signals:
                self._send()
                self.count_waiting()

    def count_waiting(self) -> None:
        """Time counts as waited while any episode waits for its env."""
        now = time.monotonic()
        if self._waiting_since is not None:
            self.core.slots.stats.waited_seconds += now - self._waiting_since
        self._waiting_since = now if self.listeners else None

    def release(self, slot: Slot) -> None:
        self.actions.pop(slot.index, None)
        self.core.slots.release([slot])

    def release_soon(self, slot: Slot) -> None:
        """Safe from a finalizer."""
        self.driver.post(lambda: self.release(slot))

    async def close(self) -> None:
        if self.driver.is_ours and not self._closing:
            self._detach()
            await asyncio.to_thread(self.driver.close)

    def abandon(self) -> None:
        """For a pool that was dropped unclosed, or is still open when the program exits."""
        if not self.driver.is_ours:
            return
        if self.loop.is_running():
            asyncio.run_coroutine_threadsafe(self.close(), self.loop)
        else:
            self._detach()
            self.driver.close()

    def _detach(self) -> None:
        self._closing = True
        if not self.loop.is_closed():
            self.loop.remove_reader(self.driver.poller.fileno())
            while self.listeners:
                self.listeners.popitem()[1](UsageError("the pool is closed"))

    def _receive(self) -> None:
        with self._defer_signals:
            self.driver.handle(self.driver.waiter.wait(0))
            self._deliver()
            self.count_waiting()
            self.flush_soon()  # After the tasks that were just woken have made their next calls.

    def _send(self) -> None:
        if self.actions:
            actions, self.actions = self.actions, {}
            self.core.flights.step(self.owner, [*actions], [*actions.values()])
        self.driver.flush()
        if self.inbox:
            self._deliver()
            self.flush_soon()
        self.progress.set()
        if self._timer_at != self.core.wake_at:
            if self._timer:
                self._timer.cancel()
            self._timer_at = self.core.wake_at
            self._timer = self.loop.call_later(self._timer_at - time.monotonic(), self._wake)

    def _wake(self) -> None:
        self._timer_at = 0.0
        self.flush_soon()

    def _deliver(self) -> None:
        while self.inbox:
            outcomes = list(self.inbox.items())
            self.inbox.clear()
            for index, outcome in outcomes:
                if listener := self.listeners.pop(index, None):
                    listener(outcome)
