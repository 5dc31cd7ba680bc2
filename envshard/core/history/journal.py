"""A slot's history: enough to rebuild its env from a fresh one, and to check the result.

*Lasting state* is what an env keeps across resets, and a *note* is a shard's record of that state
at a reset. A journal holds the slot's last episodes, back to a reset with a note, and its last
snapshots with all that came after them.

Steps are not added one by one. They collect in the `Log` of the slot's owner, which moves them here
as columns before anything reads a journal.
"""

import copy
import sys
from enum import Enum, auto
from itertools import pairwise
from typing import Any

import msgspec
from msgspec.structs import replace

from envshard.core.history import blobs, earlier_calls
from envshard.formats import columns, values
from envshard.formats.descriptions import SnapshotMode
from envshard.formats.entries import FAILED_MOVE, PLAIN_RESET, Call, Reset
from envshard.protocol import messages as m

MAX_ENTRIES = 100_000
MAX_BYTES = 64 * 2**20
MAX_RUNS = 4  # The most episodes that are replayed only as a check.


class StoredSnapshot(msgspec.Struct):
    """A `Snapshot` whose blobs are in the pool's store."""

    data: bytes
    count: int
    problem: str | None
    roots: blobs.Roots
    mode: SnapshotMode
    is_doubtful: bool = False


Entry = Reset | Call | columns.Column
"""A column holds the actions of consecutive steps."""


class Keep(Enum):
    """Which earlier episodes are replayed too, to show or to rebuild what outlives a reset."""

    NONE = auto()
    LAST = auto()
    SINCE_SEEDED = auto()  # A native vector env may have generators that no starting state holds.


