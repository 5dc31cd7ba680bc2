"""Tells a holder how its requests ended. Autoreset and loss are decided here, and nowhere else."""

from collections.abc import Callable
from typing import Any

from gymnasium.vector import AutoresetMode

from envshard.core.state import Holder, Kind, Request, Rows, Slot
from envshard.errors import EnvError, InvalidAction, ProtocolError, RemoteAttributeError
from envshard.wire import columns, values
from envshard.wire import messages as m

_NEXT_STEP, _SAME_STEP = AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP


def autoresets(holder: Holder, indices: list[int]) -> tuple[dict[int, m.Reset], bool]:
    """For a step of these slots: which are reset instead, and whether an ending resets at once."""
    if not holder.ended:
        return {}, holder.autoreset is _SAME_STEP
    return dict.fromkeys(holder.ended.intersection(indices), m.PLAIN_RESET), False


def deliver(
    request: Request, reply: m.Outcomes, on_snapshot: Callable[[Slot, m.Snapshot], None]
) -> list[Slot]:
    """Journal the results and hand them over. Returns the slots that are cheap to move now."""
    rows, item = request.rows, request.item
    assert isinstance(item, m.Advance)
    holder, log = rows.holder, rows.holder.log
    for slot in rows.slots:
        slot.request = None
    this_round = log.position
    is_full = item.actions is not None and log.append(rows.indices, item.actions, reply.checksums)
    movable, awaits_restart = [], False
    for event in reply.events:
        slot = rows.slots[event.at]
        if not (journal := log.journals.get(slot.index)):
            continue  # It was closed meanwhile.
        if event.ended:
            journal.finish()
        if event.start is not None:
            reset = item.resets.get(event.at)
            until = this_round if reset else log.position
            journal.begin(reset or m.PLAIN_RESET, event.start, event.checksum, until, log.position)
            holder.ended.discard(slot.index)
        elif event.ended:
            awaits_restart = _end_episode(slot)
        if event.snapshot:
            on_snapshot(slot, event.snapshot)
        if event.snapshot or event.start is not None:
            movable.append(slot)
    if is_full:
        log.cut()
    if request.restarts:
        holder.inbox.put_restart(rows, reply)
    elif awaits_restart:  # Only a request for one slot is ever sent without its `then_reset`.
        holder.inbox.put_ending(rows, reply)
    else:
        holder.inbox.put(rows, reply)
    return movable


def answer(slot: Slot, outcome: m.SlotReply | Exception) -> None:
    """End the slot's request, if it has one, with anything but the result of a step or a reset."""
    request, slot.request, slot.suspicion = slot.request, None, None
    if request is None:
        return
    if request.answers is not None:
        request.answers[slot.index] = outcome
        return
    assert isinstance(outcome, Exception)
    if slot.holder.autoreset and not isinstance(outcome, InvalidAction):
        slot.holder.stopped.add(slot.index)
    slot.holder.inbox.fail(slot.index, outcome)


def report_loss(slot: Slot) -> None:
    """A loss is reported by the slot's next step or reset. A reset then runs on a fresh env."""
    holder, request, loss = slot.holder, slot.request, slot.loss
    if not (loss and request and isinstance(request.item, m.Advance)):
        return
    slot.loss = None
    if not holder.truncates:
        answer(slot, loss)
        return
    holder.inbox.note_loss(slot.index, loss)
    if not request.item.resets:
        slot.request = None
        holder.inbox.truncate(slot.index, restart_follows=_end_episode(slot))


def error_for(slot: Slot, failed: m.Failed) -> Exception:
    where = f"{slot} on {slot.shard_name}"
    if failed.kind == "request":
        return ProtocolError(f"{where}: {failed.message}")
    if failed.kind == "action":
        return InvalidAction(f"{where} refused the action: {failed.message}", failed.message)
    kind = RemoteAttributeError if failed.kind == "attribute" else EnvError
    message = f"{where}{':' if failed.kind == 'value' else ' raised'} {failed.message}"
    return kind(message, remote_traceback=failed.traceback, **evidence(slot))


def evidence(slot: Slot) -> dict[str, Any]:
    """The fields of an error about the slot's request, which must be for this slot alone."""
    fields = slot.journal.recipe()
    if slot.request and isinstance(item := slot.request.item, m.Advance):
        if reset := item.resets.get(0):
            seed, options = values.decode(reset.seed), values.decode(reset.options)
            fields = {"seed": seed, "options": options, "actions": []}
        elif item.actions is not None and fields["actions"] is not None:
            fields["actions"] += columns.decoded(item.actions)
    env_id = slot.index if slot.holder.kind is Kind.VECTOR else None
    return {**fields, "env_id": env_id, "shard": slot.shard_name}


def what_is_asked(slot: Slot) -> str:
    item = slot.request and slot.request.item
    if isinstance(item, m.Advance):
        return "reset" if item.resets else "step"
    return "call" if isinstance(item, m.Call) else "constructor"


def _end_episode(slot: Slot) -> bool:
    """For an episode that ended with no reset. Returns whether its result waits for one."""
    holder = slot.holder
    if holder.autoreset is _SAME_STEP:
        item = m.Advance(0, b"", False, None, {0: m.PLAIN_RESET}, False)
        slot.request = Request(Rows([slot]), item, restarts=True)
        return True
    if holder.autoreset:
        (holder.ended if holder.autoreset is _NEXT_STEP else holder.stopped).add(slot.index)
    return False
