"""Keeps gateways' episodes, so that one gateway can go on with another's. It does no I/O.

Invariants:
- An episode's slot belongs to one client. When it passes on, other gateways are told first.
- Each step runs once: whoever adopts an episode sends its last step again, and gets the same reply.
"""

from collections import OrderedDict
from collections.abc import Callable, Collection
from itertools import count, islice
from typing import Any

from envpod.worker.calls.jobs import Client, ShardSlot
from envpod.worker.protocol.capacity import Capacity
from envshard.errors import ProtocolError
from envshard.formats import MAX_MESSAGE_BYTES
from envshard.protocol import GATEWAY_NAME
from envshard.protocol import messages as m

_MOST_BYTES = MAX_MESSAGE_BYTES * 3 // 4  # Of one episode, so that `Found` fits a message.
_ENDED_BYTES, _OVERHEAD = 2**26, 2**9
_MOVING_SECONDS = 5.0  # How long a closed episode may take to reach another shard.
_OFFERING_SECONDS, _MOST_OFFERED = 0.5, 4096

_versions = count(1)


class Kept:
    """One kept episode. The shard stores its parts, and never reads them."""

    def __init__(self, name: bytes, client: Client, slot: ShardSlot | None) -> None:
        self.name, self.client, self.slot = name, client, slot
        self.parts: list[bytes] = []
        self.size = self.step = self.version = 0
        self.touched = 0.0
        self.is_answering = self.repeats = False
        self.has_run = False  # Whether step number `step` has run.
        self.step_seq = 0
        self.step_reply: Any = None  # Set once the slot has gone on to another request.

    def see(self, seq: int, order: Any) -> None:
        """Call with each request to the episode's slot, before the request is admitted."""
        slot = self.slot
        if slot is None or slot.reply is None or seq <= slot.seq:
            return
        self.note_reply()
        self.version = next(_versions)
        if not isinstance(order, m.Item):
            self.step_seq, self.has_run = seq, True
            if self.repeats:
                slot.seq, slot.reply, self.repeats = seq, self.step_reply, False

    def note_reply(self) -> None:
        if self.slot and self.slot.seq == self.step_seq > 0:
            self.step_reply = self.slot.reply


