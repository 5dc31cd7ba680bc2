"""The real clients and real shards, joined by lists instead of sockets, on a clock of our own."""

import itertools
import os
from collections import deque

from envpod import vitals
from envpod.settings import Settings
from envpod.worker.calls.host import run_blocking
from envpod.worker.calls.jobs import Peer
from envpod.worker.calls.served import Served
from envpod.worker.hosts import serial
from envpod.worker.hosts.overlapping import OverlappingHost
from envpod.worker.protocol.shard import Shard
from envshard.client.blob_file import BlobFile
from envshard.client.driver import Driver
from envshard.core.pool import Core
from envshard.core.recovery.fleet import ProbeFailure
from envshard.core.shards.link import Endpoint, Order, Phase
from envshard.core.steps.flights import take_messages
from envshard.formats import RELEASE
from envshard.formats.packing import Buffer
from envshard.net.calls import Waiter
from envshard.protocol import VERSION
from envshard.protocol import messages as m
from envshard.protocol.frames import to_bytes


class Crash(BaseException):
    """Raised by an env to stand for the death of its worker, or of its whole shard."""


class Hang(BaseException):
    """Raised by an env to stand for a call that never returns."""


class OverlapHost(OverlappingHost):
    """Its calls finish in any order, when the world says so."""

    def __init__(self, world, memory):
        self._soon, self._calls, self._coroutines = world.soon, [], world.coroutines
        super().__init__(world.settings, memory, world.settings.concurrency, world.clock)

    def tidy(self):
        self._wait(0)
        return super().tidy()

    def _start(self, call):
        self._calls.append(call)
        self._coroutines.append(call.work)

    def _wait(self, timeout):
        for call in [call for call in self._calls if call.handle is not Hang and self._soon()]:
            try:
                self._finished.append((call, run_blocking(call.work)))
                self._calls.remove(call)
            except Hang:
                call.handle = Hang

    def _cancel(self, call):
        if call in self._calls and call.handle is Hang:
            self._calls.remove(call)
            self._finished.append((call, None))

    def _seconds_run(self, call):
        return 0.0


def new_shard(make_env, settings, incarnation, *clock, memory=None, host_clock=None, host=None):
    memory = memory or vitals.attach()
    host = host or serial.SerialHost(memory, host_clock)
    return Shard(make_env, Served(settings), incarnation, memory, host, *clock)


def hello(client="c"):
    return m.Hello(VERSION, RELEASE, client * 16, [])


def in_buffer(message):
    """As a stream hands a message on: a buffer, and where the message lies in it."""
    data = Buffer(3)
    data.append(message)
    return data, 3, data.size


class Wire(Peer):
    def __init__(self, node):
        super().__init__()
        self.node = node
        self.up, self.down = deque(), deque()

    def send(self, messages):
        self.down += map(to_bytes, messages)

    def hang_up(self):
        if self.node:
            self.node, node = None, self.node
            node.shard.disconnect(self, goodbye=False)
            self.down.append(None)


class Node:
    def __init__(self, world, name):
        self.world, self.name, self.deaths = world, name, []
        self.start_worker()

    def start_worker(self):
        world = self.world
        self.incarnation, self.vitals = f"worker-{next(world.numbers)}", vitals.attach()
        self.shard = new_shard(
            world.make_env,
            world.settings,
            self.incarnation,
            world.clock,
            memory=self.vitals,
            host_clock=world.host_clock,
            host=world.settings.concurrency and OverlapHost(world, self.vitals),
        )


