"""The protocol's side of a call: which requests are new, and their replies.

Invariant: a slot has at most one unanswered request, and runs each sequence number once.
"""

from typing import Any

from envpod.worker.calls.runner import Runner
from envpod.worker.calls.stepper import Order
from envshard.errors import ProtocolError
from envshard.formats import MAX_MESSAGE_BYTES
from envshard.formats.columns import pack_integers, unpack_integers
from envshard.formats.packing import Buffer, PackedResult
from envshard.net.shared_memory import Cell, Mapped
from envshard.protocol import messages as m
from envshard.protocol.frames import (
    ALONE,
    ANNOUNCE,
    THEN_RESET,
    Frame,
    Message,
    to_messages,
    write_reply,
)

_LARGEST_FRAME = MAX_MESSAGE_BYTES // 2
_UNASKED = m.SlotReply(0, 0)


class Peer:
    """A connection."""

    def __init__(self) -> None:
        self.client: Client | None = None
        self.congested = False

    def send(self, messages: list[Message]) -> None:
        raise NotImplementedError

    def hang_up(self) -> None:
        raise NotImplementedError


class ShardSlot:
    def __init__(self, number: int, width: int, runner: Runner) -> None:
        self.number, self.width, self.runner = number, width, runner
        self.seq = 0
        # The reply to request `seq`, for a resumed stream that asks again. None until it is ready.
        self.reply: m.SlotReply | PackedResult | None = _UNASKED
        self.closed = False
        self.in_call = False  # Set by a host whose calls overlap.
        self.kept: Any = None  # A `Kept`, if the slot's episode outlives its client.
        self.slow = False  # Its last call took long.


class Client:
    """What a shard knows of one client, which outlives that client's connection."""

    def __init__(self, secret: str) -> None:
        self.secret = secret
        self.mark = m.client_mark(secret)  # Stands for the secret where others may read it.
        self.name = ""  # The client's own choice.
        self.peer: Peer | None = None
        self.slots: dict[int, ShardSlot] = {}
        self.newest_slot = -1
        self.jobs: list[Job] = []
        self.is_waiting = False  # For its turn.
        self.held = 0  # The sum of its slots' widths.
        self.expires = 0.0
        self.chances = 0  # How many more sweeps it survives once its lease has run out.
        self.load: m.Load | None = None  # The last load that the client was sent.
        self.has_read_load = True
        self.missed_load = False
        self.request = Frame()
        self.mapped = Mapped()
        # The slots of the client's last frame. Cleared when the client opens or closes a slot.
        self.last_numbers = b""
        self.last_slots: list[ShardSlot | None] = []

    def find(self, request: Frame) -> list[ShardSlot | None]:
        is_as_long = len(self.last_numbers) == 8 * request.count
        if not (is_as_long and request.data.matches(request.numbers_at, self.last_numbers)):
            self.last_numbers = request.numbers()
            self.last_slots = [*map(self.slots.get, unpack_integers(self.last_numbers))]
        return self.last_slots

    def send(self, replies: list[Any]) -> None:
        """Each reply is an item or a frame."""
        if self.peer is not None and replies:
            self.peer.send(to_messages(replies))


class Job:
    """One order for each of `slots`. The host runs each, and stores the result as its `reply`."""

    def __init__(self, client: Client, seq: int, flags: int) -> None:
        self.client = client
        self.announce, self.alone = flags & ANNOUNCE > 0, flags & ALONE > 0
        self.then_reset = flags & THEN_RESET > 0
        self.slots: list[ShardSlot] = []
        self.orders: list[Order] = []
        self.cells: list[Cell] | None = None  # For each row of the request.
        self.next = 0  # The position of the first call that has not begun.
        self._seq = seq
        self._numbers = b""  # The numbers of `slots`, if the request gave them packed.

    def admit(
        self, slots: list[ShardSlot | None], orders: list[Order], numbers: bytes
    ) -> list[Any]:
        """Takes the slots to which the request is new. Returns the replies for the others."""
        seq, others = self._seq, []
        for at, slot in enumerate(slots):
            if slot is not None and slot.kept is not None:
                slot.kept.see(seq, orders[at])
            if slot is not None and slot.reply is not None and slot.seq < seq:
                slot.seq, slot.reply = seq, None
                slot.runner.cell = None if self.cells is None else self.cells[at]
                self.slots.append(slot)
                self.orders.append(orders[at])
            elif slot is not None and seq > slot.seq:
                raise ProtocolError(f"request {seq} of slot {slot.number} is out of turn")
            else:
                others.append(at)
        if others:
            return self._answer_at_once(others, unpack_integers(numbers))
        self._numbers = numbers
        return others

    def has_calls_left(self) -> bool:
        return not all(slot.closed for slot in self.slots[self.next :])

    def announce_call(self, slot: ShardSlot) -> None:
        """If the shard dies now, the client knows whose call it was."""
        self.client.send([m.Running(slot.number, self._seq)])

    def replies(self, slots: list[ShardSlot]) -> list[Any]:
        """Returns the items and frames that answer `slots`, each of which has its `reply`."""
        replies: list[Any] = []
        results: list[PackedResult] = []
        for slot in slots:
            reply: Any = slot.reply
            if type(reply) is PackedResult:
                results.append(reply)
            else:
                reply.slot, reply.seq = slot.number, self._seq
                replies.append(reply)
        is_whole = len(results) == len(self.slots) and len(self._numbers) > 0
        if is_whole and slots == self.slots:
            self._add_frames(replies, self._numbers, results)
        elif results:
            numbers = [slot.number for slot in slots if type(slot.reply) is PackedResult]
            self._add_frames(replies, pack_integers(numbers), results)
        return replies

    def _answer_at_once(self, rows: list[int], numbers: tuple[int, ...]) -> list[Any]:
        """A slot that the client lacks fails, and a repeat gets its reply again."""
        replies, repeated, seq = [], [], self._seq
        for number in dict.fromkeys([numbers[row] for row in rows]):
            if (slot := self.client.slots.get(number)) is None:
                message = f"this client has no slot {number}"
                replies.append(m.Failed(number, seq, "request", message))
            elif seq == slot.seq > 0 and slot.reply is not None:
                repeated.append(slot)
        return replies + self.replies(repeated)

    def _add_frames(self, replies: list[Any], numbers: bytes, results: list[PackedResult]) -> None:
        frame, half = write_reply(self._seq, numbers, results), len(results) // 2
        if isinstance(frame, Buffer):
            whole = frame  # Cython knows the type of this name.
            size = whole.size
        else:
            size = sum(map(len, frame))
        if size > _LARGEST_FRAME and half:
            self._add_frames(replies, numbers[: 8 * half], results[:half])
            self._add_frames(replies, numbers[8 * half :], results[half:])
        else:
            replies.append(frame)
