"""A client's connection to one shard: when to probe the shard, dial it, and give it up.

When the stream is down, the client probes /healthz. The slots are gone only if another worker
answers, or if the probes keep failing. Otherwise the stream is dialled again and resumes.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from enum import Enum, auto

from envshard.core.steps.blocks import LinkState
from envshard.errors import EnvShardError
from envshard.formats import RELEASE
from envshard.formats.descriptions import Code, ServedEnv, SnapshotMode
from envshard.protocol import VERSION
from envshard.protocol import messages as m

QUIET_SECONDS = 3.0  # How long a client waits for a reply before it asks /healthz.
SILENT_SECONDS = 15.0  # How long /healthz may fail before the shard is given up.

_MIN_FAILED_PROBES = 2  # One probe can fail because the client itself was suspended.


@dataclass(frozen=True)
class Endpoint:
    """A shard as discovery lists it. `key` tells apart shards that have had the same address."""

    key: str
    name: str
    url: str
    draining: bool = False
    cpu: int | None = None  # The CPU on which a local shard wakes, if it has its own.


class Phase(Enum):
    DOWN = auto()
    DIALLING = auto()
    GREETING = auto()
    UP = auto()


class Order(Enum):
    """What the core asks of its driver."""

    PROBE = auto()
    DIAL = auto()
    HANG_UP = auto()


class Link(LinkState):
    def __init__(self, endpoint: Endpoint, client: str, now: float) -> None:
        super().__init__(now, endpoint.cpu)
        self.endpoint = endpoint
        self.client = client
        self.listed = True
        self.phase = Phase.DOWN
        self.numbers: dict[int, int] = {}  # The widths of our slots on the shard, by number.
        self.held = 0  # The sum of those widths.
        self.residents: set[int] = set()  # The slots in `numbers` that are not episodes.
        self.leaving: set[int] = set()  # The residents that are being moved to even the load.
        self.closing: set[int] = set()  # Closed slots whose envs may still be closing.
        self.searches = 0  # How many `Find`s the shard has not answered.
        self.incarnation: str | None = None  # The worker that holds `numbers`.
        self.expected: str | None = None  # The worker that is being dialled.
        self.env: ServedEnv | None = None  # This and the next fields are from the latest welcome.
        self.capacity, self.lease = 0, 0.0
        self.share = 0  # The most of that capacity that one client may hold.
        self.overlaps = False  # Whether its worker runs several calls at once.
        self.snapshots: SnapshotMode = "never"
        self.code = Code()
        self.load = m.Load(0, 0, False)
        self.has_load = False
        self.trouble: str | None = None
        self.rejection: EnvShardError | None = None
        self.is_duplicate = False  # Rejected only because another link leads to the same shard.
        self.probing = False
        self.probe_at = now
        self.in_long_call = False  # Whether the last probe found the worker in a long call.
        self.down_at = now
        self._failing_since = now
        self._failures, self._patience = 0, 0.0

    @property
    def name(self) -> str:
        return self.endpoint.name

    @property
    def draining(self) -> bool:
        return self.load.draining or self.endpoint.draining

    @property
    def usable(self) -> bool:
        return self.phase is Phase.UP and self.has_load and not self.draining and not self._failures

    @property
    def room(self) -> int:
        return self.load.allowance - self.held

    @property
    def used(self) -> int:
        return self.load.others + self.held

    @property
    def may_come_up(self) -> bool:
        return self.rejection is None and (self.phase is Phase.UP or not self._failures)

    @property
    def _hands_over(self) -> bool:
        return self.env is not None and not self.env.replayable and self.snapshots != "never"

    def open(self, request: m.Open | m.Adopt, width: int, resident: bool) -> None:
        self.numbers[request.slot] = width
        self.held += width
        if resident:
            self.residents.add(request.slot)
        self.outbox.append(request)

    def close(self, number: int, disowns: bool) -> None:
        self.held -= self.numbers.pop(number)
        self.residents.discard(number)
        self.leaving.discard(number)
        if self.phase in (Phase.GREETING, Phase.UP):  # Otherwise the next hello omits the slot.
            if self._hands_over:
                self.outbox.append(m.Handover(number, disowns))
            self.outbox.append((m.CloseAndConfirm if number in self.closing else m.Close)(number))

    def expect_closing(self, number: int) -> bool:
        """Returns whether the shard will say when it has closed that env."""
        if self.phase is Phase.UP:
            self.closing.add(number)
        return number in self.closing

    def greet(self, now: float, name: str, unanswered: Iterable[object]) -> None:
        self.phase, self.heard_at, self.is_down = Phase.GREETING, now, False
        hello = m.Hello(VERSION, RELEASE, self.client, list(self.numbers), name)
        self.outbox = [hello, *unanswered]

    def welcomed(self, welcome: m.Welcome) -> None:
        self.phase, self.trouble, self.incarnation = Phase.UP, None, welcome.incarnation
        self.env, self.capacity, self.lease = welcome.env, welcome.capacity, welcome.lease
        self.share = min(welcome.capacity, welcome.slots_per_client)
        self.overlaps = welcome.env.concurrency > 1
        self.snapshots, self.code = welcome.env.snapshots, Code.parse(welcome.env.code)

    def went_down(self, now: float, trouble: str) -> None:
        if self.phase is Phase.UP:
            self.down_at = self.probe_at = now
        else:
            self.retry_later(now)
        self.phase, self.trouble, self.has_load = Phase.DOWN, trouble, False
        self.outbox, self.closing, self.searches, self.is_down = [], set(), 0, True

    def retry_later(self, now: float) -> None:
        self.probe_at = now + min(1.0, max(0.01, (now - self.down_at) / 20))

    def is_due_a_probe(self, now: float, is_owed_a_reply: Callable[["Link"], bool]) -> bool:
        if self.probing or self.phase is Phase.DIALLING or now < self.probe_at:
            return False
        if self.phase is Phase.DOWN or self._failures:
            return True
        if now < self.heard_at + QUIET_SECONDS:
            return False
        if is_owed_a_reply(self) or not self.listed:
            return True
        self.heard_at = now  # Silence is normal while the shard owes no reply.
        return False

    def probe_passed(self) -> None:
        self.probing, self._failures = False, 0

    def probe_failed(self, now: float, patience: float) -> bool:
        """Returns whether it is time to give the shard up."""
        self.probing = False
        if not self._failures or patience < self._patience:  # A shorter wait starts from now.
            self._failing_since = now
        self._failures, self._patience = self._failures + 1, patience
        self.retry_later(now)
        if not patience or (self.phase is Phase.DOWN and not self.listed):
            return True
        waited = now - max(self._failing_since, self.heard_at)
        return self._failures >= _MIN_FAILED_PROBES and waited >= patience
