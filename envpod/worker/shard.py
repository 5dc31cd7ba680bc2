"""The shard's side of the protocol, with no I/O: requests in, env calls in turns, replies out.

Invariants:
- A slot belongs to one client id and outlives that client's connection by the lease.
- A slot has at most one unanswered request, and runs each sequence number once.
- The slots in use never pass the capacity, and free ones go to the oldest waiting ticket first.
"""

from collections import deque
from collections.abc import Callable
from time import monotonic
from typing import Protocol

from envpod import vitals as v
from envpod.settings import Settings
from envpod.worker import envs
from envpod.worker.instances import Instances
from envpod.worker.jobs import JointSteps, Requests
from envpod.worker.line import Line
from envpod.worker.slot import Slot
from envshard.errors import ProtocolError
from envshard.wire import VERSION, values
from envshard.wire import messages as m

_LOAD_SECONDS = 0.02
_LAST_CHANCES = 3


class Peer(Protocol):
    """A connection."""

    client: "Client | None"
    congested: bool

    def send(self, replies: list[m.Item]) -> None: ...
    def hang_up(self) -> None: ...


class Client:
    def __init__(self, name: str) -> None:
        self.name = name
        self.mark = float(m.client_mark(name))
        self.peer: Peer | None = None
        self.slots: dict[int, Slot] = {}
        self.newest_slot = -1
        self.jobs: deque[Requests | JointSteps] = deque()
        self.expires = 0.0
        self.chances = 0
        self.load: m.Load | None = None
        self.has_read_load = True
        self.missed_load = False

    def send(self, replies: list[m.Item]) -> None:
        if self.peer and replies:
            self.peer.send(replies)


