"""Puts the shard, the slot and the episode before each line that an env prints or logs."""

import sys
from collections.abc import Iterable
from typing import Any, TextIO

from envpod.worker.patches import global_random

_MAX_LINE, _MAX_UNFINISHED = 2**16, 1024


class _Labelled:
    """Writes a slot's line once it is whole, so that the lines of threads and tasks do not mix."""

    def __init__(self, name: str, shard: str) -> None:
        self._name, self._shard = name, shard
        self._stream: TextIO = getattr(sys, name)
        self._unfinished: dict[str, str] = {}

    def write(self, text: str) -> int:
        label = self._label()
        *lines, rest = (self._unfinished.pop(label, "") + text).split("\n")
        if len(rest) > _MAX_LINE or (rest and len(self._unfinished) >= _MAX_UNFINISHED):
            lines.append(rest)
        elif rest:
            self._unfinished[label] = rest
        if lines:
            self._stream.write("".join(f"{label} {line}\n" for line in lines))
            self._stream.flush()  # A fork of the trainer has the trainer's buffering.
        return len(text)

    def writelines(self, lines: Iterable[str]) -> None:
        self.write("".join(lines))

    def flush(self) -> None:
        if self._label() in self._unfinished:
            self.write("\n")
        self._stream.flush()

    def finish(self) -> None:
        self._stream.writelines(f"{label} {rest}\n" for label, rest in self._unfinished.items())
        self._stream.flush()

    def __reduce__(self) -> tuple[Any, ...]:
        """An env may hold `sys.stdout`. Its copy gets the stream of the shard that loads it."""
        return getattr, (sys, self._name)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def _label(self) -> str:
        if (running := global_random.running()).slot is None:
            return f"[{self._shard}]"
        label = f"[{self._shard} slot {running.slot}]"
        return f"{label} [{running.episode}]" if running.episode else label


_streams: list[_Labelled] = []


def install(shard: str) -> None:
    sys.stdout, sys.stderr = _streams[:] = _Labelled("stdout", shard), _Labelled("stderr", shard)


def finish() -> None:
    """Call before exiting, so that unfinished lines are written too."""
    sys.stdout.flush()
    for stream in _streams:
        stream.finish()
