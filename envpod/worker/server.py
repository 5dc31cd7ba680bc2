"""The worker's loop: sockets from the supervisor on one side, a `Shard` on the other."""

import logging
import selectors
import socket
from time import monotonic

from envpod import vitals as v
from envpod.worker import DRAIN
from envpod.worker.shard import Client, Shard
from envpod.worker.waking import on_own_cpu
from envshard.errors import ProtocolError
from envshard.net.stream import Stream
from envshard.wire import frames, values
from envshard.wire import messages as m

log = logging.getLogger("envpod")

_CONGESTED_BYTES = 2**22


class Connection:
    def __init__(self, sock: socket.socket, server: "Server") -> None:
        self.client: Client | None = None
        self.congested = False
        self.stream = Stream(sock, client=False)
        self._server = server
        self._events = selectors.EVENT_READ
        server.selector.register(sock, self._events, self)

    def send(self, replies: list[m.Item]) -> None:
        for message in m.encode(replies):
            self.stream.send(message)
        if self.stream.unsent or self._events != selectors.EVENT_READ:
            self._watch()

    def hang_up(self) -> None:
        if self in self._server.connections:
            self._server.connections.remove(self)
            self._server.selector.unregister(self.stream.socket)
            self.stream.socket.close()
            self._server.shard.disconnect(self, self.stream.said_goodbye)

    def on_ready(self, events: int) -> None:
        try:
            if events & selectors.EVENT_WRITE:
                self.stream.flush()
                self._watch()
            if events & selectors.EVENT_READ:
                self.stream.receive(self._take)
                if self.stream.unsent:  # A pong.
                    self._watch()
        except ProtocolError as error:
            log.warning("ended a stream: %r", str(error))
            self.send([m.Refusal(values.printable(str(error)))])
            self.stream.send(frames.POLICY_VIOLATION, frames.CLOSE)
            self.hang_up()
        except OSError:
            self.hang_up()

    def _take(self, message: bytes | memoryview) -> None:
        self._server.shard.receive(self, m.decode_requests(message))

    def _watch(self) -> None:
        """A client that does not read is not read from, so what is kept for it stays bounded."""
        self.congested, events = self.stream.unsent > _CONGESTED_BYTES, selectors.EVENT_READ
        if self.stream.unsent:
            events = selectors.EVENT_WRITE | (0 if self.congested else events)
        if events != self._events:
            self._events = events
            self._server.selector.modify(self.stream.socket, events, self)


class Server:
    def __init__(self, shard: Shard, control: socket.socket, vitals: v.Vitals) -> None:
        self.shard = shard
        self.connections: set[Connection] = set()
        self.selector = selectors.DefaultSelector()
        self.selector.register(control, selectors.EVENT_READ)
        self._control = control
        self._vitals = vitals

    def run(self, cpu: int | None) -> None:
        """Returns when the supervisor hangs up, or a drain has emptied the shard."""
        shard, busy, next_sweep = self.shard, False, 0.0
        select = self.selector.select
        poll = select if cpu is None else on_own_cpu(select, cpu)
        wait = shard.host.waiter(self.selector.fileno(), poll)
        while shard.used or not shard.draining:
            for key, events in wait(0 if busy else shard.patience):
                if key.data is None:
                    if not self._obey_supervisor():
                        return
                elif key.data in self.connections:
                    key.data.on_ready(events)
            busy = shard.work()
            if monotonic() >= next_sweep:
                next_sweep = monotonic() + 0.25
                self._sweep()

    def _obey_supervisor(self) -> bool:
        order, fds, _, _ = socket.recv_fds(self._control, 1, 1)
        if order == DRAIN:
            self.shard.drain()
        for fd in fds:
            sock = socket.socket(fileno=fd)
            sock.set_inheritable(False)
            self.connections.add(Connection(sock, self))
            self._vitals[v.CONNECTIONS] = len(self.connections)
        return bool(order)

    def _sweep(self) -> None:
        for connection in [each for each in self.connections if each.stream.peer_vanished()]:
            connection.hang_up()
        self._vitals[v.CONNECTIONS] = len(self.connections)
        self.shard.expire()
