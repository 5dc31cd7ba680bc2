"""Replays a journal on a new home, in chunks, and checks each episode as it ends."""

from collections import deque
from enum import Enum

from envshard.core.journal import Run
from envshard.core.slot import Home
from envshard.wire import messages as m

_FIRST_CHUNK = 64
_CHUNK_BYTES = 2**20


class Reason(Enum):
    FRESH = "made afresh"  # No episode is carried over, only `set_attr` and `call`.
    FORK = "forked"
    RECOVERY = "replayed"
    MOVE = "moved"


class Rebuild:
    def __init__(self, reason: Reason, runs: list[Run]) -> None:
        self.reason = reason
        self.home: Home | None = None
        self.entries = sum(len(run.entries) for run in runs)
        self._runs = deque(runs)
        self._done = 0
        self._chunk = _FIRST_CHUNK

    def next_request(self) -> m.Replay | None:
        """None when all has been replayed."""
        if not self._runs:
            return None
        entries: list[m.Entry] = []
        size = 0
        for entry in self._runs[0].entries[self._done : self._done + self._chunk]:
            size += _size(entry)
            if entries and size > _CHUNK_BYTES:
                break
            entries.append(entry)
        return m.Replay(0, 0, False, entries)

    def check(self, reply: m.SlotReply) -> str | None:
        """Take in the reply. Returns what went wrong, if anything."""
        if not isinstance(reply, m.Replayed):
            return f"its replay failed with {getattr(reply, 'message', reply)}"
        self._done += reply.count
        self._chunk = 2 * reply.count + 1  # The shard stops at the end of its turn.
        run = self._runs[0]
        if self._done >= len(run.entries):
            self._runs.popleft()
            self._done = 0
            if run.checksum is not None and run.checksum != reply.checksum:
                which = "previous" if self._runs else "current"
                return f"a replay of its {which} episode gave other results"
        return None


def _size(entry: m.Entry) -> int:
    if isinstance(entry, bytes):
        return len(entry)
    return len(entry.arguments if isinstance(entry, m.Call) else entry.options)
