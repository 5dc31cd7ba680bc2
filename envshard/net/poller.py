"""Waits for sockets. It uses epoll directly, since `selectors` costs as much as a cheap step."""

import select
import selectors
from collections.abc import Callable
from typing import Any

# epoll's values. Any other bit in an event is an error, which a read reports.
READ, WRITE = 1, 4
_SELECTOR_EVENTS = {READ: selectors.EVENT_READ, WRITE: selectors.EVENT_WRITE}

Ready = list[tuple[int, int]]
"""File descriptors, each with its events."""


class _Selector:
    """The part of epoll's interface that is used here, for systems that lack it."""

    def __init__(self) -> None:
        self._selector: Any = selectors.DefaultSelector()
        self.unregister, self.close = self._selector.unregister, self._selector.close

    def fileno(self) -> int:
        return int(self._selector.fileno())  # Windows has none.

    def register(self, fd: int, events: int) -> None:
        self._selector.register(fd, _as_selectors(events))

    def modify(self, fd: int, events: int) -> None:
        self._selector.modify(fd, _as_selectors(events))

    def poll(self, timeout: float, _: int) -> Ready:
        return [(key.fd, _as_epoll(found)) for key, found in self._selector.select(timeout)]


def _as_selectors(events: int) -> int:
    return sum(theirs for ours, theirs in _SELECTOR_EVENTS.items() if events & ours)


def _as_epoll(events: int) -> int:
    return sum(ours for ours, theirs in _SELECTOR_EVENTS.items() if events & theirs)


new_poller: Callable[[], Any] = getattr(select, "epoll", _Selector)
"""Call its `poll` with a timeout that is not negative, and with `MAX_EVENTS`."""

MAX_EVENTS = 128
