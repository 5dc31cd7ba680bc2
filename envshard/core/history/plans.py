"""The ways in which a copy of an env can be made from its journal, the best first.

Recoveries, moves, forks and restores all use these plans. If a plan fails its check, the next is
tried on a new instance.
"""

from collections.abc import Iterator
from enum import Enum, auto
from itertools import islice
from typing import Any, NamedTuple

from msgspec.structs import replace

from envshard.core.history import blobs, earlier_calls
from envshard.core.history.blobs import Blob
from envshard.core.history.journal import Journal, Mark, Run
from envshard.formats import values
from envshard.formats.entries import Call, Reset

_PIECE_BYTES = 2**23


class SnapshotPiece(NamedTuple):
    """One `LoadSnapshot`, whose blobs are not read until it is sent."""

    snapshot: bytes
    blobs: list[Blob]


class Way(Enum):
    SNAPSHOT = auto()
    NOTE = auto()  # A replay from a reset whose note gives the lasting state.
    BARE = auto()  # A replay of the last episodes on a new instance.


class Plan(NamedTuple):
    way: Way
    runs: list[Run]
    restarts: bool = False  # Whether any state that outlives a reset would start again.
    is_strict: bool = False  # Whether everything that the noted reset makes must match the note.


def plans_for(journal: Journal) -> Iterator[Plan]:
    """Each plan is computed when it is needed. The journal must not change meanwhile."""
    if not journal.runs:
        yield from _fresh(journal)
        return
    marks, is_auto = journal.marks, journal.mode == "auto"
    # A replay could leave a sandbox with other files, and no checksum would show it.
    has_files = bool(marks and marks[-1].roots) and is_auto
    may_replay = not marks or (journal.mode != "step" and journal.can_replay and not has_files)
    if marks and may_replay and journal.is_doubtful:
        # A replay may draw other hidden state than the snapshot holds, and no result need show it.
        # So only a strict replay may come before the snapshot.
        noted = (plan for plan in _replays(journal) if plan.way is Way.NOTE)
        yield from (plan._replace(is_strict=True) for plan in islice(noted, 1))
    replays = _replays(journal) if may_replay else iter(())
    if marks:
        # Only later steps can check a snapshot. If the newest has none, the older one is checked.
        is_unchecked = len(marks) > 1 and journal.is_at_snapshot
        newest = _from(journal, marks[-1])
        older = _from(journal, marks[0]) if is_unchecked else []
        yield Plan(Way.SNAPSHOT, older + newest if is_auto else older or newest)
        if is_unchecked and is_auto:
            yield from replays
            yield Plan(Way.SNAPSHOT, newest)  # No replay agrees, so the env is not deterministic.
    yield from replays


def _from(journal: Journal, mark: Mark) -> list[Run]:
    *first, last = blobs.in_pieces(mark.roots, _PIECE_BYTES)
    loads = [*(SnapshotPiece(b"", piece) for piece in first), SnapshotPiece(mark.snapshot, last)]
    entries = [*loads, *mark.run.after(mark.count)]
    loaded = Run(entries, mark.run.checksum, len(loads) + mark.run.count - mark.count)
    return [loaded, *map(without_note, journal.runs[journal.position_of(mark) + 1 :])]


def _replays(journal: Journal) -> Iterator[Plan]:
    noted = journal.for_replay(with_notes=True)
    first, *later = noted.runs
    if first.is_noted:
        yield Plan(Way.NOTE, [*_before_a_note(noted), first.expanded(), *map(without_note, later)])
    bare = journal.for_replay(with_notes=False)
    if not (journal.marks and bare.lacks_calls):
        runs = [*_prologue(bare), *map(without_note, bare.runs)]
        yield Plan(Way.BARE, runs, bare.lacks_episodes and journal.mode != "never")


def _fresh(journal: Journal) -> Iterator[Plan]:
    """For a slot whose episode is lost, or that has had none."""
    calls, lasting = _before_a_note(journal), journal.lasting
    if lasting:
        yield Plan(Way.NOTE, [*calls, *lasting])
    if len(lasting) > 1:
        later = [entry for run in lasting for entry in run.entries if type(entry) is Call]
        entries = [lasting[0].entries[0], *filter(earlier_calls.lasts, later)]
        yield Plan(Way.NOTE, [*calls, Run(entries, None, len(entries))])
    yield Plan(Way.BARE, _prologue(journal), bool(lasting))


def _prologue(journal: Journal) -> list[Run]:
    prologue = journal.prologue
    return [replace(prologue, is_prologue=True)] if prologue and prologue.entries else []


def _before_a_note(journal: Journal) -> list[Run]:
    """The prologue, with a seed for each reset, since an env may need one at its first reset. The
    note then replaces whatever that reset has drawn."""

    def seeded(entry: Any) -> Any:
        is_unseeded = isinstance(entry, Reset) and entry.seed == values.NONE
        return replace(entry, seed=values.encode(0), drawn=True) if is_unseeded else entry

    return [replace(run, entries=[*map(seeded, run.entries)]) for run in _prologue(journal)]


def without_note(run: Run) -> Run:
    run = run.expanded()
    first, *rest = run.entries
    return replace(run, entries=[replace(first, note=None), *rest])
