"""Queues each request's calls as a job, and gives the clients turns at the host."""

from collections.abc import Callable
from typing import Any

from envpod.worker.calls.counts import Counts
from envpod.worker.calls.host import Host
from envpod.worker.calls.jobs import Client, Job, Peer, ShardSlot
from envpod.worker.calls.stepper import Order
from envpod.worker.protocol.capacity import Capacity
from envshard.formats.columns import pack_integers
from envshard.formats.entries import PLAIN_RESET
from envshard.formats.layouts import NO_LAYOUT
from envshard.formats.packing import Buffer
from envshard.protocol import messages as m
from envshard.protocol.frames import Frame, is_frame, pack_flags

_SPARE_JOBS = 64


class Scheduler:
    """Clients take turns at the host, one job after the other."""

    def __init__(
        self, host: Host, capacity: Capacity, counts: Counts, on_items: Callable[[Peer, Any], None]
    ) -> None:
        """`on_items` gets the requests of each message that is no frame."""
        self._host, self._capacity, self.counts, self._on_items = host, capacity, counts, on_items
        self._waiting: list[Client] = []

    def receive(self, peer: Peer, data: Buffer, at: int, stop: int) -> None:
        """Takes one message. Raises ProtocolError if the connection should end."""
        client = peer.client
        if client is None or not is_frame(data, at, stop):
            self._on_items(peer, m.decode_requests(data.view(at, stop - at)))
        else:
            request = client.request
            request.read_request(data, at, stop)
            job, slots = Job(client, request.seq, request.flags), client.find(request)
            if request.shared is not None:
                job.cells = client.mapped.cells(*request.shared)
            self.answer(client, self._admit(job, slots, _orders(request), client.last_numbers))

    def ask(self, client: Client, request: m.Asked) -> list[Any]:
        """Queues the request. Returns the replies that need no call."""
        job = Job(client, request.seq, pack_flags(request.announce))
        slots = [client.slots.get(request.slot)]
        return self._admit(job, slots, [request], pack_integers([request.slot]))

    def answer(self, client: Client, replies: list[Any]) -> None:
        """Call once for each message that has been taken in."""
        client.has_read_load = True
        if replies or client.missed_load:
            client.missed_load = False
            client.send(replies + self._capacity.news(client))

    def work(self) -> bool:
        """Give one client a turn. Returns whether there is more to do at once."""
        if (at := self._next_turn()) >= 0:
            client = self._waiting.pop(at)
            self._host.take_turn(client.jobs)
            client.is_waiting = len(client.jobs) > 0
            if client.is_waiting:
                self._waiting.append(client)
        is_untidy = self._host.tidy()
        self.counts.flush()
        if self._capacity.has_changed:
            self._capacity.tell_changes()
        return is_untidy or self._next_turn() >= 0

    def forget(self, client: Client) -> None:
        if client.is_waiting:
            self._waiting.remove(client)

    def _admit(
        self, job: Job, slots: list[ShardSlot | None], orders: list[Order], numbers: bytes
    ) -> list[Any]:
        client = job.client
        try:
            return job.admit(slots, orders, numbers)
        finally:  # The slots that the job took before an error must be answered too.
            if job.slots:
                # An open slot is in one job at most, so the surplus jobs have only closed slots.
                if len(client.jobs) > 2 * len(client.slots) + _SPARE_JOBS:
                    client.jobs = [each for each in client.jobs if each.has_calls_left()]
                client.jobs.append(job)
                if not client.is_waiting:
                    client.is_waiting = True
                    self._waiting.append(client)

    def _next_turn(self) -> int:
        """The position of the waiting client that goes next, or -1."""
        if not self._host.is_full:
            for at, client in enumerate(self._waiting):
                if client.peer is None or not client.peer.congested:
                    return at
        return -1


def _orders(request: Frame) -> list[Order]:
    # Records lie in the socket's buffer, so they are decoded now. Other actions may be malformed,
    # and are decoded in their call.
    if request.layout is not NO_LAYOUT:
        orders = request.layout.unpack(request.data, request.records_at, request.count)
    else:
        orders = [None] * request.count if request.loose is None else [*request.loose]
    ops = request.data.take(request.ops_at, request.count)
    for row, op in enumerate(ops):
        if op == 1:
            orders[row] = PLAIN_RESET
    if request.listed is not None:
        for row, reset in request.listed.items():
            orders[row] = reset
    return orders
