"""What the core knows of slots: who holds them, where they live, and what they have been asked.

A slot's `state` says where it lives, and only `Slots` and its parts change it:

    UNPLACED -> Placing -> Replaying -> RemoteInstance -> CLOSED

A new slot has nothing to replay, so it goes from `Placing` straight to its `RemoteInstance`. A move
goes from there to `Placing` again, by way of `Saving` if the shard takes snapshots, and keeps the
former instance until the new one has been checked.

A caller's request has one owner at a time: the slot while it waits, and a `Block` while in flight.
"""

from dataclasses import dataclass, field
from enum import Enum, auto
from operator import attrgetter
from typing import Protocol

from envshard.core.history.blobs import Roots
from envshard.core.history.journal import Journal
from envshard.core.history.rebuild import Rebuild
from envshard.core.shards.link import Link
from envshard.core.slots.blame import CrashHistory
from envshard.core.steps.blocks import Block, Owner, Request
from envshard.errors import EpisodeLost
from envshard.formats.entries import Origin
from envshard.protocol import messages as m

_width = attrgetter("width")


class Kind(Enum):
    VECTOR = "env"  # Lives through many episodes, on an instance of its own.
    SHARE = "share"  # The same, for a native vector env that serves several rows of a vector.
    EPISODE = "episode"  # Lives for one, on an instance that is reused.


@dataclass(slots=True, eq=False)
class RemoteInstance:
    """A slot's env on one worker. Its number is never reused, so late replies find nothing."""

    link: Link
    number: int
    slot: "Slot"
    opening: m.Open | None  # None once the shard has granted the slot.
    block: Block | None = None  # The last block that the instance was in, and its row there.
    row: int = 0
    # The roots of the last snapshot that the instance gave or loaded. The shard will not send those
    # blobs again, so the client holds them.
    blobs: Roots = ()
    is_loaded: bool = False  # Whether the env was loaded from a snapshot.

    @property
    def flight(self) -> Block | None:
        """The block of this instance's unanswered request, if it has one."""
        return self.block if self.block and self.block.owes(self.row) else None


@dataclass(slots=True, eq=False)
class Claim:
    """Asks for an instance for each of its slots. Either all of them get one, or none does."""

    slots: list["Slot"]
    since: float
    timeout: float
    urgent: bool = False  # For an episode under way, which goes ahead of new ones.
    optional: bool = False  # For a move, which is given up if it would have to wait.
    instances: list[RemoteInstance] = field(default_factory=list)
    unconfirmed: int = 0
    ticket: float | None = None

    @property
    def width(self) -> int:
        return sum(map(_width, self.slots))


class Nowhere(Enum):
    UNPLACED = auto()
    CLOSED = auto()


@dataclass(slots=True)
class Placing:
    claim: Claim
    rebuild: Rebuild | None = None
    former: RemoteInstance | None = None


@dataclass(slots=True)
class Replaying:
    instance: RemoteInstance
    rebuild: Rebuild
    former: RemoteInstance | None


@dataclass(slots=True)
class Saving:
    instance: RemoteInstance


State = Nowhere | Placing | Replaying | RemoteInstance | Saving


class Kept(Protocol):
    """An episode whose shard keeps what another client needs to go on with it."""

    def whole(self, number: int) -> m.Keep:
        """The message with everything that the shard of instance `number` should keep."""

    def on_taken(self) -> None:
        """Called when another client has taken the episode. Must release the slot."""


@dataclass(slots=True, eq=False)
class Slot:
    owner: Owner
    index: int
    kwargs: bytes
    width: int = 1  # How many of a shard's slots it takes: one for each row that it serves.
    name: str = ""  # The id of its first episode. A share has none, since its rows have their own.
    origin: Origin | None = None
    state: State = Nowhere.UNPLACED
    request: Request | None = None  # The caller's request, while it is not in flight.
    shard_name: str | None = None
    conversion: str | None = None  # How encoding changed a value of the kwargs, if it did.
    pinned: bool = False  # A rebuild failed its check, so the slot is not moved by choice again.
    stays: bool = False  # Never moved to even the load, which would restart its lasting state.
    loss: EpisodeLost | None = None  # Not yet reported.
    crashes: CrashHistory | None = None  # Set if its request may be what ends workers.
    kept: Kept | None = None

    @property
    def is_busy(self) -> bool:
        """Whether its caller waits for an answer."""
        return bool(self.request or (isinstance(self.state, RemoteInstance) and self.state.flight))

    @property
    def instance(self) -> RemoteInstance | None:
        """The instance that has the slot's env. During a move, that is the former instance."""
        state = self.state
        if isinstance(state, Placing | Replaying):
            return state.former
        if isinstance(state, Saving):
            return state.instance
        return state if isinstance(state, RemoteInstance) else None

    @property
    def journal(self) -> Journal:
        """First moves the logged steps into the journals, which is too slow to do at every step."""
        self.owner.log.cut()
        journal: Journal = self.owner.log.journals[self.index]
        return journal

    def __str__(self) -> str:
        return f"{self.owner.kind.value} {self.index}"
