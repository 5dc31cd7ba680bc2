"""Counts a shard's slots: who holds them, who may have the free ones, and who must be told."""

import heapq
from collections.abc import Callable, Collection
from operator import attrgetter

from envpod import vitals as v
from envpod.settings import Settings
from envpod.worker.calls.jobs import Client
from envpod.worker.protocol.waitlist import Waitlist
from envshard.protocol import messages as m

TELLING_SECONDS = 0.02  # Changes of load that nobody waits for are sent together, this often.
# The interval grows with the waiting clients, so that the cost does not.
_SECONDS_FOR_A_CLIENT = 0.002
# How many of the largest holders are published, and sent to a waiting client.
_PUBLISHED, _TOLD = 256, 8


class Capacity:
    def __init__(
        self,
        settings: Settings,
        clients: Collection[Client],
        vitals: v.Vitals,
        clock: Callable[[], float],
    ) -> None:
        """`clients` is a live view."""
        self.has_changed = self.draining = False
        self.used = 0
        self.publish: Callable[[list[m.Usage]], None] = lambda _: None
        self._slots, self._share = settings.slots, settings.slots_per_client or settings.slots
        self._clients, self._vitals, self._clock = clients, vitals, clock
        self._waitlist = Waitlist(settings.former_holders, clock())
        self._usages: list[m.Usage] = []
        self._told_at = 0.0
        # By mark: the connected clients that have ever waited.
        self._waiting: dict[int, Client] = {}

    def room(self, client: Client) -> int:
        free = self._waitlist.left_for(client.mark, self._slots - self.used)
        return 0 if self.draining else max(0, min(free, self._share - client.held))

    def count(self, client: Client, change: int) -> None:
        client.held += change
        client.last_numbers, client.last_slots = b"", []
        self._vitals[v.USED] = self.used = self.used + change
        self.has_changed = True
        if change > 0:
            self._waitlist.on_opened(client.mark, change)

    def on_wait(self, client: Client, wait: m.Wait) -> None:
        self._waiting[client.mark] = client
        self._waitlist.join(client.mark, wait, self._share - client.held, self._clock())
        self.has_changed = True

    def on_disconnect(self, client: Client) -> None:
        self._waitlist.leave(client.mark)
        self._waiting.pop(client.mark, None)
        self.has_changed = True

    def expire(self) -> None:
        is_counting_down = any(each.free_in is not None for each in self._usages)
        self.has_changed |= self._waitlist.expire(self._clock()) or is_counting_down

    def news(self, client: Client) -> list[m.Item]:
        """The client's load, unless the client was last sent the same."""
        held = client.held
        usages = self._usages[:_TOLD] if client.mark in self._waitlist else []
        load = m.Load(self.used - held, held + self.room(client), self.draining, usages)
        if load == client.load:
            return []
        client.load, client.has_read_load = load, False
        return [load]

    def tell_changes(self) -> None:
        """Sends each client at most one unread load, so that none piles up for a paused client."""
        now = self._clock()
        for mark in self._waitlist.in_reach(self._slots - self.used) if self._waitlist else ():
            if (client := self._waiting.get(mark)) and self._has_more_room(client):
                self._tell(client)
        if now <= self._told_at + max(TELLING_SECONDS, _SECONDS_FOR_A_CLIENT * len(self._waitlist)):
            return
        self.has_changed, self._told_at = False, now
        self._vitals[v.WANTED] = self._waitlist.backlog
        largest = heapq.nlargest(_PUBLISHED, self._clients, attrgetter("held"))
        usages = [_usage(each, now) for each in largest if each.held]
        if usages != self._usages:
            self._usages = usages
            self.publish(usages)
        for client in self._clients:
            self._tell(client)

    def _has_more_room(self, client: Client) -> bool:
        return not client.load or client.held + self.room(client) > client.load.allowance

    def _tell(self, client: Client) -> None:
        if client.has_read_load:
            client.send(self.news(client))
        else:
            client.missed_load = True


def _usage(client: Client, now: float) -> m.Usage:
    free_in = None if client.peer else round(min(max(0.0, client.expires - now), 2**31))
    return m.Usage(client.name or "unnamed", client.held, free_in, client.mark)
