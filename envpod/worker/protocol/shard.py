"""The shard's side of the protocol, with no I/O: who its clients are, and which slots they hold.

Invariants:
- A slot belongs to one client id and outlives that client's connection by the lease. A
  gateway's may pass to another: see kept.py.
- The slots in use never pass the capacity, and free ones go to the oldest waiting ticket first.
"""

import logging
from collections.abc import Callable
from functools import partial
from time import monotonic
from typing import Any

from envpod import vitals as v
from envpod.worker.calls.counts import Counts
from envpod.worker.calls.host import Host
from envpod.worker.calls.instances import Instances
from envpod.worker.calls.jobs import Client, Peer, ShardSlot
from envpod.worker.calls.runner import Runner
from envpod.worker.calls.served import Served
from envpod.worker.calls.stepper import Setup
from envpod.worker.envs import adapting
from envpod.worker.hosts.process.remote import RemoteRunner
from envpod.worker.hosts.threads import ThreadHost
from envpod.worker.patches import torch_random
from envpod.worker.protocol.capacity import Capacity
from envpod.worker.protocol.kept import KeptEpisodes
from envpod.worker.protocol.scheduler import Scheduler
from envshard.errors import ProtocolError
from envshard.formats import values
from envshard.protocol import GATEWAY_NAME, HTTP_NAME
from envshard.protocol import messages as m
from envshard.sandbox import site

log = logging.getLogger("envpod")

_LAST_CHANCES = 3


