"""Lets threads share one driver, each doing the I/O on its own stack while it waits.

`with session:` guards the core. One waiting thread at a time polls the sockets for all of them.
"""

# `signal.signal` converts handlers to enums, which costs as much as a CartPole step.
import _signal  # type: ignore[import-not-found]
import math
import select
import signal
import threading
import time
from collections.abc import Callable
from typing import Any

from envshard.driver import Driver
from envshard.net.poller import MAX_EVENTS

_IDLE_SECONDS = 0.1
_SIGINT = int(signal.SIGINT)


class Session:
    def __init__(self, driver: Driver) -> None:
        self.driver = driver
        self.core = driver.core
        self._lock = threading.RLock()  # A signal handler may close what its thread is using.
        self._progress = threading.Condition(self._lock)
        self._polling = False
        self._followers = 0
        self._uses = 0
        self._has_flushed = False
        self._abandoned = False
        self._handler: Any = None
        self._interrupt: tuple[Any, ...] | None = None
        self._main_thread, self._main_depth = threading.main_thread().ident, 0
        self._keeper = threading.Thread(target=self._keep_house, name="envshard-idle", daemon=True)
        self._keeper.start()

    def __enter__(self) -> None:
        self.driver.check_open()
        # Ctrl-C between two of the core's statements would tear a journal, so it is held back.
        if threading.get_ident() == self._main_thread:
            if not self._main_depth and callable(_signal.getsignal(_SIGINT)):
                self._handler = _signal.signal(_SIGINT, self._hold_interrupt)
            self._main_depth += 1  # Only now can Ctrl-C no longer leave it raised.
        self._lock.acquire()
        self._uses += 1

    def __exit__(self, *_: object) -> None:
        try:
            if not (self._has_flushed or self.driver.closed):
                self.driver.flush()
        finally:
            self._has_flushed = False
            self._lock.release()
            if threading.get_ident() == self._main_thread:
                self._main_depth -= 1
                if self._handler and not self._main_depth:
                    handler, self._handler = self._handler, None
                    _signal.signal(_SIGINT, handler)
                    self._deliver_interrupt(handler)

    def allow_interrupt(self) -> None:
        """Call inside `with`, where all state is whole."""
        if self._interrupt and threading.get_ident() == self._main_thread:
            self._deliver_interrupt(self._handler)
            self.driver.check_open()

    def wait(
        self, done: Callable[[], object], timeout: float | None = None, is_last: bool = True
    ) -> bool:
        """Call inside `with`. Returns False if `timeout` passed first.

        `is_last` says that the caller asks nothing more of the core before it leaves.
        """
        driver, core = self.driver, self.core
        deadline = math.inf if timeout is None else time.monotonic() + timeout
        driver.flush()
        expired = False
        while not done():
            if expired:
                return False
            now = time.monotonic()
            expired = now >= deadline
            left = (deadline if deadline < core.wake_at else core.wake_at) - now
            self._poll(left)
            if core.stirred or left <= 0:
                driver.flush()
            if self._interrupt:
                self.allow_interrupt()
        self._has_flushed = is_last
        return True

    def close(self) -> None:
        if self.driver.is_ours:
            with self._lock:
                self.driver.close()
                self._progress.notify_all()

    def close_when_safe(self) -> None:
        """For a finalizer, which the collector may run in the middle of housekeeping."""
        if threading.current_thread() is self._keeper:
            self._abandoned = True
        else:
            self.close()

    def _poll(self, timeout: float) -> None:
        if self._polling:
            self._followers += 1
            try:
                self._progress.wait(timeout)
            finally:
                self._followers -= 1
            self.driver.check_open()
            return
        self._polling = True
        self._lock.release()
        try:
            ready = self.driver.poller.poll(timeout if timeout > 0 else 0, MAX_EVENTS)
        except (ValueError, OSError):  # Another thread has closed the pool.
            ready = []
        finally:
            self._lock.acquire()
            self._polling = False
            if self._followers:
                self._progress.notify_all()
        if self.driver.closed:
            self.driver.check_open()
        self.driver.handle(ready)

    def _hold_interrupt(self, *arguments: Any) -> None:
        self._interrupt = arguments

    def _deliver_interrupt(self, handler: Callable[..., Any]) -> None:
        if arguments := self._interrupt:
            self._interrupt = None
            handler(*arguments)

    def _keep_house(self) -> None:
        """While the trainer is elsewhere: resume dropped streams, and leave draining shards."""
        driver, seen = self.driver, -1
        readable = select.poll()
        readable.register(driver.poller.fileno(), select.POLLIN)
        while not (driver.closed or self._abandoned):
            if seen != self._uses or self._polling:
                seen = self._uses
                time.sleep(_IDLE_SECONDS)
                continue
            with self._lock:
                if not (driver.closed or self._polling):
                    driver.handle(driver.poller.poll(0, MAX_EVENTS))
                    driver.flush()
                    self._progress.notify_all()
            readable.poll(1000 * _IDLE_SECONDS)
        self.close()
