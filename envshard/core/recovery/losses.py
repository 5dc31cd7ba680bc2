"""What becomes of slots whose instances are gone: each is recovered, or its episode is lost."""

from collections.abc import Sequence
from dataclasses import replace

from envshard.core.recovery.arrivals import rebuild_failed, refused
from envshard.core.slots import blame, outcomes
from envshard.core.slots.instances import enter
from envshard.core.slots.slots import Slots, recovery_of
from envshard.core.slots.state import (
    Claim,
    Nowhere,
    Placing,
    RemoteInstance,
    Replaying,
    Saving,
    Slot,
)
from envshard.errors import Cause, EnvError
from envshard.protocol import messages as m


def on_instances_gone(
    slots: Slots,
    instances: Sequence[RemoteInstance],
    cause: str,
    culprit: int | None,
    were_closed: bool = False,
    kind: Cause = "shard",
) -> None:
    """`culprit` is the number of the instance whose call was running: 0 if none of these, None if
    unknown. `kind` says whether that call ended the worker, and how.

    `were_closed` says that the shard may have closed the envs, or still may. The snapshot of an env
    that is not replayable would then name resources that are gone.
    """
    in_flight = {instance: block for instance in instances if (block := instance.flight)}
    histories = blame.after_death(
        {instance.number: instance.slot.crashes for instance in in_flight},
        [instance.number for instance, block in in_flight.items() if block.is_running],
        culprit,
        any(instance.link.overlaps for instance in in_flight),
    )
    claims: dict[Claim, None] = {}
    for instance in instances:
        instance.slot.crashes = histories.get(instance.number, instance.slot.crashes)
        if instance.number == culprit and instance.slot.state is instance:
            _note_offence(instance.slot, kind, cause)
        if instance.number == culprit and kind == "crash":
            _doubt_snapshots(instance)
        slots.instances.close(instance)
        if isinstance(state := instance.slot.state, Placing) and state.former is not instance:
            claims[state.claim] = None
    for claim in claims:
        refused(slots, claim)
    for instance in instances:
        slot, state = instance.slot, instance.slot.state
        is_deadly = slot.crashes and slot.crashes.is_proven
        offence = f"ended a worker twice: {cause}" if is_deadly else None
        if isinstance(state, Replaying) and state.instance is instance:
            _lose_new_instance(slots, slot, state, offence)
        elif isinstance(state, Replaying) and state.former is instance:
            # The move continues as a recovery.
            state.former, state.rebuild.reason = None, recovery_of(slot)
        elif isinstance(state, Saving) and state.instance is instance:
            lose_instance(slots, slot, cause, None, is_untouched=not (were_closed or is_deadly))
        elif state is instance or (isinstance(state, Placing) and state.former is instance):
            lose_instance(slots, slot, cause, offence, not (were_closed or instance in in_flight))


def on_env_gone(slots: Slots, slot: Slot, failed: m.Failed) -> None:
    """The shard lives on, and has answered the slot's request by saying that its env is gone."""
    state, what = slot.state, f"{failed.message} on {slot.shard_name}"
    offence: str | None = what
    if failed.ending in ("retry", "before"):
        before = slot.crashes or blame.CrashHistory()
        if failed.ending == "retry":  # The env ended during this very request.
            slot.crashes = replace(before, strikes=before.strikes + 1)
        else:
            slot.crashes = replace(before, unexplained=before.unexplained + 1)
        offence = f"{what}, again" if slot.crashes.is_proven else None
    if isinstance(state, Replaying):
        slots.instances.close(state.instance, disowns=state.former is not None)
        _lose_new_instance(slots, slot, state, offence)
        return
    if isinstance(state, Saving):
        lose_instance(slots, slot, f"a snapshot {what}", None)
        return
    if failed.ending == "given up" and outcomes.what_is_asked(slot) == "call":
        slots.instances.evict(slot)
        slots.lose(slot, f"its call {what}", failed.cause)
        outcomes.answer(slot, slot.loss or EnvError(what))
        slots.proceed(slot)
        return
    told = f"{'something' if failed.ending == 'before' else 'a call'} {what}"
    _note_offence(slot, failed.cause, told)
    own = failed.cause if failed.ending in ("final", "given up") else None
    lose_instance(slots, slot, told, offence, failed.ending == "before", own)


def lose_instance(
    slots: Slots,
    slot: Slot,
    cause: str,
    offence: str | None,
    is_untouched: bool = False,
    own: Cause | None = None,
) -> None:
    """`offence` describes what the slot's own request did, if that request ended the instance, and
    `own` is the kind of that ending, if known. `is_untouched` says that no request can have reached
    the env since its last answer."""
    slots.instances.evict(slot)
    what, journal = outcomes.what_is_asked(slot), slot.journal
    if offence and not own:
        suspected = slot.crashes.cause if slot.crashes else "shard"
        own = "crash" if suspected == "shard" else suspected
    if offence and what != "step":
        error = EnvError(f"the {what} of {slot} {offence}", cause=own, **outcomes.evidence(slot))
        outcomes.answer(slot, error)
    needs_replay = journal.has_begun and not (is_untouched and journal.is_at_snapshot)
    if offence and what == "step":
        slots.lose(slot, f"its action {offence}", own)
    elif needs_replay and not slots.replayable:
        unsaved = f"; {journal.gap}" if journal.unsaved else ""
        slots.lose(slot, f"{cause}, and the env is not replayable{unsaved}", own)
    elif slot.pinned:
        slots.lose(slot, f"{cause}, and an earlier replay of it gave other results", own)
    elif journal.gap:
        slots.lose(slot, f"{cause}, and {journal.gap}", own)
    slots.proceed(slot)


def _doubt_snapshots(instance: RemoteInstance) -> None:
    """A copy that crashes may hold a pointer that was valid only in its original's process."""
    journal = instance.slot.journal
    journal.is_doubtful |= instance.is_loaded and journal.mode == "auto"


def _note_offence(slot: Slot, cause: Cause, offence: str) -> None:
    """Keeps the reason to report if the slot is lost before its request has been tried again."""
    if slot.crashes and cause != "shard":
        slot.crashes = replace(slot.crashes, cause=cause, offence=offence)


def _lose_new_instance(slots: Slots, slot: Slot, state: Replaying, offence: str | None) -> None:
    if offence:
        rebuild_failed(slots, slot, state, f"its replay {offence}")
        return
    enter(slot, state.former or Nowhere.UNPLACED)
    if state.rebuild.reason.is_copy:
        slots.place(slot, state.rebuild.reason)
    slots.proceed(slot)