class Shard:
    def __init__(
        self,
        factory: envs.Factory,
        settings: Settings,
        incarnation: str,
        vitals: v.Vitals,
        clock: Callable[[], float] = monotonic,
    ) -> None:
        self.used = 0
        self.draining = False
        self._settings, self._incarnation = settings, incarnation
        self._vitals, self._clock = vitals, clock
        self._instances = Instances(factory, settings, vitals)
        self._clients: dict[str, Client] = {}
        self._turns: dict[Client, None] = {}
        self._line = Line()
        self._load_changed = False
        self._load_sent_at = 0.0
        first = self._instances.take(values.EMPTY_DICT, reuse=False)
        self._spaces = envs.encode_spaces(first)
        self._instances.keep(values.EMPTY_DICT, first)

    def receive(self, peer: Peer, requests: list[m.Request]) -> None:
        """Raises ProtocolError if the connection should end."""
        replies: list[m.Item] = []
        if peer.client is None:
            if not requests or not isinstance(requests[0], m.Hello):
                raise ProtocolError("a stream must begin with hello")
            peer.client = self._greet(peer, requests[0], replies)
            requests = requests[1:]
        client = peer.client
        client.has_read_load = True
        try:
            for request in requests:
                if type(request) is m.Steps:
                    self._admit_steps(client, request, replies)
                elif isinstance(request, m.SlotRequest):
                    self._admit(client, request, replies)
                else:
                    self._manage(client, request, replies)
        finally:
            if client.jobs:
                self._turns[client] = None
        if replies or client.missed_load:
            client.missed_load = False
            client.send(replies + self._news(client))

    def disconnect(self, peer: Peer, goodbye: bool) -> None:
        client, peer.client = peer.client, None
        if client and client.peer is peer:
            client.peer = None
            client.expires, client.chances = self._clock() + self._settings.lease, _LAST_CHANCES
            self._line.leave(client.name)
            self._load_changed = True
            if goodbye or not client.slots:
                self._forget(client, abandoned=False)

    def work(self) -> bool:
        """Give one client a turn. Returns whether there is more to do at once."""
        if client := self._next_client():
            del self._turns[client]
            self._take_turn(client)
            if client.jobs:
                self._turns[client] = None
        if self._instances.unwanted:
            self._vitals[v.CLIENT], self._vitals[v.ACTIVITY] = 0.0, v.CALLING
            self._instances.close_one()
        self._vitals[v.BEAT], self._vitals[v.ACTIVITY] = monotonic(), v.IDLE
        if self._load_changed and (
            self._line or self._clock() > self._load_sent_at + _LOAD_SECONDS
        ):
            self._tell_loads()
        return bool(self._instances.unwanted or (self._turns and self._next_client()))

    @property
    def patience(self) -> float:
        """How long `work` may go uncalled when nothing arrives."""
        return _LOAD_SECONDS if self._load_changed else 0.25

    def expire(self) -> None:
        now = self._clock()
        for client in list(self._clients.values()):
            if client.peer is None and now >= client.expires:
                # Its new connection may have waited, unread, behind one long env call.
                client.chances -= 1
                if client.chances < 0:
                    self._forget(client, abandoned=True)
        self._load_changed |= self._line.expire(now)

    def drain(self) -> None:
        self.draining = True
        for client in self._clients.values():
            client.send(self._news(client))

    def close(self) -> None:
        for client in list(self._clients.values()):
            self._forget(client, abandoned=True)
        self._instances.trim(0)
        while self._instances.unwanted:
            self._instances.close_one()

    def _next_client(self) -> Client | None:
        for client in self._turns:
            if not (client.peer and client.peer.congested):
                return client
        return None

    def _admit(self, client: Client, request: m.SlotRequest, replies: list[m.Item]) -> None:
        if (slot := client.slots.get(request.slot)) is None:
            message = f"this client has no slot {request.slot}"
            replies.append(m.Failed(request.slot, request.seq, "request", message))
        elif request.seq == slot.seq + 1 and (slot.reply is not None or not slot.seq):
            slot.seq, slot.reply = request.seq, None
            if not (client.jobs and isinstance(job := client.jobs[-1], Requests)):
                client.jobs.append(job := Requests())
            job.append((slot, request))
        elif request.seq > slot.seq:
            raise ProtocolError(f"request {request.seq} of slot {request.slot} is out of turn")
        elif request.seq == slot.seq and slot.reply is not None:
            reply = slot.reply
            replies.append(
                m.Result(slot.number, slot.seq, *reply) if isinstance(reply, tuple) else reply
            )

    def _admit_steps(self, client: Client, steps: m.Steps, replies: list[m.Item]) -> None:
        if not len(steps.slots) == len(steps.seqs) == len(steps.actions):
            raise ProtocolError("malformed message: the lists of steps differ in length")
        slots = []
        for slot, seq in zip(map(client.slots.get, steps.slots), steps.seqs):  # noqa: B905
            if slot is None or slot.reply is None or seq != slot.seq + 1:
                break
            slot.seq, slot.reply = seq, None
            slots.append(slot)
        if slots:
            client.jobs.append(JointSteps(steps, slots))
        if len(slots) < len(steps.slots):
            for request in steps.items()[len(slots) :]:
                self._admit(client, request, replies)

    def _take_turn(self, client: Client) -> None:
        vitals = self._vitals
        vitals[v.BEAT] = began = monotonic()
        vitals[v.CLIENT], vitals[v.ACTIVITY] = client.mark, v.CALLING
        if client.jobs[0].take_turn(vitals, client.send):
            client.jobs.popleft()
        vitals[v.CALL_SECONDS] += vitals[v.BEAT] - began

    def _greet(self, peer: Peer, hello: m.Hello, replies: list[m.Item]) -> Client:
        if hello.version != VERSION:
            raise ProtocolError(
                f"this shard speaks protocol version {VERSION}, not {hello.version}"
            )
        client = self._clients.setdefault(hello.client, Client(hello.client))
        former, client.peer, client.load = client.peer, peer, None
        if former:
            former.hang_up()
        for number in client.slots.keys() - set(hello.slots):
            self._close(client, number)
        settings = self._settings
        replies.append(
            m.Welcome(
                VERSION,
                self._incarnation,
                settings.env,
                values.encode(settings.kwargs),
                self._spaces,
                settings.client_kwargs,
                settings.slots,
                settings.replayable,
                list(client.slots),
            )
        )
        return client

    def _manage(self, client: Client, request: m.Request, replies: list[m.Item]) -> None:
        if isinstance(request, m.Open):
            # Slot numbers only grow, so a repeated open cannot bring a closed slot back.
            if request.slot > client.newest_slot and self._room(client) > 0:
                client.slots[request.slot] = Slot(
                    request, self._instances, self._vitals, self._settings.replayable
                )
                self._count(+1)
            client.newest_slot = max(client.newest_slot, request.slot)
            granted = request.slot in client.slots
            if not granted:
                client.load = None  # Its idea of the load was wrong.
            replies.append(m.Opened(request.slot, granted))
        elif isinstance(request, m.Close):
            self._close(client, request.slot)
        elif isinstance(request, m.Wait):
            self._line.stand(client.name, request, self._clock())
            self._load_changed = True
        else:
            raise ProtocolError("hello may only begin a stream")

    def _close(self, client: Client, number: int, abandoned: bool = False) -> None:
        if slot := client.slots.pop(number, None):
            slot.close(abandoned)
            self._count(-1)

    def _forget(self, client: Client, abandoned: bool) -> None:
        for number in list(client.slots):
            self._close(client, number, abandoned)
        del self._clients[client.name]
        self._turns.pop(client, None)

    def _count(self, change: int) -> None:
        self._vitals[v.USED] = self.used = self.used + change
        self._load_changed = True

    def _room(self, client: Client) -> int:
        free = self._settings.slots - self.used - self._line.wanted_ahead_of(client.name)
        return 0 if self.draining else max(0, free)

    def _news(self, client: Client) -> list[m.Item]:
        held = len(client.slots)
        load = m.Load(self.used - held, held + self._room(client), self.draining)
        if load == client.load:
            return []
        client.load, client.has_read_load = load, False
        return [load]

    def _tell_loads(self) -> None:
        """At most one unread load for each client, so that none piles up for a paused one."""
        self._load_changed, self._load_sent_at = False, self._clock()
        for client in self._clients.values():
            if client.has_read_load:
                client.send(self._news(client))
            else:
                client.missed_load = True
