"""Who gets free slots, and on which shards.

Claims are served in order, and each gets all its slots or none. If a shard refuses one slot, the
claim gives back the others. So nobody holds slots while waiting for more, and claims cannot
deadlock. The first claim that must wait sends the shards a ticket. They then keep freed slots for
that claim, ahead of other clients with later tickets.
"""

import heapq
import random
from collections import deque
from collections.abc import Iterator, Sequence

from envshard.core.shards.link import Link
from envshard.core.slots.state import Claim, Kind, RemoteInstance, Slot
from envshard.protocol import messages as m

_RENEW_SECONDS = 1.0
_URGENT_HEAD_START = 1e6


class Placement:
    def __init__(self, rng: random.Random) -> None:
        self.instances: dict[int, RemoteInstance] = {}  # By their numbers.
        self.is_due = False  # Whether `serve` may have something to do.
        self._last_number = 0
        self._rng = rng
        self._queues: dict[bool, deque[Claim]] = {True: deque(), False: deque()}
        self._wait = m.Wait(0, 0.0)  # What the shards were last told.
        self._renew_at = 0.0

    def __iter__(self) -> Iterator[Claim]:
        for queue in self._queues.values():
            while queue and not queue[0].slots:
                queue.popleft()
            yield from (claim for claim in queue if claim.slots)

    @property
    def is_waiting(self) -> bool:
        return next(iter(self), None) is not None

    def add(self, claim: Claim, first: bool = False) -> None:
        queue, self.is_due = self._queues[claim.urgent], True
        if first:
            queue.appendleft(claim)
        else:
            queue.append(claim)

    def cancel(self, claim: Claim) -> list[Slot]:
        """Returns the slots that were in the claim."""
        self._give_back(claim)
        slots, claim.slots, self.is_due = claim.slots, [], True
        return slots

    def retry(self, claim: Claim) -> None:
        self._give_back(claim)
        self.add(claim, first=True)

    def serve(self, links: Sequence[Link], now: float, wall_time: float) -> None:
        """Open slots for as many claims as fit on `links`, which are all usable."""
        capacity = sum(link.share for link in links)
        waiting = None
        for queue in self._queues.values():
            oversized = []  # Claims that need more shards, and must not hold up the others.
            while queue and waiting is None and links:
                if queue[0].width > capacity:
                    oversized.append(queue.popleft())
                elif self.open(queue[0], links):
                    queue.popleft()
                else:
                    waiting = queue[0]
            queue.extendleft(reversed(oversized))
        self._tell_wait(waiting, links, now, wall_time)

    def open(self, claim: Claim, links: Sequence[Link]) -> bool:
        """Returns whether the claim fits."""
        if (chosen := self._spread(claim, links)) is None:
            return False
        for slot, link in zip(claim.slots, chosen, strict=True):
            self._last_number = number = self._last_number + 1
            is_episode = slot.owner.kind is Kind.EPISODE
            # Up to date, since making a rebuild cuts the log.
            begun = slot.owner.log.journals[slot.index].begun
            request = m.Open(
                number,
                slot.kwargs,
                is_episode,
                slot.width,
                slot.index,
                slot.name,
                begun,
                slot.origin,
            )
            link.open(request, slot.width, resident=not is_episode)
            self.instances[number] = RemoteInstance(link, number, slot, request)
            claim.instances.append(self.instances[number])
        claim.unconfirmed = len(claim.instances)
        return True

    def adopt(self, slot: Slot, link: Link, found: m.Found, repeats: bool) -> RemoteInstance:
        self._last_number = number = self._last_number + 1
        link.open(m.Adopt(found.name, number, found.version, repeats), 1, resident=False)
        self.instances[number] = RemoteInstance(link, number, slot, None)
        return self.instances[number]

    def close(self, instance: RemoteInstance, disowns: bool = False) -> None:
        if self.instances.pop(instance.number, None):
            instance.link.close(instance.number, disowns)
            self.is_due = True

    def _spread(self, claim: Claim, links: Sequence[Link]) -> list[Link] | None:
        """A shard for each slot: evenly, and otherwise the least loaded first."""
        rooms = {link: room for link in links if (room := link.room) > 0}
        if sum(rooms.values()) < claim.width:
            return None
        heap = [(0, link.used, self._rng.random(), link) for link in rooms]
        heapq.heapify(heap)
        chosen: list[Link] = []
        for slot in claim.slots:
            while heap and heap[0][0] + slot.width > rooms[heap[0][3]]:
                heapq.heappop(heap)
            if not heap:
                return None
            taken, used, tie, link = heap[0]
            heapq.heapreplace(heap, (taken + slot.width, used, tie, link))
            chosen.append(link)
        if len(chosen) > 1 and claim.slots[0].owner.kind is Kind.VECTOR:
            # Adjacent rows on one shard are copied in one piece.
            chosen.sort(key=lambda link: link.name)
        return chosen

    def _give_back(self, claim: Claim) -> None:
        for instance in claim.instances:
            self.close(instance)
        claim.instances = []

    def _tell_wait(
        self, claim: Claim | None, links: Sequence[Link], now: float, wall_time: float
    ) -> None:
        """`claim` is the one for which the shards should keep freed slots."""
        wait, is_due = m.Wait(0, 0.0), now >= self._renew_at
        if claim:
            if claim.ticket is None:
                claim.ticket = wall_time - _URGENT_HEAD_START if claim.urgent else wall_time
            wait = m.Wait(claim.width, claim.ticket)
        if self.is_waiting:  # There may be thousands of claims, so they are seldom counted.
            wait.backlog = (0 if is_due else self._wait.backlog) or sum(c.width for c in self)
        if wait != self._wait or (wait.backlog and is_due):
            self._wait = wait
            self._renew_at = now + _RENEW_SECONDS if is_due else self._renew_at
            for link in links:
                link.outbox.append(wait)