class SimulatedDriver(Driver):
    """Stands in for the sockets and threads, and for nothing above them."""

    def __init__(self, world):
        self.core = Core(10_000, BlobFile(), world.clock, world.clock, world.rng)
        self.timeout, self.closed, self.poller = 10_000, False, self
        self.wires, self._errands, self._world = {}, [], world
        self.flights, self._warnings = self.core.flights, self.core.slots.warnings
        self.waiter, self.wake_at = Waiter(self), 0.0  # So it flushes at every turn.
        self._unread = []
        self._opener, self._posted, self._reported_keys = os.getpid(), deque(), set()
        self._always_readable, other_end = os.pipe()
        os.close(other_end)
        world.drivers.append(self)
        world.publish()

    def fileno(self):
        return self._always_readable

    def poll(self, timeout, _):
        self._world.turn()
        return []

    def post(self, action):
        self._posted.append(action)

    def is_connected(self):
        return sum(link.usable for link in self.core.fleet.links.values()) > 1

    def close(self):
        self.closed = True
        os.close(self._always_readable)

    def handle(self, count):
        core, world = self.core, self._world
        while self._posted:
            self._posted.popleft()()
        for errand in [each for each in self._errands if world.soon()]:
            self._errands.remove(errand)
            self._run_errand(*errand)
        for link, wire in list(self.wires.items()):
            while wire.down and link.phase is not Phase.DOWN and world.soon():
                link.heard_at = world.now
                if message := wire.down.popleft():
                    core.flights.receive(link, *in_buffer(message))
                else:
                    core.fleet.hang_up(link, "cut")

    def flush(self):
        self.core.plan()
        while self.core.fleet.orders:
            order, link = self.core.fleet.orders.pop(0)
            if order is not Order.HANG_UP:
                self._errands.append((order, link))
            elif link in self.wires:
                self.wires.pop(link).hang_up()
        for link, wire in self.wires.items():
            if link.outbox or link.owes_receipt:
                wire.up += map(to_bytes, take_messages(link))

    def _run_errand(self, order, link):
        fleet, node = self.core.fleet, self._world.nodes.get(link.name)
        self.flush()
        if order is Order.PROBE and node:
            health = m.Health(node.name, node.incarnation, True, 0, node.deaths, RELEASE, VERSION)
            fleet.probed(link, health)
        elif order is Order.PROBE:
            fleet.probe_failed(link, "refused", ProbeFailure.REFUSED)
        elif not node:
            fleet.dropped(link, "refused")
        elif fleet.dialled(link):
            self.wires[link] = Wire(node)


class World:
    def __init__(self, make_env, rng, fault, **settings):
        self.make_env, self.rng, self._fault = make_env, rng, fault
        self.settings = Settings("simulated", lease=5, **settings)
        self.now, self.numbers = 0.0, itertools.count()
        self.nodes, self.drivers, self.coroutines = {}, [], []
        self.turns = self.deaths = self._host_seconds = 0

    def close(self):
        """A killed worker leaves calls unawaited, which would warn in some later test."""
        for coroutine in self.coroutines:
            coroutine.close()

    def clock(self):
        return self.now

    @property
    def wires(self):
        return [wire for driver in self.drivers for wire in driver.wires.values()]

    def add_shard(self):
        name = f"shard-{next(self.numbers)}"
        self.nodes[name] = Node(self, name)
        self.publish()

    def publish(self):
        for driver in self.drivers:
            driver.core.fleet.discovered([Endpoint(name, name, name) for name in self.nodes])

    def kill(self, node, whole):
        self.deaths += 1
        for wire in self.wires:
            if wire.node is node:
                wire.hang_up()
        if whole:
            del self.nodes[node.name]
            self.add_shard()
            return
        death = m.Death(node.incarnation, "crashed")
        if node.vitals[vitals.ACTIVITY] != vitals.IDLE:
            death.client, death.slot = (int(node.vitals[i]) for i in (vitals.CLIENT, vitals.SLOT))
        node.deaths.append(death)
        node.start_worker()

    def lose_messages(self):
        """TCP loses messages only by breaking, and then each side loses its own tail."""
        if self.wires and (wire := self.rng.choice(self.wires)).node:
            for _ in range(self.rng.randint(0, len(wire.down))):
                wire.down.pop()
            wire.hang_up()

    def repeat_message(self):
        for wire in self.wires:
            for pipe in (wire.up, wire.down):
                if wire.client and pipe and pipe[0] and self.rng.random() < 0.5:
                    pipe.appendleft(pipe[0])

    def turn(self):
        """Each thing that could happen now may as well be delayed."""
        self.now, self.turns = self.now + 0.02, self.turns + 1
        assert self.turns < 40_000, "a player never finished, or a slot was never freed"
        self._fault(self)
        for wire in self.wires:
            while wire.up and wire.node and self.soon():
                wire.node.shard.scheduler.receive(wire, *in_buffer(wire.up.popleft()))
        for node in list(self.nodes.values()):
            try:
                if self.soon():
                    node.shard.scheduler.work()
                    node.shard.expire()
            except Crash as crash:
                self.kill(node, *crash.args)
            else:
                if node.shard.capacity.draining and not node.shard.capacity.used:
                    self.kill(node, whole=True)

    def host_clock(self):
        """Some calls take long, so that a request is answered in parts."""
        self._host_seconds += self.rng.choice((0, 0, 0.004, 0.03))
        return self._host_seconds

    def soon(self):
        return self.rng.random() < 0.7
