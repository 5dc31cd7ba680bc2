"""Brings a slot into a new instance: the shard's grant, the journal's replay, and its check."""

import logging

from envshard.core.history.journal import Run
from envshard.core.history.plans import Way
from envshard.core.history.rebuild import Reason, Rebuild
from envshard.core.shards.link import Link
from envshard.core.shards.versions import Versions
from envshard.core.slots import outcomes
from envshard.core.slots.instances import enter
from envshard.core.slots.slots import Slots
from envshard.core.slots.state import Claim, Nowhere, Placing, RemoteInstance, Replaying, Slot
from envshard.core.steps import notes
from envshard.core.steps.blocks import Request
from envshard.errors import EpisodeLost, as_text
from envshard.protocol import messages as m

log = logging.getLogger("envshard")


def on_opened(slots: Slots, versions: Versions, link: Link, reply: m.Opened) -> None:
    instance = slots.placement.instances.get(reply.slot)
    if not (instance and instance.link is link and instance.opening):
        return
    assert isinstance(instance.slot.state, Placing)
    claim = instance.slot.state.claim
    if not reply.granted:
        refused(slots, claim)
        return
    slots.warn(versions.adopt(link))
    instance.opening = None
    claim.unconfirmed -= 1
    if claim.unconfirmed:
        return
    for granted in claim.instances:
        slot, placing = granted.slot, granted.slot.state
        assert isinstance(placing, Placing)
        if placing.rebuild:
            replay(slots, slot, Replaying(granted, placing.rebuild, placing.former))
        else:
            _settle(slot, granted)
            slots.arrived.append(slot)


def become_copy(slots: Slots, slot: Slot) -> None:
    """For a slot that has had no request, and has just been given another slot's journal."""
    if isinstance(instance := slot.state, RemoteInstance):
        replay(slots, slot, Replaying(instance, Rebuild(Reason.FORK, slot.journal), None))
    else:
        slots.instances.evict(slot)
        slots.place(slot, Reason.FORK)


def adopt(slots: Slots, slot: Slot, link: Link, found: m.Found, repeats: bool) -> None:
    """For a new slot, whose env is the one that the shard has kept for another client."""
    _settle(slot, slots.placement.adopt(slot, link, found, repeats))


def refused(slots: Slots, claim: Claim) -> None:
    if not claim.optional:
        slots.placement.retry(claim)
        return
    for slot in slots.placement.cancel(claim):
        assert isinstance(slot.state, Placing) and slot.state.former
        enter(slot, slot.state.former)
        slots.proceed(slot)


def replay(slots: Slots, slot: Slot, state: Replaying) -> None:
    instance, rebuild = state.instance, state.rebuild
    instance.is_loaded = rebuild.plan.way is Way.SNAPSHOT
    if item := rebuild.next_request():
        enter(slot, state)
        if isinstance(item.entries[0], m.LoadSnapshot) and instance.link.snapshots == "never":
            problem = f"{instance.link.name} has no snapshots on"
            replay_failed(slots, slot, state, problem)
        else:
            slots.instances.send(Request(item), instance)
        return
    if state.former:
        slots.instances.close(state.former, disowns=True)
    if rebuild.plan.way is Way.BARE and (calls := sorted(rebuild.failed_calls)):
        slots.warn(
            f"{slot} was rebuilt without its calls of {calls} in earlier episodes, which now "
            "raise; put them in `read_only` if they change nothing"
        )
    is_fresh = rebuild.reason is Reason.FRESH
    if is_fresh and rebuild.plan.way is Way.BARE and slot.journal.lacks_calls:
        slots.warn(f"the fresh env of {slot} has had only the last call of each of its methods")
    if rebuild.problems and rebuild.plan.way is not Way.SNAPSHOT and slot.journal.marks:
        slot.journal.forget_snapshots()
    if rebuild.plan.restarts:
        why = "; ".join(rebuild.problems) or "its journal was too long to keep"
        slots.warn(f"{slot} was rebuilt, but any state that outlives a reset starts again: {why}")
    if rebuild.reason in (Reason.RECOVERY, Reason.MOVE):
        if rebuild.reason is Reason.RECOVERY:
            slots.stats.replayed += 1
        else:
            slots.stats.moved += 1
        message = "%s was %s from %s to %s: %d journal entries checked"
        names = slot.shard_name, instance.link.name
        log.info(message, slot, rebuild.reason.value, *names, rebuild.entries)
    instance.blobs = rebuild.blobs
    _settle(slot, instance)
    slots.proceed(slot)


def _settle(slot: Slot, instance: RemoteInstance) -> None:
    enter(slot, instance)
    slot.shard_name = instance.link.name
    if slot.kept:
        instance.link.outbox.append(slot.kept.whole(instance.number))
    if slot.owner.capture:
        slot.owner.capture.note(slot.index, notes.Placed(instance.link.name, instance.link.code))


def replay_failed(slots: Slots, slot: Slot, state: Replaying, problem: str) -> None:
    """The next plan, if there is one, is tried on a new instance."""
    rebuild, former = state.rebuild, state.former
    if not rebuild.try_another_way(problem):
        rebuild_failed(slots, slot, state, "; then ".join(dict.fromkeys(rebuild.problems)))
        return
    slots.instances.close(state.instance, disowns=former is not None)
    slots.place_again(slot, rebuild, former, state.instance.link)


def rebuild_failed(slots: Slots, slot: Slot, state: Replaying, problem: str) -> None:
    slots.instances.close(state.instance, disowns=state.former is not None)
    enter(slot, state.former or Nowhere.UNPLACED)
    reason = state.rebuild.reason
    if slot.journal.runs:
        problem += slot.journal.why_no_snapshot
    if reason is Reason.MOVE and slot.journal.runs:
        slot.stays, slot.pinned = True, not state.rebuild.has_held_back
        log.warning("%s stays on %s: %s", slot, slot.shard_name, as_text(problem, one_line=True))
    elif reason is Reason.RECOVERY:
        slots.lose(slot, f"{slot.shard_name} lost its env, and {problem}")
    elif reason.is_copy:
        what = "fork" if reason is Reason.FORK else f"restored {slot}"
        error = EpisodeLost(f"the {what} is not exact: {problem}", **outcomes.evidence(slot))
        slot.journal.forget_episodes()
        outcomes.answer(slot, error)
    else:
        slots.warn(f"the fresh env of {slot} lacks its earlier set_attr and call: {problem}")
        slot.journal.prologue, slot.journal.lacks_calls, slot.journal.lasting = Run(), False, []
    slot.crashes = None
    slots.proceed(slot)
