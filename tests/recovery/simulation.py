"""The real core and real shards, joined by lists instead of sockets, on a clock of our own."""

import itertools
from collections import deque

from envpod import vitals
from envpod.settings import Settings
from envpod.worker.shard import Shard
from envshard.core.link import Endpoint, Order, State
from envshard.core.pool import Core
from envshard.wire import messages as m


class Crash(BaseException):
    """Raised by an env to stand for the death of its worker, or of its whole shard."""


class Wire:
    congested = False

    def __init__(self, node, link):
        self.node, self.link, self.client = node, link, None
        self.up, self.down = deque(), deque()

    def send(self, replies):
        self.down += m.encode(replies)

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
        settings = Settings("simulated", slots=world.capacity, lease=5)
        self.shard = Shard(world.make_env, settings, self.incarnation, self.vitals, world.clock)


class World:
    def __init__(self, make_env, rng, clients, capacity):
        self.make_env, self.rng, self.capacity = make_env, rng, capacity
        self.now, self.numbers = 0.0, itertools.count()
        self.cores = [Core(10_000, self.clock, self.clock, rng) for _ in range(clients)]
        self.nodes, self.wires, self.errands = {}, {}, []
        self.deaths = 0

    def clock(self):
        return self.now

    def add_shard(self):
        name = f"shard-{next(self.numbers)}"
        self.nodes[name] = Node(self, name)
        self._publish()

    def kill(self, node, whole):
        self.deaths += 1
        for _, wire in self.wires.values():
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
        if self.wires:
            _, wire = self.rng.choice(list(self.wires.values()))
            if wire.node:
                for _ in range(self.rng.randint(0, len(wire.down))):
                    wire.down.pop()
                wire.hang_up()

    def repeat_message(self):
        for _, wire in self.wires.values():
            for pipe in (wire.up, wire.down):
                if wire.client and pipe and pipe[0] and self.rng.random() < 0.5:
                    pipe.appendleft(pipe[0])

    def turn(self):
        """Each thing that could happen now may as well be delayed."""
        self.now += 0.02
        for core in self.cores:
            self._flush(core)
        for link, (core, wire) in list(self.wires.items()):
            while wire.up and wire.node and self._soon():
                wire.node.shard.receive(wire, m.decode_requests(wire.up.popleft()))
            while wire.down and link.state is not State.DOWN and self._soon():
                link.heard_at = self.now
                if message := wire.down.popleft():
                    core.receive(link, m.decode_replies(message))
                else:
                    core.fleet.hang_up(link, "cut")
        for node in list(self.nodes.values()):
            try:
                if self._soon():
                    node.shard.work()
                    node.shard.expire()
            except Crash as crash:
                self.kill(node, *crash.args)
            else:
                if node.shard.draining and not node.shard.used:
                    self.kill(node, whole=True)

    def _soon(self):
        return self.rng.random() < 0.7

    def _publish(self):
        for core in self.cores:
            core.fleet.discovered([Endpoint(name, name, name) for name in self.nodes])

    def _flush(self, core):
        core.plan()
        while core.fleet.orders:
            order, link = core.fleet.orders.pop(0)
            if order is not Order.HANG_UP:
                self.errands.append((core, order, link))
            elif link in self.wires:
                self.wires.pop(link)[1].hang_up()
        for errand in [each for each in self.errands if each[0] is core and self._soon()]:
            self.errands.remove(errand)
            self._run_errand(*errand)
        for link, (owner, wire) in self.wires.items():
            if owner is core and (link.outbox or link.owes_receipt):
                wire.up += m.encode(link.outbox)
                link.outbox, link.owes_receipt = [], False

    def _run_errand(self, core, order, link):
        node = self.nodes.get(link.name)
        if order is Order.PROBE and node:
            core.fleet.probed(link, m.Health(node.name, node.incarnation, True, 0, node.deaths))
        elif order is Order.PROBE:
            core.fleet.probe_failed(link, "refused", refused=True)
        elif not node:
            core.fleet.dropped(link, "refused")
        elif core.fleet.dialled(link):
            self.wires[link] = core, Wire(node, link)
