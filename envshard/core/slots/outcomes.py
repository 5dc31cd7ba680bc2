"""Tells an owner how its requests ended. What follows an ending or a loss is decided here."""

from typing import Any

from envshard.core.slots.state import Kind, Slot
from envshard.core.steps import notes
from envshard.core.steps.blocks import Advance, Request, Rows
from envshard.errors import (
    EnvError,
    EpisodeLost,
    InvalidAction,
    ProtocolError,
    RemoteAttributeError,
)
from envshard.formats import columns, episode_id, values
from envshard.formats.columns import SCORE
from envshard.formats.entries import PLAIN_RESET, Reset
from envshard.protocol import messages as m
from envshard.protocol.frames import Frame


def deliver(rows: Rows, reply: Frame, restarts: bool) -> None:
    owner, awaits_restart = rows.owner, False
    if owner.autoreset and not owner.resets_next:
        restarted = {event.at for event in reply.events or () if event.final}
        for at, (_, terminated, truncated) in enumerate(SCORE.iter_unpack(reply.scores())):
            if (terminated or truncated) and at not in restarted:
                slot = rows.slots[at]
                awaits_restart = slot.index in owner.slots and _end_episode(slot)
    if restarts:
        owner.inbox.put_restart(rows, reply)
    elif awaits_restart:  # Only a request for one slot is ever sent without its `then_reset`.
        owner.inbox.put_ending(rows, reply)
    else:
        owner.inbox.put(rows, reply)


def answer(slot: Slot, outcome: m.SlotReply | Exception) -> None:
    """Ends the slot's request, if any. Results of steps and resets go through `deliver` instead."""
    request, slot.request, slot.crashes = slot.request, None, None
    if request is None:
        return
    if slot.owner.capture and isinstance(outcome, Exception) and type(request.item) is not m.Invoke:
        note_failure(slot, request, outcome)
    if request.answers is not None:
        request.answers[slot.index] = outcome
        return
    assert isinstance(outcome, Exception)
    if slot.owner.autoreset and not isinstance(outcome, InvalidAction):
        slot.owner.stopped.add(slot.index)
    slot.owner.inbox.fail(slot.index, outcome)


def note_failure(slot: Slot, request: Request | None, error: Exception) -> None:
    item = request.item if request else None
    cause = error.cause if isinstance(error, EpisodeLost) else None
    order = item.encoded() if isinstance(item, Advance) else getattr(item, "call", None)
    is_final = not isinstance(error, InvalidAction)
    traceback = getattr(error, "remote_traceback", "")
    note = notes.Failure(order, str(error), cause, is_final, traceback)
    assert slot.owner.capture
    slot.owner.capture.note(slot.index, note)


def report_loss(slot: Slot) -> None:
    """A loss is reported by the slot's next step or reset. A reset then runs on a fresh env."""
    owner, request, loss = slot.owner, slot.request, slot.loss
    if not (loss and request and isinstance(request.item, Advance)):
        return
    slot.loss = None
    if not owner.truncates:
        answer(slot, loss)
        return
    owner.inbox.note_loss(slot.index, loss)
    if not request.item.is_reset:
        slot.request = None
        owner.inbox.truncate(slot.index, restart_follows=_end_episode(slot))


def error_for(slot: Slot, failed: m.Failed) -> Exception:
    where = f"{slot} on {slot.shard_name}"
    if failed.kind == "request":
        return ProtocolError(f"{where}: {failed.message}")
    if failed.kind == "action":
        return InvalidAction(f"{where} refused the action: {failed.message}", failed.message)
    kind = RemoteAttributeError if failed.kind == "attribute" else EnvError
    message = f"{where}{':' if failed.kind == 'value' else ' raised'} {failed.message}"
    if slot.conversion and failed.kind == "raised":
        message += f" ({slot.conversion})"
    return kind(message, remote_traceback=failed.traceback, **evidence(slot))


def evidence(slot: Slot) -> dict[str, Any]:
    """The fields of an error about the slot's request, which must be for this slot alone."""
    fields, begun = slot.journal.recipe(), slot.journal.begun
    if slot.request and isinstance(item := slot.request.item, Advance):
        if isinstance(order := item.order, Reset):
            seed, options = values.decode(order.seed), values.decode(order.options)
            fields, begun = {"seed": seed, "options": options, "actions": []}, begun + 1
        elif fields["actions"] is not None:
            fields["actions"] += columns.decoded(order)
    env_id = slot.index if slot.owner.kind is Kind.VECTOR else None
    fields["episode_id"] = episode_id(slot.name, begun) if slot.name else None
    return {**fields, "env_id": env_id, "shard": slot.shard_name}


def what_is_asked(slot: Slot) -> str:
    item = slot.request and slot.request.item
    if isinstance(item, Advance):
        return "reset" if item.is_reset else "step"
    if isinstance(item, m.Save):
        return "snapshot"
    return "call" if isinstance(item, m.Invoke) else "constructor"


def _end_episode(slot: Slot) -> bool:
    """For an episode that ended with no reset. Returns whether its result must wait for a reset."""
    owner = slot.owner
    if owner.resets_at_once:
        slot.request = Request(Advance(PLAIN_RESET), restarts=True)
        return True
    if owner.resets_next:
        owner.ended.write(slot.index, 1, 1)
    elif owner.autoreset:
        owner.stopped.add(slot.index)
    return False
