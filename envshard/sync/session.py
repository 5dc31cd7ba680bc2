"""Lets threads share one driver, each doing the I/O on its own stack while it waits.

`with session:` guards the core. One waiting thread at a time polls the sockets for all of them.
"""

import math
import threading
from collections.abc import Callable
from threading import get_ident
from typing import Any

from envshard.client.driver import Driver
from envshard.client.signals import deferral
from envshard.core.steps.blocks import Owner
from envshard.net.calls import monotonic
from envshard.net.stream import IS_UNIX
from envshard.sync.idle import IdleThread
from envshard.sync.results import Batch, Receipt, Results

_FOREVER = math.inf
_BRIEF_SECONDS = 0.002


class BlockingSession:
    def __init__(self, driver: Driver) -> None:
        self.driver = driver
        self.core = driver.core
        self._lock = threading.RLock()  # A signal handler may close what its thread is using.
        self._acquire, self._release = self._lock.acquire, self._lock.release
        self._progress = threading.Condition(self._lock)
        self._inside: set[int] = set()  # The threads that are in the middle of using the core.
        self.is_polling = False
        self._followers = 0
        self.uses = 0
        self._has_flushed = False
        self.waited_seconds = 0.0
        self._was_brief = False  # Whether the last step of a whole vector was brief.
        self._main_thread = threading.main_thread().ident
        self._idle_thread = IdleThread(self)
        self._idle_thread.start()

    def __enter__(self) -> None:
        self._enter()

    def __exit__(self, *_: object) -> None:
        self._leave(get_ident())

    @property
    def is_interrupted(self) -> bool:
        """Whether the caller is a finalizer, run while its own thread was using the core."""
        return get_ident() in self._inside or threading.current_thread() is self._idle_thread

    def wait(
        self, done: Callable[[], object], timeout: float | None = None, is_last: bool = True
    ) -> bool:
        """Call inside `with`. Returns False if `timeout` passed first.

        `is_last` says that the caller asks nothing more of the core before it leaves.
        """
        self.driver.flush()
        is_done = self._wait(done, None, _FOREVER if timeout is None else timeout)
        self._has_flushed = is_last and is_done
        return is_done

    def step(
        self,
        owner: Owner,
        indices: list[int],
        actions: Any,
        load: Callable[[list[int], Any], None],
        receipts: list[Receipt],
    ) -> Batch | None:
        """Steps all of a vector's slots, and waits for them. `load` gives the owner the actions.

        Returns None, and leaves the results ready, if `take_whole` cannot hand them over.
        """
        results: Results = owner.inbox
        driver, began = self.driver, monotonic()
        thread = self._enter()
        try:
            load(indices, actions)
            driver.flights.step(owner, indices)
            results.expect(indices)
            is_alone = len(self._inside) == 1  # Or the wait would hold up another thread.
            driver.flush_steps(_BRIEF_SECONDS if self._was_brief and is_alone else 0)
            self.waited_seconds += monotonic() - began
            self._has_flushed = self._wait(None, results, _FOREVER)
            self._was_brief = IS_UNIX and monotonic() - began < _BRIEF_SECONDS
            return results.take_whole(indices, receipts)
        finally:
            self._leave(thread)

    def tend(self) -> None:
        """For the idle thread: handles what has arrived, unless another thread is polling."""
        with self._lock:
            if not (self.driver.closed or self.is_polling):
                self.driver.handle(self.driver.waiter.wait(0))
                self.driver.flush()
                self._progress.notify_all()

    def close(self) -> None:
        if self.driver.is_ours:
            with self._lock:
                self.driver.close()
                self._progress.notify_all()

    def close_when_safe(self) -> None:
        """For a finalizer, which the collector may run on the idle thread, inside `tend`."""
        if threading.current_thread() is self._idle_thread:
            self._idle_thread.is_abandoned = True
        else:
            self.close()

    def _enter(self) -> int:
        self.driver.check_open()
        if (thread := get_ident()) == self._main_thread:
            deferral.begin()
        self._inside.add(thread)
        self._acquire()
        self.uses += 1
        return thread

    def _leave(self, thread: int) -> None:
        try:
            if not (self._has_flushed or self.driver.closed):
                self.driver.flush()
        finally:
            self._has_flushed = False
            self._release()
            self._inside.discard(thread)
            if thread == self._main_thread:
                deferral.end()

    def _wait(self, done: Any, results: Results | None, timeout: float) -> bool:
        """Until `done()`, or else until all of the `results` are ready."""
        driver, expired = self.driver, False
        began = now = monotonic()
        deadline = now + timeout
        while True:
            is_done = bool(done()) if results is None else results.are_all_ready()
            if is_done or expired:
                self.waited_seconds += now - began
                return is_done
            expired, left = now >= deadline, min(deadline, driver.wake_at) - now
            self._poll(left)
            if driver.flights.needs_plan or left <= 0:
                driver.flush()
            if deferral.pending and get_ident() == self._main_thread:
                self._run_handlers()
            now = monotonic()

    def _run_handlers(self) -> None:
        """All state is consistent here, so a signal handler may use the pool."""
        self._inside.discard(thread := get_ident())
        try:
            deferral.run_pending()
        finally:
            self._inside.add(thread)
        self.driver.check_open()

    def _poll(self, timeout: float) -> None:
        if self.is_polling:
            self._followers += 1
            try:
                self._progress.wait(timeout)
            finally:
                self._followers -= 1
            self.driver.check_open()
            return
        self.is_polling = True
        self._release()
        try:
            count = self.driver.waiter.wait(timeout if timeout > 0 else 0)
        except (ValueError, OSError):  # Another thread has closed the pool.
            count = 0
        finally:
            self._acquire()
            self.is_polling = False
            if self._followers:
                self._progress.notify_all()
        if self.driver.closed:
            self.driver.check_open()
        self.driver.handle(count)
