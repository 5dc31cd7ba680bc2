"""Defers Python's signal handlers while the main thread is changing a pool.

A handler runs between any two statements, and may raise there, as Ctrl-C's does. That would leave
a journal half written. So each handler is swapped for one that only notes its signal, and is run
at the next point where all state is consistent.
"""

# `signal.signal` and `getsignal` convert handlers to enums, which costs more than a CartPole step.
import _signal  # type: ignore[import-not-found]
import signal
from collections.abc import Callable
from types import FrameType
from typing import Any

Handler = Callable[[int, FrameType | None], Any]

_NUMBERS = [*map(int, signal.valid_signals())]
_get_handler, _set_handler = _signal.getsignal, _signal.signal


class _StandIn:
    def __init__(self, handler: Handler) -> None:
        # A stand-in stays installed if another signal's handler raises in the middle of a swap.
        self.handler: Handler = handler.handler if isinstance(handler, _StandIn) else handler

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if deferral.depth:
            deferral.pending[number] = self.handler, frame
        else:
            self.handler(number, frame)


class Deferral:
    """Only for the main thread, since handlers run on no other."""

    def __init__(self) -> None:
        self.depth = 0
        self.pending: dict[int, tuple[Handler, FrameType | None]] = {}
        self._handlers: list[Any] = []
        self._stand_ins: list[tuple[int, _StandIn]] = []

    def __enter__(self) -> None:
        self.begin()

    def __exit__(self, *_: object) -> None:
        self.end()

    def begin(self) -> None:
        if not self.depth:
            if self._have_handlers_changed():
                self._find_handlers()
            for number, stand_in in self._stand_ins:
                _set_handler(number, stand_in)
        self.depth += 1  # Last, since up to here a handler may raise, and `end` would not run.

    def end(self) -> None:
        if self.depth > 1:
            self.depth -= 1
            return
        try:
            for number, stand_in in self._stand_ins:
                if (found := _set_handler(number, stand_in.handler)) is not stand_in:
                    _set_handler(number, found)  # A deferred handler has set another meanwhile.
        finally:
            self.depth = 0
            if self.pending:
                self.run_pending()

    def run_pending(self) -> None:
        """Every noted handler runs, even if one raises."""
        if self.pending:
            number = next(iter(self.pending))
            handler, frame = self.pending.pop(number)
            try:
                handler(number, frame)
            finally:
                self.run_pending()

    def _have_handlers_changed(self) -> bool:
        return [*map(_get_handler, _NUMBERS)] != self._handlers

    def _find_handlers(self) -> None:
        handlers = [*map(_get_handler, _NUMBERS)]
        pairs = zip(_NUMBERS, handlers, strict=True)
        stand_ins = [(number, _StandIn(each)) for number, each in pairs if callable(each)]
        self._handlers, self._stand_ins = handlers, stand_ins


deferral = Deferral()
