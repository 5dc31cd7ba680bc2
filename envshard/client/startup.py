"""Decides when `connect` has waited long enough for its shards."""

import time

from envshard.client.options import PoolOptions
from envshard.core.recovery.fleet import Fleet
from envshard.errors import EnvShardError, Unavailable
from envshard.targets.source import Source

_STRAGGLER_SECONDS = 2.0


class Startup:
    def __init__(self, source: Source, fleet: Fleet, options: PoolOptions) -> None:
        self.failure: EnvShardError | None = None  # Why the source has given up, if it has.
        self.is_over = False
        self._source, self._fleet, self._options = source, fleet, options
        self._deadline = time.monotonic() + options.timeout
        self._enough_at = float("inf")

    def is_connected(self) -> bool:
        """Whether `connect` may return. Raises if it has failed or timed out."""
        links, now, options = self._fleet.links.values(), time.monotonic(), self._options
        usable = sum(link.usable for link in links)
        if usable >= options.min_shards:
            # Wait a moment for the rest, so that the first vector is spread over all of them.
            self._enough_at = min(self._enough_at, now)
            patience = min(self._enough_at + _STRAGGLER_SECONDS, self._deadline)
            settled = all(link.usable or link.draining or not link.may_come_up for link in links)
            self.is_over = settled or now > patience
            return self.is_over
        if error := self.failure or self._fleet.hopeless():
            raise error
        if now > self._deadline:
            raise Unavailable(
                f"{usable} of {options.min_shards} wanted shards of {self._source} were ready "
                f"after {options.timeout:g} s: {self._source.trouble or self._fleet.troubles()}"
            )
        return False
