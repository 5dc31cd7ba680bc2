"""Paces a slot's snapshots, or its notes, by the time that its env itself has run."""

# The env runs for 200 times as long as the last snapshot took, so snapshots cost 0.5% of its time.
# They must be rare, because a vector's step waits for a snapshot on any of its shards.
_ENV_TIME_FOR_ONE = 200
# A client's journal must have room for twice as much.
_MAX_ENTRIES_BETWEEN, _MAX_BYTES_BETWEEN = 25_000, 16 * 2**20


class Budget:
    def __init__(self) -> None:
        self._seconds_left = 0.0
        self._entries_left = self._bytes_left = 0

    def spend(self, seconds: float, entries: int, size: int) -> bool:
        """Returns whether a snapshot or note is due. `size` is about the journal's growth."""
        self._seconds_left -= seconds
        self._entries_left -= entries
        self._bytes_left -= size
        return self._seconds_left <= 0 or self._entries_left <= 0 or self._bytes_left <= 0

    def renew(self, cost: float) -> None:
        self._seconds_left = _ENV_TIME_FOR_ONE * cost
        self._entries_left, self._bytes_left = _MAX_ENTRIES_BETWEEN, _MAX_BYTES_BETWEEN
