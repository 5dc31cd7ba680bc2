"""The client's data plane: it sends blocks' requests, and logs and hands over their results.

While a request is in flight, its block alone holds it. Whatever is not a plain result goes to the
`Control`.
"""

from collections.abc import Iterator, Sequence
from typing import Any, Protocol

from envshard.core.steps.blocks import Advance, Block, Holder, Lane, Request, Rows
from envshard.errors import ProtocolError, ResetNeeded
from envshard.formats.columns import Column, unpack_integers
from envshard.formats.entries import Reset
from envshard.formats.packing import Buffer, Places, has_ending
from envshard.protocol import messages as m
from envshard.protocol.frames import (
    ANNOUNCE,
    THEN_RESET,
    Frame,
    Message,
    is_frame,
    pack_flags,
    stamp,
    to_messages,
)
from envshard.protocol.request_frames import Actions, RequestFrame


class Control(Protocol):
    def route(self, holder: Holder, indices: list[int], actions: Actions) -> list[Block]:
        """Returns the blocks of these slots, and itself asks those that cannot be in one now."""

    def on_events(self, lane: Any, rows: Rows, reply: Frame, restarts: bool) -> None:
        """For results that have been logged, and must be looked at before they are handed over."""

    def on_items(self, lane: Any, replies: Sequence[m.Reply]) -> None:
        """For a message that is no frame."""