class Shard:
    def __init__(
        self,
        factory: adapting.Factory,
        served: Served,
        incarnation: str,
        vitals: v.Vitals,
        host: Host,
        clock: Callable[[], float] = monotonic,
    ) -> None:
        self.host, self._served, settings = host, served, served.settings
        self._settings, self._incarnation = settings, incarnation
        self._vitals, self._clock = vitals, clock
        self._instances = Instances(factory, settings, host)
        self._clients: dict[str, Client] = {}
        self._counts = Counts(vitals)
        # Envs that were handed over. They are held so that their finalizers do not run.
        self._disowned: list[Any] = []
        first = self._instances.take(values.EMPTY_DICT)
        host.run(first, first.describe_to(served))
        host.discard(first)  # Some emulators allow only one instance, which must be a client's.
        host.close()
        if not served.description.may_overlap:
            host.concurrency = 1
        self.capacity = Capacity(settings, self._clients.values(), vitals, clock)
        self.scheduler = Scheduler(host, self.capacity, self._counts, self.receive)
        self._kept = KeptEpisodes(self._clients.values(), self.capacity, settings.idle, clock)
        self._warned: dict[str, set[str]] = {}  # By a client's secret: what it was warned of.

    def receive(self, peer: Peer, requests: list[m.Request]) -> None:
        """For a message that is no frame. Raises ProtocolError if the connection should end."""
        replies: list[Any] = []
        if peer.client is None:
            if not requests or not isinstance(requests[0], m.Hello):
                raise ProtocolError("a stream must begin with hello")
            peer.client = self._greet(peer, requests[0], replies)
            requests = requests[1:]
        client = peer.client
        for request in requests:
            if isinstance(request, m.Asked):
                replies += self.scheduler.ask(client, request)
            elif isinstance(request, m.Keeping):
                if (kept := self._kept.receive(client, request, replies)) and kept.slot:
                    self._close(kept.client, kept.slot.number)
            else:
                self._manage(client, request, replies)
        self.scheduler.answer(client, replies)

    def disconnect(self, peer: Peer, goodbye: bool) -> None:
        client, peer.client = peer.client, None
        if client and client.peer is peer:
            client.peer = None
            client.expires, client.chances = self._clock() + self._settings.lease, _LAST_CHANCES
            self.capacity.on_disconnect(client)
            if goodbye or not client.slots:
                self._release(client, abandoned=False)

    def expire(self) -> None:
        now = self._clock()
        for client in list(self._clients.values()):
            if client.peer is None and now >= client.expires:
                # The client's new connection may have waited, unread, behind one long env call.
                client.chances -= 1
                if client.chances < 0:
                    self._end_lease(client)
        for kept in self._kept.sweep():
            assert kept.slot
            self._vitals[v.ABANDONED_BY_GATEWAYS] += 1
            self._close(kept.client, kept.slot.number, abandoned=True)
        self.capacity.expire()
        self._instances.expire(now)
        if not self._settings.is_isolated:
            torch_random.swaps.look()
        if torch_random.swaps.has_seen_use and isinstance(self.host, ThreadHost):
            self._warn_once("torch", torch_random.THREADS_WARNING)
        if warning := site.current.take_warning():
            self._warn_once("sandbox", warning)

    def drain(self) -> None:
        self.capacity.draining = True
        for client in self._clients.values():
            client.send(self.capacity.news(client))

    def close(self) -> None:
        self.drain()  # So that no client takes this for a crash, which would have closed nothing.
        for client in list(self._clients.values()):
            for number in list(client.slots):
                self._close(client, number, abandoned=True)
            self._release(client, abandoned=True)
        self._instances.trim(0)
        self.host.close()

    def _warn_once(self, topic: str, warning: str) -> None:
        for client in self._clients.values():
            topics = self._warned.setdefault(client.secret, set())
            if topic not in topics:
                topics.add(topic)
                client.send([m.Caution(warning)])

    def _greet(self, peer: Peer, hello: m.Hello, replies: list[m.Item]) -> Client:
        m.check_client(hello.version, hello.release)
        client = self._clients.setdefault(hello.client, Client(hello.client))
        former, client.peer, client.load = client.peer, peer, None
        client.name, self.capacity.has_changed = hello.name, True
        if former:
            former.hang_up()
        for number in client.slots.keys() - set(hello.slots):
            self._close(client, number)
        replies.append(self._served.welcome(self._incarnation, [*client.slots], self.host))
        return client

    def _manage(self, client: Client, request: m.Request, replies: list[m.Item]) -> None:
        if isinstance(request, m.Open):
            # Slot numbers only grow, so a repeated open cannot bring a closed slot back.
            if request.slot > client.newest_slot and self.capacity.room(client) >= request.width:
                self._open(client, request)
            client.newest_slot = max(client.newest_slot, request.slot)
            granted = request.slot in client.slots
            if not granted:
                client.load = None  # The client's idea of the load was wrong.
            replies.append(m.Opened(request.slot, granted))
        elif isinstance(request, m.Close):
            slot, confirm = client.slots.get(request.slot), isinstance(request, m.CloseAndConfirm)
            if confirm and slot and not slot.runner.reusable:
                slot.runner.instance.on_closed = partial(client.send, [m.Closed(request.slot)])
            elif confirm:
                replies.append(m.Closed(request.slot))
            self._close(client, request.slot)
        elif isinstance(request, m.Handover):
            if slot := client.slots.get(request.slot):
                slot.runner.is_handed_over = request.is_replaced and not self._settings.replayable
        elif isinstance(request, m.Lost):
            self._vitals[v.LOST[request.cause]] += request.count
        elif isinstance(request, m.Wait):
            if count := max(request.count, request.backlog):
                used = self.capacity.used, self._settings.slots
                log.warning("%r waits for %d slots; %d of %d are in use", client.name, count, *used)
            self.capacity.on_wait(client, request)
        else:
            raise ProtocolError("hello may only begin a stream")

    def _open(self, client: Client, request: m.Open) -> None:
        # Behind an HTTP front, each episode may be another user's.
        reuse = request.reuse and not client.name.startswith((GATEWAY_NAME, HTTP_NAME))
        instance = self._instances.take(
            request.kwargs, request.width, client.secret if reuse else None
        )
        label = request.slot if request.index is None else request.index
        setup = Setup(label, request.reuse, request.name, request.begun, request.origin)
        kind = RemoteRunner if self._settings.is_isolated else Runner
        runner = kind(instance, self._counts, setup, self._served)
        client.slots[request.slot] = ShardSlot(request.slot, request.width, runner)
        self.capacity.count(client, request.width)
        self._instances.trim(self._settings.slots - self.capacity.used)

    def _close(self, client: Client, number: int, abandoned: bool = False) -> None:
        if slot := client.slots.pop(number, None):
            slot.closed, runner = True, slot.runner
            self._kept.on_closed(slot)
            client.mapped.clear()  # The slot's vector may have ended.
            if runner.is_handed_over:  # Closing the env would end what its copy now owns.
                self._disowned.append(runner.instance.env)
                runner.instance.env = runner.instance.first = None
            is_whole = runner.instance.env is not None and not (abandoned or slot.in_call)
            is_wanted = self._settings.reuse and runner.reusable and runner.instance.user
            if is_whole and is_wanted and runner.instance.can_reuse:
                self._instances.keep(runner.instance, self._clock())
            else:
                self._instances.discard(runner.instance)
            self.capacity.count(client, -slot.width)

    def _end_lease(self, client: Client) -> None:
        if count := sum(slot.width for slot in client.slots.values() if not slot.kept):
            log.warning("the lease of %r ran out, on %d slots", client.name, count)
            if client.name.startswith(GATEWAY_NAME):
                self._vitals[v.ABANDONED_BY_GATEWAYS] += count
        self._release(client, abandoned=True)

    def _release(self, client: Client, abandoned: bool) -> None:
        """Closes the client's slots and forgets it, unless others may adopt its episodes."""
        for number in [number for number, slot in client.slots.items() if not slot.kept]:
            self._close(client, number, abandoned)
        if client.slots:
            return
        self._instances.forget(client.secret)
        del self._clients[client.secret]
        self._warned.pop(client.secret, None)
        self.scheduler.forget(client)