class KeptEpisodes:
    def __init__(
        self,
        clients: Collection[Client],
        capacity: Capacity,
        idle: float,
        clock: Callable[[], float],
    ) -> None:
        """`clients` is a live view."""
        self._clients, self._capacity, self._idle, self._clock = clients, capacity, idle, clock
        self._running: dict[bytes, Kept] = {}
        self._ended: OrderedDict[bytes, Kept] = OrderedDict()  # The oldest first.
        self._moved: OrderedDict[bytes, float] = OrderedDict()
        self._ended_bytes, self._offered_at = 0, 0.0

    def receive(self, client: Client, request: m.Keeping, replies: list[Any]) -> Kept | None:
        """Returns an episode whose slot must be closed, if there is one."""
        if isinstance(request, m.Find):
            replies.append(self._find(client, request.name))
        elif isinstance(request, m.Adopt):
            if not self._adopt(client, request):
                replies.append(m.Taken(request.name))
        elif isinstance(request, m.Forget):
            return self._forget(client, request.name)
        elif request.slot:
            return self._keep_running(client, request)
        else:
            self._keep_ended(client, request)
        return None

    def on_closed(self, slot: ShardSlot) -> None:
        kept: Kept | None = slot.kept
        slot.kept = None
        if kept is not None and self._running.get(kept.name) is kept:
            del self._running[kept.name]
            self._moved.pop(kept.name, None)
            self._moved[kept.name] = self._clock()

    def sweep(self) -> list[Kept]:
        """Offers the orphaned episodes to all gateways, and returns those that have waited too
        long."""
        now = self._clock()
        while self._moved and next(iter(self._moved.values())) < now - _MOVING_SECONDS:
            self._moved.popitem(last=False)
        while self._ended and next(iter(self._ended.values())).touched < now - self._idle:
            self._drop_ended(next(iter(self._ended)))
        if now < self._offered_at + _OFFERING_SECONDS:
            return []
        self._offered_at = now
        departed = (client for client in self._clients if client.peer is None)
        orphans = [slot.kept for each in departed for slot in each.slots.values() if slot.kept]
        if names := [kept.name for kept in islice(orphans, _MOST_OFFERED)]:
            self._tell_gateways(m.Orphans(names), None)
        return [kept for kept in orphans if kept.touched < now - self._idle]

    def _find(self, client: Client, name: bytes) -> m.Found:
        if (kept := self._running.get(name) or self._ended.get(name)) is None:
            return m.Found(name, "moved" if name in self._moved else "unknown")
        if _is_busy(kept, client):
            return m.Found(name, "busy")
        return m.Found(
            name, "running" if kept.slot else "ended", kept.version, kept.step, kept.parts
        )

    def _adopt(self, client: Client, request: m.Adopt) -> bool:
        kept, is_new = self._running.get(request.name), request.slot > client.newest_slot
        client.newest_slot = max(client.newest_slot, request.slot)
        if not (is_new and kept and kept.slot and kept.version == request.version):
            return False
        if _is_busy(kept, client):
            return False
        self._tell_gateways(m.Taken(kept.name), client)
        kept.note_reply()
        former, slot = kept.slot, ShardSlot(request.slot, kept.slot.width, kept.slot.runner)
        del kept.client.slots[former.number]
        self._capacity.count(kept.client, -slot.width)
        client.slots[slot.number], former.closed, slot.kept = slot, True, kept
        self._capacity.count(client, slot.width)
        kept.client, kept.slot, kept.version, kept.step_seq = client, slot, next(_versions), 0
        kept.repeats, kept.is_answering = request.repeats and kept.has_run, False
        return True

    def _forget(self, client: Client, name: bytes) -> Kept | None:
        kept, ended = self._running.pop(name, None), self._drop_ended(name)
        self._moved.pop(name, None)
        if kept or ended:
            self._tell_gateways(m.Taken(name), client)
        return kept

    def _keep_running(self, client: Client, request: m.Keep) -> Kept | None:
        # Another gateway has adopted the episode.
        if (slot := client.slots.get(request.slot)) is None:
            return None
        replaced = None
        if slot.kept is None:
            replaced = self._forget(client, request.name)
            slot.kept = self._running[request.name] = Kept(request.name, client, slot)
        self._update(slot.kept, request)
        return replaced

    def _keep_ended(self, client: Client, request: m.Keep) -> None:
        name = request.name
        kept = self._running.get(name) or self._ended.get(name)
        if kept and kept.slot and kept.client is not client:
            return
        if request.replaces:
            self._running.pop(name, None)
            kept = Kept(name, client, None)
        if kept and not kept.slot:
            self._drop_ended(name)
            self._update(kept, request)
            self._ended[name] = kept
            self._ended_bytes += kept.size + _OVERHEAD
        while self._ended_bytes > _ENDED_BYTES:
            self._drop_ended(next(iter(self._ended)))

    def _update(self, kept: Kept, request: m.Keep) -> None:
        size = (0 if request.replaces else kept.size) + sum(len(p) + 64 for p in request.parts)
        if size > _MOST_BYTES:
            raise ProtocolError("an episode is too large to keep")
        if request.replaces:
            kept.parts = []
        kept.parts += request.parts
        kept.has_run &= request.step == kept.step
        kept.size, kept.step, kept.is_answering = size, request.step, request.is_answering
        kept.version, kept.touched = next(_versions), self._clock()

    def _drop_ended(self, name: bytes) -> Kept | None:
        if kept := self._ended.pop(name, None):
            self._ended_bytes -= kept.size + _OVERHEAD
        return kept

    def _tell_gateways(self, item: m.Item, but: Client | None) -> None:
        for client in self._clients:
            is_reading = client.peer and not (client.peer.congested and type(item) is m.Orphans)
            if is_reading and client is not but and client.name.startswith(GATEWAY_NAME):
                client.send([item])


def _is_busy(kept: Kept, asking: Client) -> bool:
    is_answering = kept.is_answering and kept.client.peer is not None and kept.client is not asking
    return is_answering or (kept.slot is not None and kept.slot.reply is None)
