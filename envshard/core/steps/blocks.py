"""A *block* is those rows of a request that go to one shard together.

An owner that steps the same rows again has the same blocks, so a step looks at no single slot.
"""

from collections.abc import Sequence
from typing import Any

import msgspec

from envshard.core.steps.capture import Capture
from envshard.errors import ProtocolError
from envshard.formats import columns
from envshard.formats.columns import Column, pack_integers
from envshard.formats.entries import Reset
from envshard.formats.packing import Buffer, Places
from envshard.protocol import messages as m
from envshard.protocol.frames import THEN_RESET, Frame
from envshard.protocol.request_frames import Actions, RequestFrame

Answers = dict[int, Any]
"""Where the replies to calls and descriptions go, or their errors, by the slot's index."""

_NO_CPU = -2  # Unlike any CPU's number, and unlike the -1 of a system that does not tell.


class Advance(msgspec.Struct):
    """A step or a reset of one slot."""

    order: Column | Reset  # An action is a column of one.
    then_reset: bool = False  # If the step ends its episode.
    alone: bool = False  # No other call may run at the same time.

    @property
    def is_reset(self) -> bool:
        return isinstance(self.order, Reset)

    def encoded(self) -> bytes | Reset:
        return self.order if isinstance(self.order, Reset) else columns.encoded(self.order)[0]


class Request(msgspec.Struct, eq=False):
    """A request for one slot, as the control plane handles it."""

    item: Advance | m.Asked
    answers: Answers | None = None  # For a call or a description.
    restarts: bool = False  # Whether this is the reset that completes a same-step result.


class LinkState:
    """What the data plane knows of the link to one shard. `Link` adds the rest."""

    def __init__(self, now: float, cpu: int | None) -> None:
        self.cpu = _NO_CPU if cpu is None else cpu  # The CPU on which a local shard wakes.
        self.outbox: list[Any] = []  # Frames and items.
        self.owes_receipt = False  # A shard sends no further `Load` until it hears from us.
        self.heard_at = now
        self.is_down = True
        # The control plane sees every result while the shard `is_emptying`, and every episode's
        # start while it `is_crowded`.
        self.is_emptying = self.is_crowded = False
        self.reply = Frame()


class Inbox:
    """Takes the outcomes of steps and resets. A reply's buffer is reused, so an inbox copies."""

    def put(self, rows: "Rows", reply: Frame) -> None:
        raise NotImplementedError

    def free_batch(self, indices: list[int]) -> Any:
        """The shared memory, if any, into which shards may write these slots' next observations."""
        return None

    def fail(self, index: int, error: Exception) -> None:
        raise NotImplementedError


class Owner:
    """Whoever steps slots together: a vector, a single env, or all the episodes of a pool."""

    def __init__(self, kind: Any, log: Any, inbox: Any, autoreset: Any, truncates: bool) -> None:
        self.kind, self.log, self.inbox, self.autoreset = kind, log, inbox, autoreset
        self.truncates = truncates  # Whether a lost episode ends as truncated, instead of raising.
        self.resets_at_once = getattr(autoreset, "value", None) == "SameStep"
        self.resets_next = getattr(autoreset, "value", None) == "NextStep"
        self.slots: dict[int, Any] = {}
        self.capture: Capture | None = None  # Set if the pool records.
        # With `resets_next`, a byte for each slot: 1 if the slot's next step is its autoreset.
        self.ended = Buffer(inbox.count if self.resets_next else 0)
        self.stopped: set[int] = set()  # Slots that take no step until they are reset.
        self.actions = Actions()
        self.is_unsettled = False  # An interrupted call may have left a request in flight.
        # The last request's blocks. None if one of its slots has done something else since.
        self.blocks: list[Block] | None = None
        self.indices: list[int] = []

    def has_ended(self, index: int) -> bool:
        return self.resets_next and self.ended.read(index, 1) > 0


class Rows:
    """Some slots of one owner, in order."""

    def __init__(self, slots: list[Any]) -> None:
        self.slots, self.owner, self.count = slots, slots[0].owner, len(slots)
        self.indices: list[int] = [slot.index for slot in slots]
        # Only a vector keeps columns by index.
        self.places = Places(self.indices if self.owner.autoreset else [0])


class Block(Rows):
    def __init__(self, slots: list[Any], link: Any, numbers: list[int], rows: list[int]) -> None:
        """`numbers` are the slots' numbers on the link, and `rows` their rows in the request."""
        super().__init__(slots)
        self.link, self.numbers = link, numbers
        self.packed_indices = Buffer()
        self.packed_indices.append(pack_integers(self.indices))
        self.all_rows = [*range(self.count)]
        self.all_places = Places(self.all_rows)
        self._by_number: dict[int, int] | None = None
        # The request. `seq` is 0 once all rows have been answered or taken back.
        self.seq = self.flags = 0
        self.frame = RequestFrame(numbers, rows)
        self.request: Request | None = None  # Set if the control plane sent it.
        self.owed: set[int] | None = None  # The rows still in flight, once that is not all.
        self.batch: Any = None  # The shared memory that the request names.
        self.is_running = False  # The shard has announced that it is running the request.

    def owes(self, row: int) -> bool:
        return self.seq > 0 and (self.owed is None or row in self.owed)

    def part(self, row: int) -> Request:
        """An unsent copy of the request in flight, for this row only."""
        if self.request is not None and not self.frame.ops_at:
            return Request(self.request.item, self.request.answers)
        item = Advance(self.frame.order_of(row), self.flags & THEN_RESET > 0)
        return Request(item, restarts=self.request is not None and self.request.restarts)

    def find(self, numbers: Sequence[int]) -> list[int] | None:
        """The rows that a reply for these numbers answers. None if it is a repeat."""
        if self._by_number is None:
            self._by_number = dict(zip(self.numbers, self.all_rows, strict=True))
        rows: list[Any] = [*map(self._by_number.get, numbers)]
        distinct = set(rows)
        stale = distinct & {None} if self.owed is None else distinct - self.owed
        if len(stale) == len(distinct):
            return None
        if None in stale:
            raise ProtocolError("the shard answered for a slot that was not asked")
        # The rest of the reply may be for slots that were closed meanwhile, but for no others.
        live = [row for row in stale if self.indices[row] in self.owner.slots]
        if live or len(distinct) < len(rows):
            raise ProtocolError("the shard answered twice for a slot")
        return rows
