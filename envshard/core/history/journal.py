"""A slot's history: enough to rebuild its env from a fresh one, and to check the result.

A journal holds the slot's last episodes, or else a snapshot and all that came after it. Steps are
not added one by one. They collect in the `Log` of the slot's owner, which moves them here as
columns before anything reads a journal.
"""

import copy
import sys
from collections.abc import Iterator
from enum import Enum, auto
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import replace

from envshard.core.history import blobs, earlier_calls
from envshard.formats import columns, values
from envshard.formats.entries import FAILED_MOVE, PLAIN_RESET, Call, Reset
from envshard.protocol import messages as m

MAX_ENTRIES = 100_000
MAX_BYTES = 64 * 2**20
MAX_RUNS = 4  # Of a journal that keeps only the last episodes.

_PIECE_BYTES = 2**23


class SnapshotPiece(NamedTuple):
    """One `LoadSnapshot`, whose blobs are not read until it is sent."""

    snapshot: bytes
    blobs: list[blobs.Blob]


class Taken(NamedTuple):
    """A `Snapshot` whose blobs are in the pool's store."""

    data: bytes
    count: int  # type: ignore[assignment]
    problem: str | None
    roots: blobs.Roots


Entry = Reset | Call | columns.Column
"""A column holds the actions of consecutive steps."""


class Keep(Enum):
    """Which earlier episodes are replayed too, to show or to rebuild what outlives a reset."""

    NONE = auto()
    LAST = auto()
    SINCE_SEEDED = auto()  # A native vector env may have generators that no starting state holds.


class Run(msgspec.Struct, gc=False):
    """One episode: its reset, then its actions and calls, and the checksum of all its results."""

    entries: list[Any] = []  # Each an `Entry`. Those of a replay may begin with a `SnapshotPiece`.
    checksum: int | None = None
    count: int = 0  # Of resets, steps and calls, with those that are `omitted`.
    size: int = 0
    since: int = 0  # Its steps are at the log's positions from `since` to before `until`.
    until: int = sys.maxsize
    finished: bool = False
    has_calls: bool = False
    is_prologue: bool = False
    omitted: int = 0  # How many entries after the reset are left out, as a snapshot covers them.

    def add(self, entry: Entry) -> None:
        self.entries.append(entry)
        if isinstance(entry, Call):
            self.has_calls = True
        self.count += 1 if isinstance(entry, Reset | Call) else columns.length(entry)
        self.size += size_of(entry)

    def after(self, count: int) -> list[Entry]:
        """Its entries, without the first `count` resets, steps and calls."""
        found: list[Entry] = []
        left = self.count - count
        for entry in reversed(self.entries):
            if left <= 0:
                break
            length = 1 if isinstance(entry, Reset | Call) else columns.length(entry)
            if not isinstance(entry, Reset | Call) and length > left:
                entry = columns.take(entry, slice(length - left, length))
            found.append(entry)
            left -= length
        return found[::-1]


class Mark(msgspec.Struct, gc=False):
    """A snapshot, taken after the first `count` entries of a run."""

    snapshot: bytes
    run: Run
    count: int
    roots: blobs.Roots = ()


