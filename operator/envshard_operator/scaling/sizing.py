"""How many shards an autoscaled set should have. It does no I/O.

A set grows at once. It shrinks only to the most that it has needed in the last `scaleDownSeconds`,
and while its pods cannot be read, it is taken to need all its shards.
"""

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

from envshard_operator.names import Object

_TARGET_BUSY, _SATURATED = 0.7, 0.85
# A client repeats its wake every 2 s, and the set must not shrink in between.
_SHORTEST_SECONDS = 6
_TARGET_SLOTS = 0.8  # The rest is room for the episodes of a shard that dies.


@dataclass(frozen=True)
class PodLoad:
    """What one pod says of itself. A gateway has only `wanted`."""

    used: int = 0
    wanted: int = 0  # Slots that clients wait for. A client tells every shard the same number.
    busy: float = 0.0
    resets: float = 0.0  # Since the pod started.


@dataclass(frozen=True)
class Size:
    shards: int
    reason: str
    message: str


def need(spec: Object, shards: Sequence[PodLoad], gateways: Sequence[PodLoad]) -> Size:
    """The size that this load calls for, before `minShards` and `maxShards` apply."""
    used, busy = sum(each.used for each in shards), sum(each.busy for each in shards)
    wanted = max((each.wanted for each in (*shards, *gateways)), default=0)
    if not (used or wanted):
        return Size(0, "Idle", "no slot is in use")

    by_slots = math.ceil((used + wanted) / (_TARGET_SLOTS * spec["slotsPerShard"]))
    if wanted and "slotsPerClient" in spec:  # A client at its cap gains only from another shard.
        by_slots = max(by_slots, len(shards) + 1, math.ceil(wanted / spec["slotsPerClient"]))
    share = busy / len(shards) if shards else 0.0
    # A saturated shard cannot show how much more work is waiting, so the set doubles.
    by_work = 2 * len(shards) if share >= _SATURATED else math.ceil(busy / _TARGET_BUSY)
    # A paused trainer cannot move its slots, so a shard that holds any is needed.
    holding = sum(each.used > 0 for each in shards)
    count = min(used + wanted, max(by_slots, by_work, holding))
    if by_work > max(by_slots, holding):
        return Size(count, "Busy", f"the shards are {share:.0%} busy")
    if wanted:
        return Size(count, "SlotsWanted", f"clients wait for {wanted} slots, and hold {used}")
    return Size(
        count,
        "SlotsInUse",
        f"clients hold {used} slots, on {holding} shards of {spec['slotsPerShard']}",
    )


class Sizer:
    """One set's recent needs."""

    def __init__(self, spec: Object, current: int, now: float) -> None:
        self.spec, self.current = spec, current
        self._peaks: deque[tuple[float, Size]] = deque()  # The oldest and largest first.
        self._resets = 0.0
        self.hold(now)

    @property
    def _period(self) -> int:
        return int(max(_SHORTEST_SECONDS, self.spec["autoscale"]["scaleDownSeconds"]))

    def observe(self, shards: Sequence[PodLoad], gateways: Sequence[PodLoad], now: float) -> None:
        size, resets = need(self.spec, shards, gateways), sum(each.resets for each in shards)
        if resets > self._resets and not size.shards:
            size = Size(1, "SlotsInUse", "short episodes come and go")
        self._resets = resets
        self._add(size, now)

    def hold(self, now: float) -> None:
        """Counts the current size as needed, for when the load is not known."""
        self._add(Size(self.current, "Unmeasured", "the load is not known"), now)

    def wake(self, shards: int, now: float) -> None:
        self._add(Size(shards, "Woken", f"a client asks for {shards} shards"), now)

    def size(self) -> Size:
        bounds, peak = self.spec["autoscale"], self._peaks[0][1]
        if max(peak.shards, self.current) < bounds["minShards"]:
            return Size(bounds["minShards"], "AtMinimum", f"minShards is {bounds['minShards']}")
        if min(peak.shards, self.current) > bounds["maxShards"]:
            return Size(bounds["maxShards"], "AtMaximum", f"maxShards is {bounds['maxShards']}")
        shards = min(bounds["maxShards"], max(bounds["minShards"], peak.shards))
        message = peak.message
        if shards < self.current:
            message = f"no more was needed for {self._period} s; {message}"
        return Size(shards, peak.reason, message)

    def _add(self, size: Size, now: float) -> None:
        peaks = self._peaks
        while peaks and peaks[-1][1].shards <= size.shards:
            peaks.pop()
        peaks.append((now, size))
        while peaks[0][0] < now - self._period:
            peaks.popleft()
