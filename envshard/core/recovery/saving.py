"""Writes slots' journals into a checkpoint, and reads them back."""

from collections.abc import Iterable, Sequence

from msgspec.structs import replace

from envshard.core.history import blobs
from envshard.core.history.journal import Journal, Mark, Run
from envshard.core.history.plans import without_note
from envshard.core.slots import outcomes
from envshard.core.slots.state import Slot
from envshard.core.steps import notes
from envshard.errors import NotSaved, ProtocolError
from envshard.formats import checkpoints as stored
from envshard.formats import spaces, values
from envshard.formats.checkpoints import as_stored
from envshard.formats.descriptions import Code, ServedEnv, SnapshotMode
from envshard.formats.entries import Actions, Call, Reset

_CALLS = {
    stored.Vector: "a vector; restore it with a blocking pool (envshard.connect or local)",
    stored.Env: "a single env; restore it with a blocking pool (envshard.connect or local)",
}


def save(
    slots: Sequence[Slot],
    owner: stored.Vector | stored.Env | stored.Episode,
    env: ServedEnv,
    code: Code,
) -> bytes:
    """No slot may have an unanswered request."""
    served = env.id, env.kwargs, env.spaces, bool(env.native_mode)
    saved = [*map(_store_slot, slots)]
    checkpoint = stored.Checkpoint(*served, code.package, saved, owner, fingerprint=code.whole)
    roots = (root for slot in slots for mark in slot.journal.marks for root in mark.roots)
    checkpoint.blobs = [blob.read() for blob in blobs.walk(roots)]
    return stored.encode(checkpoint)


def check_fits(checkpoint: stored.Checkpoint, env: ServedEnv, kinds: tuple[type, ...]) -> None:
    if not isinstance(checkpoint.owner, kinds):
        raise ValueError(f"the checkpoint is of {_CALLS[type(checkpoint.owner)]}")
    theirs, ours = values.decode(checkpoint.kwargs), values.decode(env.kwargs)
    if checkpoint.env != env.id:
        difference = f"it is of {checkpoint.env!r}, and the shards serve {env.id!r}"
    elif values.encode_sorted(theirs) not in map(values.encode_sorted, (ours, as_stored(ours))):
        difference = f"its kwargs are {theirs}, and the shards' are {ours}"
    elif not spaces.fits_stored(values.decode(checkpoint.spaces), values.decode(env.spaces)):
        difference = f"the shards serve {env.id!r} with other spaces"
    elif checkpoint.vectorized != bool(env.native_mode):
        difference = f"it was saved with vectorized={checkpoint.vectorized}"
    else:
        return
    raise ValueError(f"the checkpoint is of another env: {difference}")


def store_blobs(
    store: blobs.Store, given: list[bytes], slots: Iterable[stored.SavedSlot]
) -> dict[bytes, blobs.Blob]:
    """Returns the slots' roots, by their digests."""
    roots = [root for slot in slots for mark in slot.marks for root in mark.roots]
    try:
        return dict(zip(roots, store.add(given, roots), strict=True))
    except ProtocolError as error:
        raise ValueError(f"the checkpoint is malformed: {error}") from None


def fill(
    journal: Journal,
    saved: stored.SavedSlot,
    since: int,
    mode: SnapshotMode,
    roots: dict[bytes, blobs.Blob],
) -> None:
    """The journal takes no step from the log before `since`. `mode` is the pool's snapshot mode."""
    journal.prologue = _load_run(replace(saved.prologue, omitted=0), since)
    journal.needs_snapshot, journal.lacks_calls = bool(saved.marks), saved.prologue.omitted > 0
    was_periodic = mode != "step" if saved.is_periodic is None else saved.is_periodic
    journal.mode = saved.mode or (
        "never" if not saved.marks else "periodic" if was_periodic else "step"
    )
    journal.is_doubtful, journal.unsaved = saved.is_doubtful, saved.unsaved
    journal.lasting = [_load_run(run, since) for run in saved.lasting]
    journal.lacks_episodes = saved.lacks_episodes
    journal.begun = int(bool(saved.runs))
    journal.runs = [_load_run(run, since) for run in saved.runs]
    for run in journal.runs[:-1]:
        run.until = since
    journal.marks = tuple(
        Mark(k.snapshot, journal.runs[k.run], k.count, tuple(roots[each] for each in k.roots))
        for k in saved.marks
    )


def store_without_snapshots(slot: Slot) -> stored.SavedSlot:
    """For a client that will adopt the running env, and can ask it for a snapshot."""
    return _store_journal(slot, slot.journal, [])


def note_copy(slot: Slot, seen: tuple[bytes, bytes], parent: Slot | None = None) -> None:
    """Tells the recording where a copy begins. `seen` is its latest observation and info."""
    journal = slot.journal
    run = _store_run(without_note(journal.runs[-1])) if journal.runs else None
    earlier = journal.copy(0)
    earlier.runs, earlier.marks = earlier.runs[:-1], ()
    earlier.retire_all()
    prologue = _store_run(earlier.prologue or Run())
    note = notes.Continued(prologue, run, *seen, parent.index if parent else None)
    assert slot.owner.capture
    slot.owner.capture.note(slot.index, note)


def last_seen(checkpoint: stored.Checkpoint, at: int) -> tuple[bytes, bytes]:
    owner = checkpoint.owner
    if isinstance(owner, stored.Env):
        return b"", b""
    saved = owner.rows[at] if isinstance(owner, stored.Vector) else owner
    return saved.observation, saved.info


def _store_slot(slot: Slot) -> stored.SavedSlot:
    journal = slot.journal
    if slot.loss:
        raise slot.loss
    if journal.gap:
        raise NotSaved(
            f"{slot} cannot be saved: {journal.gap}",
            journal.unsaved or journal.gap,
            **outcomes.evidence(slot),
        )
    marks = [
        stored.Mark(k.snapshot, journal.position_of(k), k.count, [root.digest for root in k.roots])
        for k in journal.marks
    ]
    return _store_journal(slot, journal, marks)


def _store_journal(slot: Slot, journal: Journal, marks: list[stored.Mark]) -> stored.SavedSlot:
    prologue, *runs = map(_store_run, (journal.prologue or Run(), *journal.runs))
    prologue.omitted = int(journal.lacks_calls or journal.prologue is None)
    saved = stored.SavedSlot(slot.kwargs, slot.width, prologue, runs, marks, origin=slot.origin)
    saved.lacks_episodes, saved.mode = journal.lacks_episodes, journal.mode
    saved.is_doubtful, saved.unsaved = journal.is_doubtful, journal.unsaved
    saved.lasting = [] if runs else [*map(_store_run, journal.lasting)]
    return saved


def _store_run(run: Run) -> stored.Run:
    entries = [
        entry if isinstance(entry, Reset | Call) else Actions(entry)
        for entry in run.expanded().entries
    ]
    return stored.Run(entries, run.checksum, run.finished, run.omitted)


def _load_run(saved: stored.Run, since: int) -> Run:
    run = Run([], saved.checksum, saved.omitted, 0, since, omitted=saved.omitted)
    run.finished = saved.finished
    for entry in saved.entries:
        run.add(entry.column if isinstance(entry, Actions) else entry)
    return run
