"""What it takes to bring a fresh env to where a slot's env is, and to check that it got there.

Steps do not come here one by one. They wait in the `Log` of the slot's holder, which hands them
over in columns before anything reads a journal.
"""

import sys
from collections.abc import Iterator
from enum import Enum, auto
from typing import Any

import msgspec
from msgspec.structs import replace

from envshard.wire import columns, values
from envshard.wire import messages as m

MAX_ENTRIES = 100_000
MAX_BYTES = 64 * 2**20

_MAX_RUNS = 4

Entry = m.Reset | m.Call | columns.Column
"""A column holds the actions of consecutive steps."""


class Keep(Enum):
    """Which earlier episodes are replayed too, to show or to rebuild what outlives a reset."""

    NONE = auto()
    LAST = auto()
    SINCE_SEEDED = auto()  # A native vector env may have generators that no starting state holds.


class Run(msgspec.Struct, gc=False):
    """One episode: its reset, then its actions and calls, and the checksum of all its results."""

    entries: list[Entry] = []
    checksum: int | None = None
    count: int = 0
    size: int = 0
    since: int = 0  # Its steps are in the log's rounds from `since` to before `until`.
    until: int = sys.maxsize
    finished: bool = False
    has_calls: bool = False

    def add(self, entry: Entry, count: int, size: int) -> None:
        self.entries.append(entry)
        self.count += count
        self.size += size


class Journal:
    """`runs[-1]` is the current episode. `prologue` is what outlives the episodes before `runs`."""

    __slots__ = ("_keep", "dropped", "prologue", "runs")

    def __init__(self, keep: Keep) -> None:
        self._keep = keep
        self.prologue: Run | None = Run()  # None once it alone has passed the limit.
        self.runs: list[Run] = []
        self.dropped = False

    @property
    def is_whole(self) -> bool:
        return self.prologue is not None and not self.dropped

    @property
    def has_begun(self) -> bool:
        return bool(self.runs) or self.dropped

    def begin(self, reset: m.Reset, start: bytes, checksum: int, until: int, since: int) -> None:
        """In the log's rounds, the last episode ends before `until`; this one starts at `since`."""
        if self._keep is Keep.SINCE_SEEDED:
            if reset.seed != values.NONE:
                self.forget_episodes()
            elif self.dropped:
                return
        runs, self.dropped = self.runs, False
        if runs:
            runs[-1].until = until
        entry = m.Reset(0, 0, False, reset.seed, reset.options, reset.drawn, start)
        runs.append(Run([entry], checksum, 1, len(reset.options) + len(start), since))
        if len(runs) > 1:
            self._drop_needless()

    def finish(self) -> None:
        if self.runs:
            self.runs[-1].finished = True

    def add_call(self, call: m.Call) -> None:
        if self.prologue is not None:
            run = self.runs[-1] if self.runs else self.prologue
            run.add(call, 1, len(call.arguments))
            run.has_calls = True

    def trim(self) -> bool:
        """Call after adding steps or a call. Returns whether the journal had to be dropped."""
        self._drop_needless()
        # An earlier episode that serves only as a check gives way to the current one.
        while self._keep is Keep.LAST and len(self.runs) > 1 and self._is_over_limit():
            self._retire(self.runs.pop(0))
        if not self._is_over_limit():
            return False
        self.forget_episodes()
        self.dropped = True
        if self._is_over_limit():
            self.prologue = None
        return True

    def forget_episodes(self) -> None:
        """Keep only what a fresh env should be given."""
        for run in self.runs:
            self._retire(run)
        self.runs, self.dropped = [], False

    def copy(self, since: int) -> "Journal":
        """The copy takes no step from the log's rounds before `since`."""
        twin = Journal(self._keep)
        twin.runs = [replace(run, entries=list(run.entries), since=since) for run in self.runs]
        return twin

    def replay(self) -> Iterator[Run]:
        if self.prologue and self.prologue.entries:
            yield self.prologue
        yield from self.runs

    def recipe(self) -> dict[str, Any]:
        """The current episode, as the fields of an error that reproduce it."""
        if not self.runs:
            return {"seed": None, "options": None, "actions": None if self.dropped else []}
        reset, *rest = self.runs[-1].entries
        assert isinstance(reset, m.Reset)
        steps = [entry for entry in rest if not isinstance(entry, m.Item)]
        return {
            "seed": values.decode(reset.seed),
            "options": values.decode(reset.options),
            "actions": [action for column in steps for action in columns.decoded(column)],
        }

    def _drop_needless(self) -> None:
        while len(self.runs) > 1 and not self._needs_oldest():
            self._retire(self.runs.pop(0))

    def _needs_oldest(self) -> bool:
        """State that outlives a reset seldom shows in a short episode, so the last finished one is
        kept and checked too, or else the last that had steps."""
        runs = self.runs
        if self._keep is not Keep.LAST:
            return self._keep is Keep.SINCE_SEEDED
        if len(runs) == 2:
            return True
        if len(runs) > _MAX_RUNS or runs[1].finished:
            return False
        return runs[0].finished or runs[1].count == 1

    def _retire(self, run: Run) -> None:
        prologue = self.prologue
        if prologue is None or not run.has_calls:
            return
        # A method may need an env that has been reset, so the first reset before a call stays too.
        if m.Reset not in map(type, prologue.entries):
            prologue.add(run.entries[0], 1, 0)
        for entry in run.entries:
            if isinstance(entry, m.Call):
                prologue.add(entry, 1, len(entry.arguments))

    def _is_over_limit(self) -> bool:
        count = size = 0
        for run in self.replay():
            count, size = count + run.count, size + run.size
        return count > MAX_ENTRIES or size > MAX_BYTES
