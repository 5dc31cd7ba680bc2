"""The clients that wait for slots. Waiting holds no slot, and all shards order the list alike."""

import math
from bisect import bisect_left, insort
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from envshard.protocol import messages as m

_WAIT_SECONDS = 3.0  # A place lapses unless renewed, so a stopped client blocks nobody.
_RETURN_SECONDS = 5.0  # How long a new worker keeps slots for the clients of the one before.
_FIRST = -math.inf


@dataclass(slots=True)
class _Place:
    count: int
    ticket: float
    backlog: int
    until: float


class Waitlist:
    """A client is known by its mark."""

    def __init__(self, former_holders: Mapping[int, int], now: float) -> None:
        """Clients whose episodes died with the last worker go ahead of any newcomer."""
        self._places = {
            client: _Place(count, _FIRST, 0, now + _RETURN_SECONDS)
            for client, count in former_holders.items()
        }
        # The tickets of the clients that want slots of this shard, in order.
        self._order = sorted((_FIRST, client) for client in self._places)

    def __len__(self) -> int:
        return len(self._places)

    def __contains__(self, client: int) -> bool:
        return client in self._places and self._places[client].ticket != _FIRST

    @property
    def backlog(self) -> int:
        return sum(place.backlog for place in self._places.values())

    def join(self, client: int, wait: m.Wait, most: int, now: float) -> None:
        """Keeps at most `most` slots for the client, since it may not take more."""
        if wait.count or wait.backlog:
            backlog, until = max(wait.count, wait.backlog), now + _WAIT_SECONDS
            self.leave(client)
            ticket = math.inf if math.isnan(wait.ticket) else wait.ticket
            self._places[client] = place = _Place(min(wait.count, most), ticket, backlog, until)
            if place.count > 0:
                insort(self._order, (ticket, client))
        elif client in self:
            self.leave(client)

    def leave(self, client: int) -> None:
        if place := self._places.pop(client, None):
            at = bisect_left(self._order, rank := (place.ticket, client))
            if self._order[at : at + 1] == [rank]:
                del self._order[at]

    def on_opened(self, client: int, count: int) -> None:
        if (place := self._places.get(client)) and place.ticket == _FIRST:
            place.count -= count
            if place.count <= 0:
                self.leave(client)

    def expire(self, now: float) -> bool:
        """Returns whether a place lapsed."""
        lapsed = [client for client, place in self._places.items() if now >= place.until]
        for client in lapsed:
            self.leave(client)
        return bool(lapsed)

    def left_for(self, client: int, free: int) -> int:
        """How many free slots the clients ahead of this one do not want."""
        for other in self.in_reach(free):
            if other == client:
                break
            free -= self._places[other].count
        return max(0, free)

    def in_reach(self, free: int) -> Iterator[int]:
        """The clients at the front of the line, for as long as free slots are left for them."""
        for _, client in self._order:
            if free <= 0:
                return
            yield client
            free -= self._places[client].count
