"""Who gets free slots, and on which shards.

Claims are served in order, each whole or not at all: one that is refused gives back the rest.
So nobody holds slots while waiting for more, and claims cannot deadlock. The first claim that must
wait takes a ticket, by which the shards keep freed slots for it against other clients.
"""

import heapq
import random
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from envshard.core.link import Link
from envshard.core.slot import Home, Slot
from envshard.wire import messages as m

_RENEW_SECONDS = 1.0
_URGENT_HEAD_START = 1e6


@dataclass(eq=False)
class Claim:
    slots: list[Slot]
    since: float
    timeout: float
    urgent: bool = False  # For an episode under way, which goes ahead of new ones.
    optional: bool = False  # For a move, which is given up instead of waiting.
    homes: list[Home] = field(default_factory=list)
    unconfirmed: int = 0
    ticket: float | None = None


class Placement:
    def __init__(self, rng: random.Random) -> None:
        self._rng = rng
        self._queues: dict[bool, deque[Claim]] = {True: deque(), False: deque()}
        self._wait = m.Wait(0, 0.0)
        self._renew_at = 0.0

    def __iter__(self) -> Iterator[Claim]:
        for queue in self._queues.values():
            while queue and not queue[0].slots:
                queue.popleft()
            yield from (claim for claim in queue if claim.slots)

    def add(self, claim: Claim, first: bool = False) -> None:
        for slot in claim.slots:
            slot.claim = claim
        queue = self._queues[claim.urgent]
        queue.insert(0 if first else len(queue), claim)

    def cancel(self, claim: Claim) -> list[Slot]:
        """Returns the slots that were in it."""
        self._give_back(claim)
        slots, claim.slots = claim.slots, []
        for slot in slots:
            slot.claim = None
        return slots

    def retry(self, claim: Claim) -> None:
        self._give_back(claim)
        self.add(claim, first=True)

    def serve(self, links: Sequence[Link], now: float, wall_time: float) -> None:
        """Open slots for as many claims as fit on `links`, which are all usable."""
        room = sum(max(0, link.room) for link in links)
        capacity = sum(link.capacity for link in links)
        waiting = None
        for queue in self._queues.values():
            oversized = []  # They wait for more shards, and must not hold up the others meanwhile.
            while queue and waiting is None and links:
                claim = queue[0]
                if len(claim.slots) > capacity:
                    oversized.append(queue.popleft())
                elif len(claim.slots) > room:
                    waiting = claim
                else:
                    room -= len(claim.slots)
                    self.open(queue.popleft(), links)
            queue.extendleft(reversed(oversized))
        self._stand_in_line(waiting, links, now, wall_time)

    def open(self, claim: Claim, links: Sequence[Link]) -> None:
        """Spread the claim evenly, and otherwise prefer the least loaded shard."""
        heap = [(0, link.used, self._rng.random(), link) for link in links if link.room > 0]
        heapq.heapify(heap)
        for slot in claim.slots:
            taken, _, tie, link = heapq.heappop(heap)
            slot.claim = claim
            claim.homes.append(link.open(slot))
            if link.room > 0:
                heapq.heappush(heap, (taken + 1, link.used, tie, link))
        claim.unconfirmed = len(claim.homes)

    def _give_back(self, claim: Claim) -> None:
        for home in claim.homes:
            home.link.close(home)
        claim.homes = []

    def _stand_in_line(
        self, claim: Claim | None, links: Sequence[Link], now: float, wall_time: float
    ) -> None:
        wait = m.Wait(0, 0.0)
        if claim:
            if claim.ticket is None:
                claim.ticket = wall_time - _URGENT_HEAD_START * claim.urgent
            wait = m.Wait(len(claim.slots), claim.ticket)
        if wait != self._wait or (claim and now >= self._renew_at):
            self._wait, self._renew_at = wait, now + _RENEW_SECONDS
            for link in links:
                link.outbox.append(wait)


def lighter_than(link: Link, usable: Sequence[Link]) -> Link | None:
    """Where one of this link's vector slots should go to even the load, if anywhere."""
    with_room = (each for each in usable if each.room > 0)
    lightest = min(with_room, key=lambda each: each.residents, default=link)
    return lightest if lightest.residents < link.residents - len(link.leaving) - 1 else None
