"""The clients that wait for slots. Waiting holds no slot, and all shards order the line alike."""

from envshard.wire import messages as m

_WAIT_SECONDS = 3.0  # A place lapses unless renewed, so a stopped client blocks nobody.


class Line:
    def __init__(self) -> None:
        self._places: dict[str, tuple[m.Wait, float]] = {}

    def __bool__(self) -> bool:
        return bool(self._places)

    def stand(self, client: str, wait: m.Wait, now: float) -> None:
        self.leave(client)
        if wait.count:
            self._places[client] = wait, now + _WAIT_SECONDS

    def leave(self, client: str) -> None:
        self._places.pop(client, None)

    def expire(self, now: float) -> bool:
        """Returns whether a place lapsed."""
        lapsed = [client for client, (_, until) in self._places.items() if now >= until]
        for client in lapsed:
            self.leave(client)
        return bool(lapsed)

    def wanted_ahead_of(self, client: str) -> int:
        own = self._places.get(client)
        return sum(
            wait.count
            for other, (wait, _) in self._places.items()
            if own is None or (wait.ticket, other) < (own[0].ticket, client)
        )
