"""Takes in what shards say of slots, other than plain results."""

from msgspec.structs import replace
from xxhash import xxh3_64_intdigest

from envshard.core.history.blobs import Store
from envshard.core.history.journal import StoredSnapshot
from envshard.core.recovery import arrivals, losses
from envshard.core.shards.link import Link
from envshard.core.shards.versions import Versions
from envshard.core.slots import outcomes
from envshard.core.slots.instances import enter
from envshard.core.slots.slots import Slots
from envshard.core.slots.state import Kind, RemoteInstance, Replaying, Saving, Slot
from envshard.core.steps import notes
from envshard.core.steps.blocks import Advance, Request, Rows
from envshard.errors import ProtocolError
from envshard.formats import values
from envshard.formats.entries import FAILED_MOVE, Call, failed_move
from envshard.protocol import messages as m
from envshard.protocol.frames import Frame


class Replies:
    def __init__(self, slots: Slots, versions: Versions, store: Store) -> None:
        self._store = store
        self._slots, self._versions, self._flights = slots, versions, slots.instances.flights

    def on_events(self, link: Link, rows: Rows, reply: Frame, restarts: bool) -> None:
        slots, first, owner = self._slots, rows.slots[0], rows.owner
        was_suspect, first.crashes = first.crashes, None  # A suspect is always alone in its block.
        saved, before = [], owner.log.position - reply.count
        for event in reply.events or ():
            position = before + event.at
            if event.note:
                owner.log.add_note(position, event.note)
            if event.snapshot and rows.indices[event.at] in owner.slots:
                self._add_snapshot(rows.slots[event.at], event.snapshot, position)
                saved.append(event.at)
        outcomes.deliver(rows, reply, restarts)
        if link.load.draining or first.request or was_suspect:
            slots.placement.is_due |= bool(slots.instances.next_waves)
            for slot in rows.slots:
                slots.proceed(slot)
        elif link.is_crowded:  # A slot is cheap to move just after a reset or a snapshot.
            for at in sorted({*saved, *reply.begun()}):
                slots.even_out(rows.slots[at])

    def on_reply(self, link: Link, reply: m.SlotReply) -> None:
        if not (block := self._flights.find(link, reply.seq)):
            return  # A repeat, or from a former instance.
        if isinstance(reply, m.Running):
            block.is_running = True
            return
        if block.frame.ops_at and not isinstance(reply, m.Failed):
            raise ProtocolError(f"the shard answered a step with {type(reply).__name__}")
        if rows := block.find([reply.slot]):
            self._slots.placement.is_due |= bool(self._slots.instances.next_waves)
            self._on_answer(block.slots[rows[0]], self._flights.take(block, rows[0]), reply)

    def _on_answer(self, slot: Slot, request: Request, reply: m.SlotReply) -> None:
        slots = self._slots
        if not isinstance(state := slot.state, Replaying | Saving):
            slot.request = request
        if isinstance(reply, m.Failed) and reply.kind == "timeout":
            losses.on_env_gone(slots, slot, reply)
        elif isinstance(state, Saving):
            self._on_saved(state.instance, reply)
        elif not isinstance(state, Replaying):
            self._answer_caller(slot, request, reply)
        elif problem := state.rebuild.check(reply):
            arrivals.replay_failed(slots, slot, state, problem)
        else:
            arrivals.replay(slots, slot, state)

    def _answer_caller(self, slot: Slot, request: Request, reply: m.SlotReply) -> None:
        if isinstance(reply, m.Returned | m.Failed) and (
            entry := _entry_for(slot, request.item, reply)
        ):
            slot.journal.add_call(entry)
            if slot.owner.capture and entry.name != FAILED_MOVE:
                slot.owner.capture.note(slot.index, _called(entry, reply))
            if reply.snapshot:
                self._add_snapshot(slot, reply.snapshot)
            slot.owner.log.trim(slot.index)
        elif isinstance(reply, m.Saved):
            self._add_snapshot(slot, reply.snapshot)
        outcomes.answer(slot, outcomes.error_for(slot, reply) if type(reply) is m.Failed else reply)
        self._slots.proceed(slot)

    def _on_saved(self, instance: RemoteInstance, reply: m.SlotReply) -> None:
        slot, problem = instance.slot, getattr(reply, "message", "the shard gave none")
        self._add_snapshot(slot, getattr(reply, "snapshot", None) or m.Snapshot(problem=problem))
        enter(slot, instance)
        if not instance.link.draining:
            self._slots.even_out(slot, is_saved=True)
        self._slots.proceed(slot, is_saved=True)

    def _add_snapshot(self, slot: Slot, sent: m.Snapshot, position: int | None = None) -> None:
        """`position` is that of the log's row with which the snapshot came, if any."""
        state, log = slot.state, slot.owner.log
        instance = state.instance if isinstance(state, Saving) else state
        assert isinstance(instance, RemoteInstance)
        if instance.link.snapshots == "never":  # Only other shards of the pool take snapshots.
            return
        self._versions.has_snapshots, snapshot = True, self._store_blobs(instance, sent)
        stands_alone = not (sent.is_periodic and self._slots.replayable)
        if position is not None and (snapshot.mode == "auto" or not snapshot.problem):
            log.add_snapshot(slot.index, position, snapshot, stands_alone)
            return
        if snapshot.problem and snapshot.mode != "auto" and not slot.journal.unsaved:
            self._slots.warn(
                f"{slot} cannot be recovered until a snapshot of it succeeds: {snapshot.problem}"
            )
        slot.journal.add_snapshot(snapshot, log.position, stands_alone)

    def _store_blobs(self, instance: RemoteInstance, sent: m.Snapshot) -> StoredSnapshot:
        mode = instance.link.snapshots
        try:
            roots = self._store.add(sent.blobs, sent.roots) if sent.roots else ()
        except ProtocolError as error:
            return StoredSnapshot(b"", sent.count, str(error), (), mode)
        if not sent.problem:
            instance.blobs = roots
        return StoredSnapshot(sent.data, sent.count, sent.problem, roots, mode, sent.is_doubtful)


def _entry_for(slot: Slot, item: object, reply: m.Returned | m.Failed) -> Call | None:
    """What stands in the journal for a call, or for a move that raised."""
    if not reply.changed:
        return None
    if isinstance(item, Advance):
        return failed_move(item.encoded(), item.then_reset)
    if not isinstance(item, m.Invoke) or item.call.read_only:
        return None
    is_a_step = item.call.is_of_episode or slot.owner.kind is Kind.EPISODE
    if isinstance(reply, m.Returned) and (is_a_step or not _has_float(values.decode(reply.value))):
        return replace(item.call, result=xxh3_64_intdigest(reply.value))
    return replace(item.call, raised=isinstance(reply, m.Failed) and reply.kind != "value")


def _has_float(value: object) -> bool:
    """Floats are often times, as in a `Monitor`'s statistics, which no replay reproduces."""
    if isinstance(value, dict | list | tuple):
        return any(map(_has_float, value.values() if isinstance(value, dict) else value))
    return isinstance(value, float)


def _called(call: Call, reply: m.Returned | m.Failed) -> notes.Called:
    if isinstance(reply, m.Failed):
        return notes.Called(call, b"", reply.message, reply.traceback)
    return notes.Called(call, reply.value, None, reply.test_output)
