"""Does the core's I/O. The blocking and the asyncio client differ only in how they wait for it.

Streams are read and written by whoever calls `handle` and `flush`. Work that may block runs on
other threads, and its results come back through `post`.
"""

import os
import socket
import sys
import warnings
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from envshard.client.blob_file import BlobFile
from envshard.client.dialer import Dialer
from envshard.client.options import PoolOptions
from envshard.client.startup import Startup
from envshard.core.pool import Core
from envshard.core.shards.link import Endpoint, Link, Order
from envshard.core.steps.flights import take_messages
from envshard.errors import ProtocolError, UsageError
from envshard.net.calls import Waiter, await_readable, current_cpu, monotonic
from envshard.net.poller import READ, WRITE, new_poller
from envshard.net.stream import IS_UNIX, Stream, close_in_forks
from envshard.protocol import websocket
from envshard.recording.write.recorder import Recorder
from envshard.targets.source import Source

_GOODBYE_SECONDS = 1.0

_pid = os.getpid()  # Cached, since `getpid` would be a system call at each step.


def _note_fork() -> None:
    global _pid
    _pid = os.getpid()


if IS_UNIX:
    os.register_at_fork(after_in_child=_note_fork)


class Driver:
    def __init__(self, source: Source, options: PoolOptions) -> None:
        self.core = core = Core(
            options.wait_timeout,
            BlobFile(),
            accepts_new_code=options.on_new_code == "warn",
            name=options.client_name(),
        )
        self.timeout = options.timeout
        self.closed = False
        self.poller = new_poller()
        self.waiter = Waiter(self.poller)
        self.flights, self._warnings = core.flights, core.slots.warnings
        self.wake_at = 0.0  # When `flush` is due, at the latest.
        self.source, self.options = source, options
        self._startup = startup = Startup(source, core.fleet, options)
        self._dialer = Dialer(source, core.fleet, self.post, self._adopt)
        self._opener = _pid
        self._streams: dict[Link, Stream] = {}
        self._by_fd: dict[int, tuple[Link, Stream]] = {}
        self._writing: set[Link] = set()
        self._posted: deque[Callable[[], Any]] = deque()
        self._woken, self._waker = map(close_in_forks, socket.socketpair())
        self._waker.setblocking(False)
        self.poller.register(self._woken.fileno(), READ)
        self._reported_keys: set[str] = set()
        self._recorder = options.record and Recorder(options.record, core, options.client_name())

        core.fleet.is_local = source.is_local

        def on_listed(endpoints: list[Endpoint]) -> None:
            core.fleet.may_grow = source.is_autoscaled
            self.post(partial(core.fleet.discovered, endpoints, source.gone))

        source.shards_needed = lambda: (
            int(core.needs_a_shard) if startup.is_over else options.min_shards
        )
        source.start(
            on_listed, lambda error: self.post(partial(setattr, startup, "failure", error))
        )

    @property
    def is_ours(self) -> bool:
        return self._opener == _pid

    def check_open(self) -> None:
        if self.closed:
            raise UsageError("the pool is closed")
        if self._opener != _pid:
            raise UsageError("a pool cannot be used after a fork; open one in this process")

    def post(self, action: Callable[[], Any]) -> None:
        """Have `handle` run `action`. Safe from any thread, and from a finalizer."""
        self._posted.append(action)
        with suppress(OSError):
            self._waker.send(b"!")

    def is_connected(self) -> bool:
        return self._startup.is_connected()

    def flush(self) -> None:
        core = self.core
        core.plan()
        while core.fleet.orders:
            order, link = core.fleet.orders.pop(0)
            if order is Order.HANG_UP:
                self._hang_up(link)
            else:
                self._dialer.start(order, link)
        self.flights.needs_plan, self.wake_at = False, core.wake_at
        self._send()

    def flush_steps(self, patience: float) -> None:
        """Like `flush`, for a caller that has asked nothing of the control plane.

        A wake-up costs as much as a cheap step, and the last shard asked is the last to answer. So
        after sending, this waits for that shard alone, for up to `patience` seconds.
        """
        if self.flights.needs_plan or monotonic() >= self.wake_at:
            self.flush()
        elif (last := self._send()) >= 0 and patience and not self._writing:
            await_readable(last, patience)

    def handle(self, count: int) -> None:
        """Handles the `count` descriptors that the `waiter` has found ready."""
        for at in range(count):
            if (found := self._by_fd.get(self.waiter.fd(at))) is not None:
                self._transfer(found[0], found[1], self.waiter.events(at))
            elif self.waiter.fd(at) == self._woken.fileno():
                self._woken.recv(4096)
                while self._posted:
                    self._posted.popleft()()
                self.flights.needs_plan = True

    def show_warnings(self) -> None:
        if not self._warnings:
            return
        # A fixed `stacklevel` would be wrong, since compiled functions have no frames.
        level, frame = 1, sys._getframe()
        while frame.f_back and frame.f_globals.get("__name__", "").startswith("envshard."):
            level, frame = level + 1, frame.f_back
        while self._warnings:
            warnings.warn(self._warnings.popleft(), RuntimeWarning, stacklevel=level)

    def close(self) -> None:
        """Say goodbye, so that the shards free our slots without waiting for the lease."""
        if self.closed or not self.is_ours:
            return
        self.closed = True
        self.core.origins.close()
        for stream in self._streams.values():
            stream.send_control(websocket.CLOSE, websocket.NORMAL_CLOSURE)
        deadline = monotonic() + _GOODBYE_SECONDS
        for stream in self._streams.values():
            stream.await_goodbye(deadline)
        self._streams.clear()
        if self._recorder:
            self._recorder.close()
        self.source.close()
        for each in (self.poller, self._woken, self._waker):
            each.close()

    def report_repr(self, key: str) -> None:
        if key not in self._reported_keys and len(self._reported_keys) < 1000:
            self._reported_keys.add(key)
            self.core.slots.warnings.append(f"{key} cannot travel, so it arrives as its repr")

    def _send(self) -> int:
        """Empties the outboxes. Returns the descriptor that was written last.

        A local shard on our own CPU comes last, since it may preempt us as soon as it wakes.
        """
        cpu, beside, last = current_cpu(), None, -1
        for link, stream in self._streams.items():
            if link.outbox or link.owes_receipt:
                if link.cpu == cpu and beside is None:
                    beside = link
                else:
                    last = self._write(link, stream)
        return last if beside is None else self._write(beside, self._streams[beside])

    def _write(self, link: Link, stream: Stream) -> int:
        stream.send(take_messages(link))
        if stream.unsent:
            self._watch(link, stream)
        return stream.fd

    def _transfer(self, link: Link, stream: Stream, events: int) -> None:
        if link.is_down:
            return
        link.heard_at, reader = monotonic(), stream.reader
        try:
            if events & WRITE:
                stream.flush()
                self._watch(link, stream)
            has_more = True
            while has_more:
                has_more = stream.fill()
                while stream.next() and not link.is_down:
                    self.flights.receive(link, reader.data, reader.at, reader.stop)
        except ProtocolError as error:
            self.flights.needs_plan = True
            self.core.fleet.reject(link, ProtocolError(f"{link.name}: {error}"))
        except OSError as error:
            self.flights.needs_plan = True
            if not link.is_down:
                self.core.fleet.hang_up(link, f"its stream broke: {error}")

    def _watch(self, link: Link, stream: Stream) -> None:
        if bool(stream.unsent) != (link in self._writing):
            self._writing ^= {link}
            self.poller.modify(stream.socket.fileno(), READ | WRITE if stream.unsent else READ)

    def _hang_up(self, link: Link) -> None:
        if stream := self._streams.pop(link, None):
            self._writing.discard(link)
            del self._by_fd[stream.socket.fileno()]
            self.poller.unregister(stream.socket.fileno())
            stream.close()

    def _adopt(self, link: Link, sock: socket.socket) -> None:
        self.flush()  # An order to hang up on the former stream must not hit this one.
        if self.core.fleet.dialled(link):
            stream = self._streams[link] = Stream(sock, client=True)
            self._by_fd[sock.fileno()] = link, stream
            self.poller.register(sock.fileno(), READ)
        else:
            sock.close()