class Flights:
    """The requests that have been sent and not answered, by their sequence numbers."""

    def __init__(self, control: Control) -> None:
        self.stirred = False  # The control plane has run, and may have more to send.
        self._control = control
        self._blocks: dict[int, Block] = {}
        self._last_seq = 0
        self._single = Actions()

    def step(self, holder: Holder, indices: list[int], actions: Column | None = None) -> None:
        """None of the slots may have a request, and the caller must not change `indices` later.

        Without `actions`, they are those that the holder has loaded.
        """
        if holder.stopped and not holder.stopped.isdisjoint(indices):
            stopped = sorted(holder.stopped.intersection(indices))[:8]
            raise ResetNeeded(
                f"{holder.kind.value}s {stopped} are not in an episode; reset them before step"
            )
        if actions is not None:
            holder.actions.load(actions)
        self._advance(holder, indices, THEN_RESET if holder.resets_at_once else 0)

    def reset(self, holder: Holder, resets: dict[int, Reset]) -> None:
        holder.stopped.difference_update(resets)
        holder.actions.load(None, dict(enumerate(resets.values())))
        self._advance(holder, [*resets], 0)

    def send(self, block: Block, request: Request, announce: bool) -> None:
        """For a block of one slot."""
        item = request.item
        if isinstance(item, Advance):
            self._single.load_one(item.order)
            block.frame.write(self._single, None, None)
            self._launch(block, pack_flags(announce, item.then_reset, item.alone))
        else:
            self._last_seq += 1
            self._blocks[self._last_seq] = block
            block.seq = item.seq = self._last_seq
            item.slot, item.announce = block.numbers[0], announce
            block.lane.outbox.append(item)
        block.request = request

    def receive(self, lane: Lane, data: Buffer, at: int, stop: int) -> None:
        """Takes one message. Raises ProtocolError if the shard should not be used."""
        if not is_frame(data, at, stop):
            self.stirred = True
            self._control.on_items(lane, m.decode_replies(data.view(at, stop - at)))
            return
        reply = lane.reply
        reply.read_reply(data, at, stop)
        block = self._blocks.get(reply.seq)
        if block is None or block.lane is not lane:
            return  # A repeat, or from a former home.
        if not block.frame.ops_at:
            raise ProtocolError("the shard answered a request that is no step with a result")
        rows: Rows = block
        places, answered = block.all_places, block.all_rows
        if _is_whole(block, reply):
            self._land(block)
        elif answered := block.find(unpack_integers(reply.numbers())) or []:
            self._cross_off(block, answered)
            rows, places = Rows([block.slots[row] for row in answered]), Places(answered)
        else:
            return
        holder = block.holder
        _note(block, rows, places, answered, reply)
        if _is_plain(block, reply):
            holder.inbox.put(rows, reply)
        else:
            self.stirred = True
            self._control.on_events(
                lane, rows, reply, bool(block.request and block.request.restarts)
            )
        if holder.log.is_full():
            holder.log.make_room()

    def is_steady(self, holder: Holder, indices: list[int]) -> bool:
        """Whether a step of the holder's blocks would leave the control plane out."""
        is_free = not (
            self.stirred or holder.stopped or holder.is_unsettled or holder.log.is_full()
        )
        fits = holder.actions.count == len(indices) and not holder.actions.is_too_large()
        return is_free and fits and holder.indices is indices

    def take_plain(self, block: Block, data: Buffer, at: int, stop: int) -> bool:
        """As `receive`, if this is the block's whole reply and needs only copying. If not, it
        returns False, and has changed nothing."""
        reply = block.lane.reply
        if not reply.knows_layouts(data, at, stop):
            return False
        try:
            reply.read_reply(data, at, stop)
        except ProtocolError:
            return False
        if not (reply.seq == block.seq and _is_whole(block, reply) and _is_plain(block, reply)):
            return False
        if not block.holder.inbox.takes_in_place(reply):
            return False
        self._land(block)
        _note(block, block, block.all_places, block.all_rows, reply)
        block.holder.inbox.put(block, reply)
        return True

    def find(self, lane: Lane, seq: int) -> Block | None:
        block = self._blocks.get(seq)
        return block if block is not None and block.lane is lane else None

    def take(self, block: Block, row: int) -> Request:
        """Stop waiting for this row. Returns its part of the request."""
        self._cross_off(block, [row])
        return block.part(row)

    def on(self, lane: Lane) -> list[Block]:
        return [block for block in self._blocks.values() if block.lane is lane]

    def unanswered(self, lane: Lane) -> Iterator[Any]:
        """What to send again on a new stream. The shard runs no sequence number twice."""
        for block in self.on(lane):
            if block.owed is None:
                yield block.frame.data if block.frame.ops_at else block.part(0).item
            for row in sorted(block.owed or ()):
                frame = RequestFrame([block.numbers[row]], [0])
                self._single.load_one(block.frame.order_of(row))
                frame.write(self._single, None, None)
                stamp(frame.data, block.seq, block.flags)
                yield frame.data

    def _advance(self, holder: Holder, indices: list[int], flags: int) -> None:
        blocks, actions = holder.blocks, holder.actions
        is_same = holder.indices is indices or holder.indices == indices
        if blocks is None or not is_same or actions.is_too_large():
            self.stirred = True
            blocks = self._control.route(holder, indices, actions)
        holder.indices = indices
        ended = holder.ended if holder.resets_next else None
        for block in blocks:
            block.frame.write(actions, ended, block.places)
            self._launch(block, flags)

    def _launch(self, block: Block, flags: int) -> None:
        self._last_seq += 1
        block.seq, block.flags = self._last_seq, flags
        block.request, block.owed, block.is_running = None, None, False
        stamp(block.frame.data, block.seq, flags)
        self._blocks[block.seq] = block
        block.lane.outbox.append(block.frame.data)

    def _land(self, block: Block) -> None:
        del self._blocks[block.seq]
        block.seq = 0

    def _cross_off(self, block: Block, rows: list[int]) -> None:
        if block.owed is None:
            block.owed = set(block.all_rows)
        block.owed.difference_update(rows)
        if not block.owed:
            self._land(block)


def take_messages(lane: Lane) -> list[Message]:
    items, lane.outbox, lane.owes_receipt = lane.outbox, [], False
    return to_messages(items)


def _is_whole(block: Block, reply: Frame) -> bool:
    is_as_long = block.owed is None and reply.count == block.count
    return is_as_long and reply.data.matches(reply.numbers_at, block.frame.numbers)


def _is_plain(block: Block, reply: Frame) -> bool:
    """Whether the control plane need not see the reply."""
    holder, lane = block.holder, block.lane
    if reply.events or block.flags & ANNOUNCE or lane.is_emptying:
        return False
    if (lane.is_crowded and reply.starts_size) or (block.request and block.request.restarts):
        return False
    minds_endings = holder.autoreset is not None and not holder.resets_next
    return not (minds_endings and has_ending(reply.data, reply.scores_at, reply.count))


def _note(block: Block, rows: Rows, places: Places, answered: list[int], reply: Frame) -> None:
    holder = block.holder
    holder.log.append(block.frame, block.packed_indices, places, answered, reply)
    if holder.tape is not None:
        holder.tape.append(block.frame, block.packed_indices, places, answered, reply)
    if holder.resets_next:
        rows.places.scatter_endings(holder.ended, reply.data, reply.scores_at)
