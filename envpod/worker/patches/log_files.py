"""Keeps the logs that an env holds open, such as a `Monitor`'s, whole and free of repeats.

A constructor empties its log, and a replay writes its lines again. So an instance that is a trial
or a copy opens each log at its end, and writes nothing to it until its own episodes begin.
"""

import builtins
import io
import os
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Any

_TEXT = "encoding", "errors", "newline"

_open, _lock = io.open, threading.Lock()
_holding: ContextVar["Logs | None"] = ContextVar("logs", default=None)
_constructors = 0  # How many are running under `holding`.


class _Log(io.FileIO):
    def __init__(self, path: Any, empties: bool) -> None:
        super().__init__(path, "a")
        self.held: bytearray | None = bytearray()  # While the constructor runs.
        self.is_muted, self._empties = False, empties

    def write(self, data: Any) -> int:
        if self.held is not None:
            self.held += data
        return len(data) if self.held is not None or self.is_muted else super().write(data)

    def close(self) -> None:
        # A file that the constructor closes is no log.
        if self.held is not None and not self.closed:
            held, self.held = self.held, None
            if self._empties:
                self.truncate(0)
            self.write(held)
        super().close()


class Logs:
    def __init__(self) -> None:
        self._files: list[tuple[Any, _Log]] = []

    @contextmanager
    def holding(self) -> Iterator[None]:
        """Wraps the constructor. The logs that it leaves open stay muted until `release`."""
        token = _holding.set(self)
        _count(1)
        try:
            yield
        finally:
            _count(-1)
            _holding.reset(token)
            self._files = [(text(), log) for text, log in self._files if not log.closed]
            for _, log in self._files:
                log.held, log.is_muted = None, True

    def release(self) -> None:
        while self._files:
            text, log = self._files.pop()
            with suppress(ValueError, AttributeError):  # The env has closed it.
                text.flush()
            log.is_muted = False

    def open(self, path: Any, mode: str, buffering: int, text: dict[str, Any]) -> Any:
        log = _Log(path, "w" in mode)
        file = io.TextIOWrapper(io.BufferedWriter(log), line_buffering=buffering == 1, **text)
        file.mode = mode  # type: ignore[misc]
        # A weak reference, since a file that the env drops must close at once.
        self._files.append((weakref.ref(file), log))
        return file


def _open_or_hold(file: Any, mode: str = "r", buffering: int = -1, *more: Any, **rest: Any) -> Any:
    logs, text = _holding.get(), dict(zip(_TEXT, more, strict=False)) | rest
    is_plain = len(more) <= len(_TEXT) and text.keys() <= {*_TEXT}
    is_log = is_plain and mode in ("w", "wt", "a", "at") and not isinstance(file, int)
    if logs and is_log and os.path.isfile(file) and os.path.getsize(file):
        return logs.open(file, mode, buffering, text)
    return _open(file, mode, buffering, *more, **rest)


def _count(step: int) -> None:
    global _constructors
    with _lock:
        _constructors += step
        builtins.open = io.open = _open_or_hold if _constructors else _open
