"""Times the calls that overlap. Only a call's own time counts towards its timeout.

At each tick a call is charged the time since the last tick, less what was not its own:
- A late tick counts as two ticks at most: the shard was frozen, or another call blocked it.
- A call that has run is not charged for the time in which other calls ran. It is still charged a
  tenth of the tick, so that a call that hangs in a loop times out on a busy shard too.
- The time in which the call's own code ran always counts.
"""

from collections.abc import Callable, Collection, Coroutine, Iterator
from dataclasses import dataclass
from typing import Any

from envpod import vitals as v
from envpod.settings import Settings
from envpod.worker.calls.instance import Instance
from envpod.worker.calls.jobs import Job, ShardSlot

_LEAST_SHARE = 0.1


@dataclass(slots=True, eq=False)
class Call:
    instance: Instance
    work: Coroutine[Any, Any, Any]
    began: float
    job: Job | None = None  # None if nobody waits for its result.
    slot: ShardSlot | None = None
    then_close: bool = False
    handle: Any = None  # For the host's use, such as the call's task.
    charged: float = 0.0  # Seconds since `beat`.
    # The instance's heartbeat at the last tick. A newer one restarts the call's time.
    beat: float | None = None
    ran: float | None = None  # The host's `seconds_run` at the last tick.


class Timer:
    def __init__(self, settings: Settings, now: float) -> None:
        self.tick_seconds = min(0.25, settings.step_timeout / 4, settings.start_timeout / 4)
        self._limits = {
            v.CALLING: ("step", settings.step_timeout),
            v.MAKING: ("start", settings.start_timeout),
        }
        self._ticked_at = now

    def is_due(self, now: float) -> bool:
        return now >= self._ticked_at + self.tick_seconds

    def tick(
        self, now: float, calls: Collection[Call], seconds_run: Callable[[Call], float]
    ) -> Iterator[tuple[Call, str]]:
        """Yields each call that has just passed its timeout, with a message, and restarts its time.

        `seconds_run` is a total that grows while the call's own code runs.
        """
        elapsed, self._ticked_at = now - self._ticked_at, now
        own = {}
        for call in calls:
            before, call.ran = call.ran, seconds_run(call)
            own[call] = 0.0 if before is None else max(0.0, call.ran - before)
        everyones = sum(own.values())
        for call, ran in own.items():
            passed = min(elapsed, now - call.began, 2 * self.tick_seconds)
            others = everyones - ran if ran else 0.0
            call.charged += max(ran, min(passed, elapsed - others), _LEAST_SHARE * passed)
            beat, activity, extended = call.instance.heartbeat
            beat = max(beat, extended)
            if beat != (call.began if call.beat is None else call.beat):
                call.charged = 0.0
            call.beat = beat
            name, limit = self._limits[activity]
            if call.charged >= limit:
                call.charged = 0.0
                yield call, f"passed the {name} timeout of {limit:g} s"
