"""A slot as its client sees it, and its place on a shard."""

from dataclasses import dataclass, field
from enum import Enum
from typing import TYPE_CHECKING, Any

from envshard.core.blame import Suspicion
from envshard.core.journal import Journal
from envshard.errors import EnvError, EpisodeLost, ProtocolError, RemoteAttributeError
from envshard.wire import messages as m
from envshard.wire import values

if TYPE_CHECKING:
    from envshard.core.convoy import Lane
    from envshard.core.link import Link
    from envshard.core.placement import Claim
    from envshard.core.rebuild import Rebuild

Inbox = dict[int, Any]
"""Where outcomes go, by slot index and in the order in which they came: a reply, or an error."""


class Kind(Enum):
    VECTOR = "env"  # Lives through many episodes, on an instance of its own.
    EPISODE = "episode"  # Lives for one, on an instance that is reused.


@dataclass(slots=True, eq=False)
class Home:
    """A slot's instance on one worker. Its number is never reused, so late replies find nothing."""

    link: "Link"
    number: int
    slot: "Slot"
    seq: int = 0
    unanswered: m.SlotRequest | m.Open | None = None
    running: bool = False  # The shard has said that it is running the unanswered request.

    def send(self, request: m.SlotRequest) -> None:
        self.seq += 1
        request.slot, request.seq = self.number, self.seq
        request.announce = self.slot.suspicion is not None
        self.unanswered = request
        self.link.outbox.append(request)


@dataclass(slots=True, eq=False)
class Slot:
    index: int
    kwargs: bytes
    kind: Kind
    journal: Journal
    home: Home | None = None
    shard_name: str | None = None

    # The caller's request, until its outcome is in the inbox.
    request: m.SlotRequest | None = None
    inbox: Inbox = field(default_factory=dict)
    playing: bool = False  # An episode has begun and not ended.

    # While either is set, the request waits.
    claim: "Claim | None" = None
    rebuild: "Rebuild | None" = None

    lane: "Lane | None" = None  # While it is set, the rest is out of date.
    pinned: bool = False  # A rebuild did not check, so it is not moved by choice again.
    loss: EpisodeLost | None = None  # Not yet reported.

    suspicion: Suspicion | None = None  # That the request ends workers.

    def leave_convoy(self) -> None:
        if self.lane:
            self.lane.convoy.disband()

    def begin_episode(self, reset: m.Reset, start: bytes | None, checksum: int) -> None:
        reset.start, self.playing = start, True
        self.journal.begin(reset, checksum)

    def end_episode(self) -> None:
        self.playing, self.journal.run.finished = False, True

    def answer(self, outcome: Any) -> None:
        if self.request is not None:
            self.request = None
            self.inbox[self.index] = outcome
        self.suspicion = None

    def fail(self, error: Exception) -> None:
        if isinstance(self.request, m.Step | m.Reset):
            self.playing = False
        self.answer(error)

    def error_for(self, failed: m.Failed) -> Exception:
        where = f"{self} on {self.shard_name}"
        if failed.kind == "request":
            return ProtocolError(f"{where}: {failed.message}")
        kind = RemoteAttributeError if failed.kind == "attribute" else EnvError
        message = f"{where}{':' if failed.kind == 'value' else ' raised'} {failed.message}"
        return kind(message, remote_traceback=failed.traceback, **self.evidence())

    def evidence(self) -> dict[str, Any]:
        """The fields of an error about the current request."""
        fields = self.journal.recipe()
        if isinstance(self.request, m.Reset):
            seed, options = values.decode(self.request.seed), values.decode(self.request.options)
            fields = {"seed": seed, "options": options, "actions": []}
        elif isinstance(self.request, m.Step) and fields["actions"] is not None:
            fields["actions"].append(values.decode(self.request.action))
        env_id = self.index if self.kind is Kind.VECTOR else None
        return {**fields, "env_id": env_id, "shard": self.shard_name}

    def __str__(self) -> str:
        return f"{self.kind.value} {self.index}"
