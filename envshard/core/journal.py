"""What it takes to bring a fresh env to where a slot's env is, and to check that it got there."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from envshard.wire import messages as m
from envshard.wire import values

MAX_ENTRIES = 100_000
MAX_BYTES = 64 * 2**20

_MAX_RUNS = 4


@dataclass(slots=True)
class Run:
    """One episode: its reset, then its actions and calls, and the checksum of all its results."""

    entries: list[m.Entry] = field(default_factory=list)
    checksum: int | None = None
    size: int = 0
    finished: bool = False


class Journal:
    """`runs[-1]` is the current episode. `prologue` is what outlives the episodes before `runs`."""

    __slots__ = ("_keeps_last", "bytes_left", "dropped", "entries_left", "prologue", "run", "runs")

    def __init__(self, keeps_last: bool) -> None:
        self._keeps_last = keeps_last
        self.prologue: Run | None = Run()  # None once it alone has passed the limit.
        self.runs: list[Run] = []
        self.run = Run()  # Where entries go: the current episode, or a run that is not kept.
        self.dropped = False
        self._count_room()

    @property
    def is_whole(self) -> bool:
        return self.prologue is not None and not self.dropped

    @property
    def has_begun(self) -> bool:
        return bool(self.runs) or self.dropped

    def begin(self, reset: m.Reset, checksum: int) -> None:
        size = len(reset.options) + len(reset.start or b"")
        self.run = Run([reset], checksum, size)
        self.dropped = False
        runs = self.runs
        runs.append(self.run)
        while len(runs) > 1 and not self._needs_oldest():
            self._retire(runs.pop(0))
        self._count_room()

    def add_steps(self, actions: Sequence[bytes], checksum: int) -> bool:
        """Returns whether these entries made the journal overflow."""
        if self.dropped:
            return False
        run = self.run
        run.entries += actions
        run.checksum = checksum
        run.size += sum(map(len, actions))
        return (len(run.entries) > self.entries_left or run.size > self.bytes_left) and self._drop()

    def add_call(self, call: m.Call) -> bool:
        """Returns whether this entry made the journal overflow."""
        if self.prologue is None:
            return False
        self.run.entries.append(call)
        self.run.size += len(call.arguments)
        if not self.runs:
            self._retire(self.run)
            self.run = Run()
            self._count_room()
        over = len(self.run.entries) > self.entries_left or self.run.size > self.bytes_left
        return over and self._drop()

    def forget_episodes(self) -> None:
        """Keep only what a fresh env should be given."""
        for run in self.runs:
            self._retire(run)
        self.runs, self.run, self.dropped = [], Run(), False
        self._count_room()

    def copy(self) -> "Journal":
        twin = Journal(self._keeps_last)
        twin.runs = [replace(run, entries=list(run.entries)) for run in self.runs]
        twin.run = twin.runs[-1]
        return twin

    def replay(self) -> Iterator[Run]:
        if self.prologue and self.prologue.entries:
            yield self.prologue
        yield from self.runs

    def recipe(self) -> dict[str, Any]:
        """The current episode, as the fields of an error that reproduce it."""
        if not self.runs:
            return {"seed": None, "options": None, "actions": None if self.dropped else []}
        reset, *rest = self.run.entries
        assert isinstance(reset, m.Reset)
        return {
            "seed": values.decode(reset.seed),
            "options": values.decode(reset.options),
            "actions": [values.decode(entry) for entry in rest if isinstance(entry, bytes)],
        }

    def _needs_oldest(self) -> bool:
        """State that outlives a reset seldom shows in a short episode, so the last finished one is
        kept and checked too, or else the last that had steps."""
        oldest, following = self.runs[:2]
        if not self._keeps_last or len(self.runs) > _MAX_RUNS or following.finished:
            return False
        return oldest.finished or len(following.entries) == 1

    def _retire(self, run: Run) -> None:
        prologue = self.prologue
        if prologue is None or m.Call not in map(type, run.entries):
            return
        # A method may need an env that has been reset, so the first reset before a call stays too.
        first = run.entries[0]
        if isinstance(first, m.Reset) and m.Reset not in map(type, prologue.entries):
            prologue.entries.append(first)
        calls = [entry for entry in run.entries if isinstance(entry, m.Call)]
        prologue.entries += calls
        prologue.size += sum(len(call.arguments) for call in calls)

    def _count_room(self) -> None:
        """What the current run may hold, beside the rest."""
        self.entries_left, self.bytes_left = MAX_ENTRIES, MAX_BYTES
        for run in (self.prologue, *self.runs[:-1]):
            if run:
                self.entries_left -= len(run.entries)
                self.bytes_left -= run.size

    def _drop(self) -> bool:
        self.forget_episodes()
        self.dropped = True
        if self.entries_left < 0 or self.bytes_left < 0:
            self.prologue = None
        return True
