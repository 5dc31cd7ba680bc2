"""Moves the core's bytes. The blocking and the asyncio client differ only in how they wait on it.

Streams are read and written by whoever calls `handle` and `flush`. What may block (discovery, a
probe, a dial) runs on a thread of its own and comes back through `post`.
"""

import os
import socket
import threading
import time
import warnings
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import msgspec

from envshard.core.link import Link, Order, State
from envshard.core.pool import Core
from envshard.discovery.source import Source
from envshard.errors import AuthError, EnvShardError, ProtocolError, Unavailable, UsageError
from envshard.net.http import StatusError
from envshard.net.poller import READ, WRITE, Ready, new_poller
from envshard.net.stream import Stream, close_in_forks
from envshard.wire import frames

_STRAGGLER_SECONDS = 2.0
_GOODBYE_SECONDS = 1.0


class Driver:
    def __init__(
        self,
        source: Source,
        min_shards: int,
        timeout: float,
        wait_timeout: float,
        on_new_code: str = "warn",
    ) -> None:
        if on_new_code not in ("warn", "raise"):
            raise ValueError(f"on_new_code must be 'warn' or 'raise', not {on_new_code!r}")
        if not isinstance(min_shards, int) or min_shards < 1:
            raise ValueError(f"min_shards must be an integer of 1 or more, not {min_shards!r}")
        if not (timeout > 0 and wait_timeout > 0):
            raise ValueError("timeout and wait_timeout must be positive numbers of seconds")
        self.core = Core(wait_timeout, accepts_new_code=on_new_code == "warn")
        self.timeout = timeout
        self.closed = False
        self.poller = new_poller()
        self._source, self._min_shards = source, min_shards
        self._pid = os.getpid()
        self._streams: dict[Link, Stream] = {}
        self._by_fd: dict[int, tuple[Link, Stream]] = {}
        self._writing: set[Link] = set()
        self._posted: deque[Callable[[], Any]] = deque()
        self._woken, self._waker = map(close_in_forks, socket.socketpair())
        self._waker.setblocking(False)
        self.poller.register(self._woken.fileno(), READ)
        self._failure: EnvShardError | None = None
        self._connect_by = time.monotonic() + timeout
        self._enough_at = float("inf")
        self._reported_keys: set[str] = set()
        source.start(
            lambda endpoints: self.post(partial(self.core.fleet.discovered, endpoints)),
            lambda error: self.post(partial(setattr, self, "_failure", error)),
        )

    @property
    def is_ours(self) -> bool:
        return self._pid == os.getpid()

    def check_open(self) -> None:
        if self.closed:
            raise UsageError("the pool is closed")
        if self._pid != os.getpid():
            raise UsageError("a pool cannot be used after a fork; open one in this process")

    def post(self, action: Callable[[], Any]) -> None:
        """Have `handle` run `action`. Safe from any thread, and from a finalizer."""
        self._posted.append(action)
        with suppress(OSError):
            self._waker.send(b"!")

    def is_connected(self) -> bool:
        """Whether `connect` may return. Raises why it never will."""
        links, now = self.core.fleet.links.values(), time.monotonic()
        usable = sum(link.usable for link in links)
        if usable >= self._min_shards:
            # A moment for the rest, so that the first vector is spread over all of them.
            self._enough_at = min(self._enough_at, now)
            settled = all(link.usable or link.draining or not link.may_come_up for link in links)
            return settled or now > min(self._enough_at + _STRAGGLER_SECONDS, self._connect_by)
        if error := self._failure or self.core.fleet.hopeless():
            raise error
        if now > self._connect_by:
            raise Unavailable(
                f"{usable} of {self._min_shards} wanted shards of {self._source} were ready after "
                f"{self.timeout:g} s: {self._source.trouble or self.core.fleet.troubles()}"
            )
        return False

    def flush(self) -> None:
        core = self.core
        core.plan()
        while core.fleet.orders:
            order, link = core.fleet.orders.pop(0)
            if order is Order.HANG_UP:
                self._hang_up(link)
            else:
                job = self._probe if order is Order.PROBE else self._dial
                threading.Thread(target=job, args=(link,), name="envshard", daemon=True).start()
        for link, stream in self._streams.items():
            if link.outbox or link.owes_receipt:
                for message in link.take_messages():
                    stream.send(message)
                if stream.unsent:
                    self._watch(link, stream)

    def handle(self, ready: Ready) -> None:
        for fd, events in ready:
            if found := self._by_fd.get(fd):
                link, stream = found
                if link.state is not State.DOWN:
                    self._transfer(link, stream, events)
            elif fd == self._woken.fileno():
                self._woken.recv(4096)
                while self._posted:
                    self._posted.popleft()()
                self.core.stirred = True

    def show_warnings(self) -> None:
        pending = self.core.slots.warnings
        while pending:
            warnings.warn(pending.pop(0), RuntimeWarning, stacklevel=4)

    def close(self) -> None:
        """Say goodbye, so that the shards free our slots without waiting for the lease."""
        if self.closed or not self.is_ours:
            return
        self.closed = True
        for stream in self._streams.values():
            stream.send(frames.NORMAL_CLOSURE, frames.CLOSE)
        deadline = time.monotonic() + _GOODBYE_SECONDS
        for stream in self._streams.values():
            # Closing with unread data would reset the connection, and might lose the goodbye.
            with suppress(OSError), stream.socket:
                while (left := deadline - time.monotonic()) > 0:
                    stream.socket.settimeout(left)
                    stream.flush()
                    if not stream.socket.recv(2**16):
                        break
        self._streams.clear()
        self._source.close()
        for each in (self.poller, self._woken, self._waker):
            each.close()

    def report_repr(self, key: str) -> None:
        if key not in self._reported_keys and len(self._reported_keys) < 1000:
            self._reported_keys.add(key)
            self.core.slots.warnings.append(f"{key} cannot travel, so it arrives as its repr")

    def _transfer(self, link: Link, stream: Stream, events: int) -> None:
        core = self.core
        link.heard_at = time.monotonic()
        try:
            if events & WRITE:
                stream.flush()
                self._watch(link, stream)
            stream.receive()
        except ProtocolError as error:
            core.stirred = True
            core.fleet.reject(link, ProtocolError(f"{link.name}: {error}"))
        except OSError as error:
            core.stirred = True
            if link.state is not State.DOWN:
                core.fleet.hang_up(link, f"its stream broke: {error}")

    def _watch(self, link: Link, stream: Stream) -> None:
        if bool(stream.unsent) != (link in self._writing):
            self._writing ^= {link}
            self.poller.modify(stream.socket.fileno(), READ | WRITE if stream.unsent else READ)

    def _hang_up(self, link: Link) -> None:
        if stream := self._streams.pop(link, None):
            self._writing.discard(link)
            del self._by_fd[stream.socket.fileno()]
            self.poller.unregister(stream.socket.fileno())
            stream.socket.close()

    def _probe(self, link: Link) -> None:
        fleet = self.core.fleet
        try:
            health = self._source.probe(link.endpoint)
        except AuthError as error:
            self.post(partial(fleet.reject, link, error))
        except msgspec.DecodeError:
            message = f"{link.endpoint.url} is not a shard (a gateway serves JSON clients only)"
            self.post(partial(fleet.reject, link, ProtocolError(message)))
        except Exception as error:  # Whatever went wrong, the core must hear of it.
            gone = isinstance(error, ConnectionRefusedError)
            self.post(partial(fleet.probe_failed, link, str(error) or repr(error), gone))
        else:
            self.post(partial(fleet.probed, link, health))

    def _dial(self, link: Link) -> None:
        try:
            sock = self._source.dial(link.endpoint)
        except AuthError as error:
            self.post(partial(self.core.fleet.reject, link, error))
        except Exception as error:  # As above.
            trouble = error.body if isinstance(error, StatusError) else str(error)
            self.post(partial(self.core.fleet.dropped, link, f"it took no stream: {trouble}"))
        else:
            self.post(partial(self._adopt, link, sock))

    def _adopt(self, link: Link, sock: socket.socket) -> None:
        self.flush()  # An order to hang up on the former stream must not hit this one.
        if self.core.fleet.dialled(link):
            take = partial(self.core.receive, link)
            stream = self._streams[link] = Stream(sock, take, client=True)
            self._by_fd[sock.fileno()] = link, stream
            self.poller.register(sock.fileno(), READ)
        else:
            sock.close()