class Run(msgspec.Struct, gc=False):
    """One episode: its reset, then its actions and calls, and the checksum of all its results."""

    entries: list[Any] = []  # Each is an `Entry`. A replay's may begin with `SnapshotPiece`s.
    checksum: int | None = None
    count: int = 0  # The number of resets, steps and calls, including the `omitted` ones.
    size: int = 0
    since: int = 0  # Its steps are at the log's positions from `since` to before `until`.
    until: int = sys.maxsize
    finished: bool = False
    has_calls: bool = False
    is_prologue: bool = False
    omitted: int = 0  # How many entries after the reset are left out, as a snapshot covers them.
    # For a run that joins several short episodes: the number of steps before each later reset.
    restarts: list[int] | None = None

    @property
    def is_noted(self) -> bool:
        return self.entries[0].note is not None

    def expanded(self) -> "Run":
        """This run, with a reset entry for each of its `restarts`."""
        if not self.restarts:
            return self
        first, steps = self.entries
        entries = [first]
        for start, stop in pairwise([0, *self.restarts, columns.length(steps)]):
            if start < stop:
                entries.append(columns.take(steps, slice(start, stop)))
            entries.append(PLAIN_RESET)
        return replace(self, entries=entries[:-1], restarts=None)

    def add(self, entry: Entry) -> None:
        self.entries.append(entry)
        if isinstance(entry, Call):
            self.has_calls = True
        self.count += 1 if isinstance(entry, Reset | Call) else columns.length(entry)
        self.size += size_of(entry)

    def after(self, count: int) -> list[Entry]:
        """The entries that follow the first `count` resets, steps and calls."""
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
        "is_doubtful",
        "lacks_calls",
        "lacks_episodes",
        "lasting",
        "marks",
        "mode",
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
        self.unsaved: str | None = None  # Why the last snapshot failed.
        # After a snapshot, the journal may no longer hold all that a replay needs.
        self.needs_snapshot = False
        self.mode: SnapshotMode = "never"  # The mode of the shard that last tried a snapshot.
        self.is_doubtful = False  # The snapshots may lack state, so a replay is tried first.
        self.lasting: list[Run] = []  # Runs that give a fresh env the lasting state after a loss.
        self.lacks_episodes = self.lacks_calls = False  # Whether earlier ones were discarded.

    @property
    def gap(self) -> str | None:
        """Why the env cannot be rebuilt from this journal, or None if it can."""
        if self.mode != "auto" and self.unsaved:
            return f"its last snapshot failed: {self.unsaved}"
        if self.mode != "auto" and self.needs_snapshot and not self.marks:
            return "its journal had been dropped, and no snapshot has come since"
        if self.dropped or not (self.marks or self.can_replay):
            return f"its journal had been dropped{self.why_no_snapshot}"
        return None

    @property
    def why_no_snapshot(self) -> str:
        """A clause to append to an error that a snapshot would have prevented."""
        if self.mode == "never":
            return ' (it is served with snapshots="never")'
        return f", and it has no snapshot: {self.unsaved}" if self.unsaved else ""

    @property
    def can_replay(self) -> bool:
        """Whether the journal has every entry since a reset, and the calls before that reset."""
        needed = self.runs[self._first_for_replay() :]
        return self.prologue is not None and not any(run.omitted for run in needed)

    @property
    def has_begun(self) -> bool:
        return bool(self.runs) or self.dropped

    @property
    def is_at_snapshot(self) -> bool:
        """Whether nothing has happened since its newest snapshot."""
        marks, runs = self.marks, self.runs
        return bool(marks) and marks[-1].run is runs[-1] and marks[-1].count == runs[-1].count

    def begin(self, reset: Reset, start: bytes, checksum: int, until: int, since: int) -> None:
        """In the log, the last episode ends before `until`; this one starts at `since`."""
        if self._keep is Keep.SINCE_SEEDED and self.dropped and reset.seed == values.NONE:
            return
        if reset.note:
            if self.mode == "never":
                self.mode = "auto"
            if self.unsaved:  # The snapshots before the failed one are older than the note.
                self.marks = ()
        runs, self.dropped = self.runs, False
        if runs:
            runs[-1].until = until
        entry = replace(reset, start=start)
        runs.append(Run([entry], checksum, 1, size_of(entry), since))
        if len(runs) > 1:
            self._drop_if_due()

    def finish(self) -> None:
        if self.runs:
            self.runs[-1].finished = True

    def add_call(self, call: Call) -> None:
        if self.runs:
            self.runs[-1].add(call)
        elif self.prologue is not None and call.name != FAILED_MOVE:
            self.prologue.add(call := replace(call, result=None))
            self._add_to_lasting([call])

    def add_snapshot(self, snapshot: StoredSnapshot, since: int, stands_alone: bool) -> None:
        """Keeps the previous snapshot too, unless this one `stands_alone`. A snapshot is checked
        by replaying the steps after it, and the newest may have none yet."""
        self.mode = snapshot.mode
        if snapshot.problem:
            self.unsaved = snapshot.problem
            if self.mode != "auto":  # With "auto", an earlier snapshot can still be used.
                self.marks = ()
            return
        if self.dropped:  # The snapshot replaces the dropped steps, so recovery works again.
            count = snapshot.count
            self.runs = [Run([PLAIN_RESET], None, count, 0, since, omitted=count - 1)]
        if self.runs:
            mark = Mark(snapshot.data, self.runs[-1], snapshot.count, snapshot.roots)
            self.marks = (mark,) if stands_alone else (*self.marks[-1:], mark)
            self.dropped, self.unsaved = False, None
            self.needs_snapshot = True
            self.is_doubtful |= snapshot.is_doubtful
            self._drop_needless()

    def trim(self) -> bool:
        """Call after adding steps or a call. Returns whether the journal had to be dropped."""
        self._drop_if_due()
        if not self._is_over_limit():
            return False
        if self.marks and self.unsaved and self.marks[-1].run is not self.runs[-1]:
            self.marks = ()
        if self.marks:
            self._retire_first(self.position_of(self.marks[0]))
        if self.marks and self._is_over_limit():
            self._omit_before(self.marks[0])
        if len(self.marks) > 1 and self._is_over_limit():
            self.marks = self.marks[1:]
            return self.trim()
        # Earlier episodes serve only as a check, so they are dropped before the current one.
        if self._keep is Keep.LAST and not self.marks:
            while len(self.runs) > 1 and self._is_over_limit():
                self._retire_first(1)
        if not self._is_over_limit():
            return False
        self.retire_all()
        self.dropped = True
        if self._is_over_limit():
            self.prologue = None
        return True

    def forget_episodes(self) -> None:
        """Keep only what a fresh env gets after a loss: the prologue, and the lasting state."""
        noted = [at for at, run in enumerate(self.runs) if run.is_noted and not run.omitted]
        lasting = _without_episode(self.runs[noted[-1] :]) if noted else None
        self.retire_all()
        self.lasting = lasting or self.lasting
        self.unsaved, self.needs_snapshot, self.lacks_episodes = None, False, False

    def forget_snapshots(self) -> None:
        """Call once the env has been rebuilt without the snapshots."""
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

    def for_replay(self, with_notes: bool) -> "Journal":
        """A copy that holds only the episodes which a replay without a snapshot needs."""
        twin = self.copy(0)
        twin.marks = ()
        twin._retire_first(self._first_for_replay() if with_notes else self._first_to_check())
        return twin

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

    def _drop_if_due(self) -> None:
        """In a long journal that begins with a note, no episode can go until a later note or
        snapshot comes, so the search is skipped."""
        latest = self.runs[-MAX_RUNS - 2 :]
        is_held = len(self.runs) > len(latest) and self.runs[0].is_noted
        if not is_held or any(run.is_noted for run in latest):
            self._drop_needless()

    def _drop_needless(self) -> None:
        first = self._first_for_replay()
        if self.marks and self.mode != "auto" and not self.runs[first].is_noted:
            first = len(self.runs)
        self._retire_first(min(first, self.position_of(self.marks[0])) if self.marks else first)

    def _first_for_replay(self) -> int:
        """The position of the last episode that has a note and leaves enough episodes to check."""
        first = self._first_to_check()
        if self.mode == "never" or not self.runs:
            return first
        return next((at for at in range(first, -1, -1) if self.runs[at].is_noted), first)

    def _first_to_check(self) -> int:
        """State that outlives a reset seldom shows in a short episode. So the check also covers the
        last finished episode, or else the last one that had steps."""
        runs, last = self.runs, max(0, len(self.runs) - 1)
        if self._keep is Keep.NONE:
            return last
        if self._keep is Keep.SINCE_SEEDED:
            seeded = (at for at in range(last, 0, -1) if runs[at].entries[0].seed != values.NONE)
            return next(seeded, 0)
        first = max(0, len(runs) - MAX_RUNS)
        while first < last - 1:
            older, newer = runs[first], runs[first + 1]
            if not newer.finished and (older.finished or newer.count == 1):
                break
            first += 1
        return first

    def _retire_first(self, count: int) -> None:
        for run in self.runs[:count]:
            self._retire(run)
        del self.runs[:count]

    def _omit_before(self, mark: Mark) -> None:
        run, kept = mark.run, mark.run.after(mark.count)
        self._retire(replace(run, entries=run.entries[: len(run.entries) - len(kept)]))
        run.entries, run.omitted = [run.entries[0], *kept], mark.count - 1
        run.size = sum(map(size_of, run.entries))

    def _retire(self, run: Run) -> None:
        prologue, self.lacks_episodes = self.prologue, True
        if run.is_noted and not run.omitted:
            self.lasting = [Run(run.entries[:1], None, 1)]
        if prologue is None or not run.has_calls:
            return
        earlier = prologue.entries
        calls = [replace(each, result=None) for each in run.entries if type(each) is Call]
        self._add_to_lasting(calls)
        earlier_calls.extend(earlier, replace(run.entries[0], note=None), calls)
        is_long = earlier_calls.are_too_many(earlier) or len(earlier) > MAX_ENTRIES // 4
        is_too_long = len(earlier) > MAX_ENTRIES // 4 or prologue.size > MAX_BYTES // 4
        if (is_long and self.needs_snapshot) or (is_too_long and self.lasting):
            earlier, self.lacks_calls = earlier_calls.last_of_each(earlier), True
        self.prologue = Run(earlier, None, len(earlier), sum(map(size_of, earlier)))

    def _add_to_lasting(self, calls: list[Call]) -> None:
        """Applying the note would undo these calls, so they are made again after it."""
        if self.lasting:
            *earlier, last = self.lasting
            reset, *made = last.entries
            made += filter(earlier_calls.lasts, calls)
            if earlier_calls.are_too_many(made):
                made = earlier_calls.last_of_each(made)
            self.lasting = [*earlier, Run([reset, *made], None, 1 + len(made))]

    def _is_over_limit(self) -> bool:
        count = size = 0
        for run in (self.prologue, *self.runs) if self.prologue else self.runs:
            count, size = count + run.count - run.omitted, size + run.size
        return count > MAX_ENTRIES or size > MAX_BYTES


def _without_episode(runs: list[Run]) -> list[Run]:
    """The runs without checksums, and the last one cut down to its reset and its lasting calls."""
    *earlier, last = runs
    if any(run.omitted for run in runs):
        return []
    calls = [each for each in last.entries if type(each) is Call and earlier_calls.lasts(each)]
    entries = [last.entries[0], *(replace(call, result=None) for call in calls)]
    whole = [replace(run.expanded(), checksum=None) for run in earlier]
    return [*whole, Run(entries, None, len(entries))]


def size_of(entry: Entry | m.LoadSnapshot) -> int:
    if isinstance(entry, Reset | Call):
        return earlier_calls.size_of(entry)
    return len(entry.data) if isinstance(entry, m.LoadSnapshot) else columns.size(entry)