class Journal:
    """`runs[-1]` is the current episode. `prologue` is what outlives the episodes before `runs`."""

    __slots__ = (
        "_keep",
        "begun",
        "dropped",
        "is_periodic",
        "lacks_calls",
        "lacks_episodes",
        "marks",
        "needs_snapshot",
        "prologue",
        "runs",
        "unsaved",
    )

    def __init__(self, keep: Keep) -> None:
        self._keep = keep
        self.begun = 0  # How many episodes the slot has had.
        self.prologue: Run | None = Run()  # None once the prologue alone has passed the limit.
        self.runs: list[Run] = []
        self.marks: tuple[Mark, ...] = ()  # The newest snapshot is last. One older may be kept.
        self.dropped = False
        self.unsaved: str | None = None  # Why its last snapshot failed.
        self.needs_snapshot = False  # It has had one, and so has not kept all that a replay needs.
        self.is_periodic = False  # Its snapshots are, so its steps may be run again.
        self.lacks_episodes = self.lacks_calls = False  # Earlier ones, which it no longer holds.

    @property
    def gap(self) -> str | None:
        """Why the env cannot be rebuilt from this journal, or None if it can."""
        if self.unsaved:
            return f"its last snapshot failed: {self.unsaved}"
        if self.needs_snapshot and not self.marks:
            return "its journal had been dropped, and no snapshot has come since"
        if self.dropped or (self.prologue is None and not self.marks):
            return 'its journal had been dropped (snapshots="periodic" would keep it short)'
        return None

    @property
    def has_begun(self) -> bool:
        return bool(self.runs) or self.dropped

    @property
    def keeps_few_episodes(self) -> bool:
        return self._keep is not Keep.SINCE_SEEDED and not self.marks

    @property
    def is_at_snapshot(self) -> bool:
        """Whether nothing has happened since its newest snapshot."""
        marks, runs = self.marks, self.runs
        return bool(marks) and marks[-1].run is runs[-1] and marks[-1].count == runs[-1].count

    def begin(self, reset: Reset, start: bytes, checksum: int, until: int, since: int) -> None:
        """In the log, the last episode ends before `until`; this one starts at `since`."""
        if self._keep is Keep.SINCE_SEEDED and not self.marks:
            if reset.seed != values.NONE:
                self.retire_all()
            elif self.dropped:
                return
        runs, self.dropped = self.runs, False
        if runs:
            runs[-1].until = until
        entry = replace(reset, start=start)
        runs.append(Run([entry], checksum, 1, len(reset.options) + len(start), since))
        if len(runs) > 1:
            self._drop_needless()

    def finish(self) -> None:
        if self.runs:
            self.runs[-1].finished = True

    def add_call(self, call: Call) -> None:
        if self.runs:
            self.runs[-1].add(call)
        elif self.prologue is not None and call.name != FAILED_MOVE:
            self.prologue.add(call)

    def add_snapshot(self, snapshot: Taken, since: int, stands_alone: bool) -> None:
        """Keeps the previous snapshot too, unless this one `stands_alone`. A snapshot is checked
        by replaying the steps after it, and the newest may have none yet."""
        if snapshot.problem:
            self.marks, self.unsaved = (), snapshot.problem
            return
        if self.dropped:  # The snapshot replaces the dropped steps, so recovery works again.
            count = snapshot.count
            self.runs = [Run([PLAIN_RESET], None, count, 0, since, omitted=count - 1)]
        if self.runs:
            mark = Mark(snapshot.data, self.runs[-1], snapshot.count, snapshot.roots)
            self.marks = (mark,) if stands_alone else (*self.marks[-1:], mark)
            self.dropped, self.unsaved = False, None
            self.needs_snapshot, self.is_periodic = True, not stands_alone
            self._drop_needless()

    def trim(self) -> bool:
        """Call after adding steps or a call. Returns whether the journal had to be dropped."""
        self._drop_needless()
        if self.marks and self._is_over_limit():
            self._omit_before(self.marks[0])
        if self.marks[1:] and self._is_over_limit():
            self.marks = self.marks[1:]
            return self.trim()
        # Earlier episodes serve only as a check, so they are dropped before the current one.
        while (
            self._keep is Keep.LAST and self.runs[1:] and not self.marks and self._is_over_limit()
        ):
            self._retire(self.runs.pop(0))
        if not self._is_over_limit():
            return False
        self.retire_all()
        self.dropped = True
        if self._is_over_limit():
            self.prologue = None
        return True

    def forget_episodes(self) -> None:
        """Keep only the prologue, which is replayed on a fresh env after a loss."""
        self.retire_all()
        self.unsaved, self.needs_snapshot, self.lacks_episodes = None, False, False

    def forget_snapshots(self) -> None:
        """Call once the env has been rebuilt without them."""
        self.marks, self.needs_snapshot = (), False

    def retire_all(self) -> None:
        for run in self.runs:
            self._retire(run)
        self.runs, self.marks, self.dropped = [], (), False

    def copy(self, since: int) -> "Journal":
        """The copy takes no step from the log before `since`."""
        twin = copy.copy(self)
        twin.prologue = self.prologue and replace(self.prologue, entries=[*self.prologue.entries])
        runs = {id(run): replace(run, entries=[*run.entries], since=since) for run in self.runs}
        twin.runs = [*runs.values()]
        twin.marks = tuple(replace(mark, run=runs[id(mark.run)]) for mark in self.marks)
        return twin

    def replay(self) -> Iterator[Run]:
        """What every copy is made from: that of a recovery, a move, a fork or a checkpoint."""
        if not self.marks:
            yield from self._from_the_start()
            return
        mark = self.marks[0 if self.is_at_snapshot else -1]
        *first, last = blobs.in_pieces(mark.roots, _PIECE_BYTES)
        loads = [
            *(SnapshotPiece(b"", piece) for piece in first),
            SnapshotPiece(mark.snapshot, last),
        ]
        entries = [*loads, *mark.run.after(mark.count)]
        yield Run(entries, mark.run.checksum, len(loads) + mark.run.count - mark.count)
        yield from self.runs[self.position_of(mark) + 1 :]

    def replay_without_snapshot(self) -> Iterator[Run] | None:
        """None unless the journal reaches back to a reset, and its env is deterministic."""
        is_whole = self.prologue is not None and not self.lacks_calls
        if self.is_periodic and is_whole and not any(run.omitted for run in self.runs):
            return self._from_the_start()
        return None

    def position_of(self, mark: Mark) -> int:
        return next(at for at, run in enumerate(self.runs) if run is mark.run)

    def recipe(self) -> dict[str, Any]:
        """The current episode, as the fields of an error that reproduce it."""
        if not self.runs:
            return {"seed": None, "options": None, "actions": None if self.dropped else []}
        reset, *rest = self.runs[-1].entries
        assert isinstance(reset, Reset)
        steps = [entry for entry in rest if not isinstance(entry, Reset | Call)]
        actions = [action for column in steps for action in columns.decoded(column)]
        return {
            "seed": values.decode(reset.seed),
            "options": values.decode(reset.options),
            "actions": None if self.runs[-1].omitted else actions,
        }

    def _from_the_start(self) -> Iterator[Run]:
        if self.prologue and self.prologue.entries:
            yield replace(self.prologue, is_prologue=True)
        yield from self.runs

    def _drop_needless(self) -> None:
        while len(self.runs) > 1 and not self._needs_oldest():
            self._retire(self.runs.pop(0))

    def _needs_oldest(self) -> bool:
        """State that outlives a reset seldom shows in a short episode, so the last finished one is
        kept and checked too, or else the last that had steps."""
        runs = self.runs
        if self.marks:
            return runs[0] is self.marks[0].run
        if self._keep is not Keep.LAST:
            return self._keep is Keep.SINCE_SEEDED
        if len(runs) == 2:
            return True
        if len(runs) > MAX_RUNS or runs[1].finished:
            return False
        return runs[0].finished or runs[1].count == 1

    def _omit_before(self, mark: Mark) -> None:
        run, kept = mark.run, mark.run.after(mark.count)
        self._retire(replace(run, entries=run.entries[: len(run.entries) - len(kept)]))
        run.entries, run.omitted = [run.entries[0], *kept], mark.count - 1
        run.size = sum(map(size_of, run.entries))

    def _retire(self, run: Run) -> None:
        prologue, self.lacks_episodes = self.prologue, True
        if prologue is None or not run.has_calls:
            return
        earlier = prologue.entries
        earlier_calls.extend(earlier, run.entries[0], [e for e in run.entries if type(e) is Call])
        is_long = earlier_calls.are_too_many(earlier) or len(earlier) > MAX_ENTRIES // 4
        if is_long and self.needs_snapshot:  # Only a fresh env needs them then.
            earlier, self.lacks_calls = earlier_calls.last_of_each(earlier), True
        self.prologue = Run(earlier, None, len(earlier), sum(map(size_of, earlier)))

    def _is_over_limit(self) -> bool:
        count = size = 0
        for run in (self.prologue, *self.runs) if self.prologue else self.runs:
            count, size = count + run.count - run.omitted, size + run.size
        return count > MAX_ENTRIES or size > MAX_BYTES


def size_of(entry: Entry | m.LoadSnapshot) -> int:
    if isinstance(entry, Reset | Call):
        return earlier_calls.size_of(entry)
    return len(entry.data) if isinstance(entry, m.LoadSnapshot) else columns.size(entry)
