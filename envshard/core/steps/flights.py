"""The client's data plane: it sends blocks' requests, and logs and hands over their results.

While a request is in flight, its block alone holds it. Whatever is not a plain result goes to the
`Control`.
"""

from collections.abc import Iterator, Sequence
from typing import Any, Protocol

from envshard.core.steps.blocks import Advance, Block, LinkState, Owner, Request, Rows
from envshard.errors import ProtocolError, ResetNeeded
from envshard.formats.columns import Column, unpack_integers
from envshard.formats.entries import Reset
from envshard.formats.packing import Buffer, Places, has_ending
from envshard.protocol import messages as m
from envshard.protocol.frames import (
    ANNOUNCE,
    SHARED,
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
    def route(self, owner: Owner, indices: list[int], actions: Actions) -> list[Block]:
        """Returns these slots' blocks. A slot that cannot join a block now is asked on its own."""

    def on_events(self, link: Any, rows: Rows, reply: Frame, restarts: bool) -> None:
        """For results that have been logged, and must be looked at before they are handed over."""

    def on_items(self, link: Any, replies: Sequence[m.Reply]) -> None:
        """For a message that is no frame."""


class Flights:
    """The requests that have been sent and not answered, by their sequence numbers."""

    def __init__(self, control: Control) -> None:
        self.needs_plan = False  # The control plane has run, and may have more to send.
        self._control = control
        self._blocks: dict[int, Block] = {}
        self._last_seq = 0
        self._single = Actions()

    def step(self, owner: Owner, indices: list[int], actions: Column | None = None) -> None:
        """None of the slots may have a request, and the caller must not change `indices` later.

        Without `actions`, the actions already loaded into `owner.actions` are sent.
        """
        if owner.stopped and not owner.stopped.isdisjoint(indices):
            stopped = sorted(owner.stopped.intersection(indices))[:8]
            raise ResetNeeded(
                f"{owner.kind.value}s {stopped} are not in an episode; reset them before step"
            )
        if actions is not None:
            owner.actions.load(actions)
        self._advance(owner, indices, THEN_RESET if owner.resets_at_once else 0)

    def reset(self, owner: Owner, resets: dict[int, Reset]) -> None:
        owner.stopped.difference_update(resets)
        owner.actions.load(None, dict(enumerate(resets.values())))
        self._advance(owner, [*resets], 0)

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
            block.link.outbox.append(item)
        block.request = request

    def receive(self, link: LinkState, data: Buffer, at: int, stop: int) -> None:
        """Takes one message. Raises ProtocolError if the shard should not be used."""
        if not is_frame(data, at, stop):
            self.needs_plan = True
            self._control.on_items(link, m.decode_replies(data.view(at, stop - at)))
            return
        reply = link.reply
        reply.read_reply(data, at, stop)
        block = self._blocks.get(reply.seq)
        if block is None or block.link is not link:
            return  # A repeat, or from a former instance.
        if not block.frame.ops_at:
            raise ProtocolError("the shard answered a request that is no step with a result")
        if reply.flags == SHARED:
            if block.batch is None:
                raise ProtocolError("the shard answered by shared memory that it was not offered")
            reply.batch = block.batch
        rows: Rows = block
        places, answered = block.all_places, block.all_rows
        if _is_whole(block, reply):
            self._land(block)
        elif answered := block.find(unpack_integers(reply.numbers())) or []:
            self._cross_off(block, answered)
            rows, places = Rows([block.slots[row] for row in answered]), Places(answered)
        else:
            return
        owner = block.owner
        _note(block, rows, places, answered, reply)
        if _is_plain(block, reply):
            owner.inbox.put(rows, reply)
        else:
            self.needs_plan = True
            self._control.on_events(
                link, rows, reply, bool(block.request and block.request.restarts)
            )
        reply.batch = None  # Or the link would keep the batch alive after its vector has closed.
        if owner.log.is_full():
            owner.log.make_room()

    def find(self, link: LinkState, seq: int) -> Block | None:
        block = self._blocks.get(seq)
        return block if block is not None and block.link is link else None

    def take(self, block: Block, row: int) -> Request:
        """Stop waiting for this row. Returns its part of the request."""
        if block.batch is not None:  # The shard may still write to the batch.
            block.batch.is_retired = True
        self._cross_off(block, [row])
        return block.part(row)

    def on(self, link: LinkState) -> list[Block]:
        return [block for block in self._blocks.values() if block.link is link]

    def unanswered(self, link: LinkState) -> Iterator[Any]:
        """What to send again on a new stream. The shard runs no sequence number twice."""
        for block in self.on(link):
            if block.owed is None:
                yield block.frame.data if block.frame.ops_at else block.part(0).item
            for row in sorted(block.owed or ()):
                frame = RequestFrame([block.numbers[row]], [0])
                self._single.load_one(block.frame.order_of(row))
                frame.write(self._single, None, None)
                stamp(frame.data, block.seq, block.flags)
                yield frame.data

    def _advance(self, owner: Owner, indices: list[int], flags: int) -> None:
        blocks, actions = owner.blocks, owner.actions
        is_same = owner.indices is indices or owner.indices == indices
        if blocks is None or not is_same or actions.is_too_large():
            self.needs_plan = True
            blocks = self._control.route(owner, indices, actions)
        owner.indices = indices
        ended = owner.ended if owner.resets_next else None
        batch = owner.inbox.free_batch(indices)
        for block in blocks:
            block.batch, shared = batch, None if batch is None else (batch.address, block.indices)
            block.frame.write(actions, ended, block.places, shared)
            self._launch(block, flags)

    def _launch(self, block: Block, flags: int) -> None:
        self._last_seq += 1
        block.seq, block.flags = self._last_seq, flags
        block.request, block.owed, block.is_running = None, None, False
        stamp(block.frame.data, block.seq, flags)
        self._blocks[block.seq] = block
        block.link.outbox.append(block.frame.data)

    def _land(self, block: Block) -> None:
        del self._blocks[block.seq]
        block.seq, block.batch = 0, None

    def _cross_off(self, block: Block, rows: list[int]) -> None:
        if block.owed is None:
            block.owed = set(block.all_rows)
        block.owed.difference_update(rows)
        if not block.owed:
            self._land(block)


def take_messages(link: LinkState) -> list[Message]:
    items, link.outbox, link.owes_receipt = link.outbox, [], False
    return to_messages(items)


def _is_whole(block: Block, reply: Frame) -> bool:
    is_as_long = block.owed is None and reply.count == block.count
    return is_as_long and reply.data.matches(reply.numbers_at, block.frame.numbers)


def _is_plain(block: Block, reply: Frame) -> bool:
    """Whether the control plane need not see the reply."""
    owner, link = block.owner, block.link
    if block.flags & ANNOUNCE or link.is_emptying:
        return False
    for event in reply.events or ():
        if event.snapshot or event.note or event.score or event.spaces:
            return False
    if (link.is_crowded and reply.starts_size) or (block.request and block.request.restarts):
        return False
    minds_endings = owner.autoreset is not None and not (
        owner.resets_next or block.flags & THEN_RESET
    )
    return not (minds_endings and has_ending(reply.data, reply.scores_at, reply.count))


def _note(block: Block, rows: Rows, places: Places, answered: list[int], reply: Frame) -> None:
    owner = block.owner
    owner.log.append(block.frame, block.packed_indices, places, answered, reply)
    if owner.capture is not None:
        owner.capture.append(block.frame, block.packed_indices, places, answered, reply)
    if owner.resets_next:
        rows.places.scatter_endings(owner.ended, reply.data, reply.scores_at)
