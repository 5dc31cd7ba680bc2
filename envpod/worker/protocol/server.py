"""The worker's loop: sockets from the supervisor on one side, a `Shard` on the other."""

import logging
import os
import select
import socket

from envpod import vitals as v
from envpod.worker import DRAIN, OUT_OF_DESCRIPTORS, RELAYED_CONNECTION, STOP
from envpod.worker.calls.jobs import Peer
from envpod.worker.protocol.capacity import TELLING_SECONDS
from envpod.worker.protocol.shard import Shard
from envshard import processes
from envshard.errors import ProtocolError
from envshard.formats import values
from envshard.net.calls import Waiter, monotonic
from envshard.net.poller import READ, WRITE, new_poller
from envshard.net.stream import Stream, has_peer_vanished
from envshard.protocol import messages as m
from envshard.protocol import websocket
from envshard.protocol.frames import Message

log = logging.getLogger("envpod")

_CONGESTED_BYTES = 2**22
_PING_SECONDS = 5.0
_HELLO_SECONDS = 60.0
_SWEEP_SECONDS = 0.25


class Connection(Peer):
    def __init__(self, sock: socket.socket, server: "Server", is_relayed: bool) -> None:
        super().__init__()
        self.opened_at = monotonic()
        self.stream = Stream(sock, client=False, is_relayed=is_relayed)
        self._server = server
        self._events = READ
        self._fd = sock.fileno()
        server.poller.register(self._fd, self._events)
        server.connections[self._fd] = self

    def send(self, messages: list[Message]) -> None:
        # First, so that what a client has seen stays counted if the worker is killed.
        self._server.scheduler.counts.flush()
        self.stream.send(messages)
        if self.stream.unsent or self._events != READ:
            self._watch()

    def ping(self) -> None:
        """A ping keeps a proxy from ending the stream of a trainer that is busy elsewhere, and
        tells a client that waits for its turn that the stream is alive."""
        if self.client and not self.stream.unsent:
            self.stream.send_control(websocket.PING, b"")
            self._watch()

    def hang_up(self) -> None:
        if self._server.connections.get(self._fd) is self:
            del self._server.connections[self._fd]
            self._server.poller.unregister(self._fd)
            self.stream.close()
            self._server.shard.disconnect(self, self.stream.said_goodbye)

    def on_ready(self, events: int) -> None:
        try:
            if events & WRITE:
                self.stream.flush()
                self._watch()
            reader, has_more = self.stream.reader, events & ~WRITE > 0
            while has_more:
                has_more = self.stream.fill()
                while self.stream.next():
                    self._server.scheduler.receive(self, reader.data, reader.at, reader.stop)
                if self.stream.unsent:  # A pong.
                    self._watch()
        except ProtocolError as error:
            log.warning("ended a stream: %r", str(error))
            self.send([*m.to_messages([m.Refusal(values.printable(str(error)))])])
            self.stream.send_control(websocket.CLOSE, websocket.POLICY_VIOLATION)
            self.hang_up()
        except OSError:
            self.hang_up()

    def _watch(self) -> None:
        """Stops reading from a client that does not read, so its unsent replies stay bounded."""
        self.congested, events = self.stream.unsent > _CONGESTED_BYTES, READ
        if self.stream.unsent:
            events = WRITE | (0 if self.congested else events)
        if events != self._events:
            self._events = events
            self._server.poller.modify(self._fd, events)


class Server:
    def __init__(
        self, shard: Shard, control: socket.socket, vitals: v.Vitals, lease: float
    ) -> None:
        self.shard, self.scheduler = shard, shard.scheduler
        self.connections: dict[int, Connection] = {}
        self.poller = new_poller()
        self.poller.register(control.fileno(), READ)
        self._control = control
        self._orders = select.poll()
        self._orders.register(control, select.POLLIN)
        self._vitals = vitals
        self._ping_seconds, self._ping_at = min(_PING_SECONDS, lease / 4), 0.0

    def run(self, cpu: int | None) -> None:
        """Returns when the supervisor says so, or a drain has emptied the shard."""
        capacity, busy, next_sweep = self.shard.capacity, False, 0.0
        if cpu is not None:
            allowed = sorted(os.sched_getaffinity(0))
            cpu = allowed[cpu % len(allowed)]
        waiter, host_wait = Waiter(self.poller, cpu), self.shard.host.waiter(self.poller.fileno())
        while not capacity.draining or capacity.used:
            timeout = 0 if busy else TELLING_SECONDS if capacity.has_changed else _SWEEP_SECONDS
            if host_wait is not None:
                host_wait(timeout)
                timeout = 0
            for at in range(waiter.wait(timeout)):
                connection = self.connections.get(waiter.fd(at))
                if connection is not None:
                    connection.on_ready(waiter.events(at))
                elif waiter.fd(at) == self._control.fileno() and not self._obey_supervisor():
                    return
            busy = self.scheduler.work()
            if (now := monotonic()) >= next_sweep:
                next_sweep = now + _SWEEP_SECONDS
                self._sweep()

    def _obey_supervisor(self) -> bool:
        """Takes every order that waits, since the next chance may come after a long env call."""
        while self._orders.poll(0):
            order, fds, _, _ = socket.recv_fds(self._control, 1, 1)
            if not order:  # The supervisor was killed. As in any crash, no env is closed.
                processes.kill_descendants(os.getpid())
                os._exit(1)
            if order == STOP:
                return False
            if order == DRAIN:
                self.shard.drain()
            elif not fds:  # The kernel had no descriptor to give the socket.
                os._exit(OUT_OF_DESCRIPTORS)
            else:
                sock = socket.socket(fileno=fds[0])
                sock.set_inheritable(False)
                Connection(sock, self, order == RELAYED_CONNECTION).on_ready(READ)
                self._vitals[v.CONNECTIONS] = len(self.connections)
        return True

    def _sweep(self) -> None:
        now = monotonic()
        if is_ping_due := now >= self._ping_at:
            self._ping_at = now + self._ping_seconds
        for connection in list(self.connections.values()):
            if connection.client is None and now > connection.opened_at + _HELLO_SECONDS:
                connection.on_ready(READ)  # Its hello may have come during a long env call.
                if connection.client is None:
                    connection.hang_up()
            elif has_peer_vanished(connection.stream.socket):
                connection.hang_up()
            elif is_ping_due:
                connection.ping()
        self._vitals[v.CONNECTIONS] = len(self.connections)
        self.shard.expire()
