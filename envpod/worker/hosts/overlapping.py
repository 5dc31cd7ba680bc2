"""The base of the hosts whose calls overlap: admits calls, times them, and sends their results.

Each instance is in at most one call, and closing it is a call too.
"""

from collections import deque
from collections.abc import Callable, Coroutine
from time import monotonic
from typing import Any

from envpod import vitals as v
from envpod.settings import Settings
from envpod.worker.calls.host import Host
from envpod.worker.calls.instance import Instance
from envpod.worker.calls.jobs import Client, Job, ShardSlot
from envpod.worker.hosts.timing import Call, Timer

_CALLS_IN_A_TURN = 64
_SLOW_SECONDS = 0.005


class OverlappingHost(Host):
    """A subclass implements `_start`, and appends `(call, result)` to `_finished` on any thread."""

    def __init__(
        self,
        settings: Settings,
        vitals: v.Vitals,
        concurrency: int,
        clock: Callable[[], float] = monotonic,
    ) -> None:
        super().__init__(concurrency)
        vitals[v.CONCURRENCY] = concurrency
        self._settings, self._vitals, self._clock = settings, vitals, clock
        self._running: dict[Instance, Call] = {}  # The oldest first.
        self._abandoned: set[Call] = set()  # Calls that passed their timeout, and have not ended.
        self._finished: deque[tuple[Call, Any]] = deque()
        self._unwanted: deque[Instance] = deque()
        self._is_clearing = False  # A call is running alone, or is waiting to.
        self._alive: set[Instance] = set()  # Made, and not yet closed.
        self._is_crowded = False
        self._answered: dict[Job, list[ShardSlot]] = {}  # Slots whose replies are not yet sent.
        self._timer, self._tidied_at = Timer(settings, clock()), clock()
        self._occupied = 0

    def run(self, instance: Instance, work: Coroutine[Any, Any, Any]) -> None:
        async def attempt() -> BaseException | None:
            try:
                await work
            except BaseException as error:
                return error
            return None

        self._start(Call(instance, attempt(), self._clock()))
        while not self._finished:
            self._wait(self._timer.tick_seconds)
        if error := self._finished.pop()[1]:
            self.discard(instance)
            self.close()
            raise error

    def take_turn(self, jobs: list[Job]) -> None:
        self._close_unwanted()
        for _ in range(_CALLS_IN_A_TURN):
            if not jobs or self._check_if_full():
                return
            job = jobs[0]
            if job.alone and self._running:
                self._is_clearing = True
                return
            slot, at = job.slots[job.next], job.next
            instance = slot.runner.instance
            if instance not in self._alive and not slot.closed:
                if len(self._alive) >= self._settings.slots and self._running:
                    self._is_crowded = True  # An instance without a slot is still closing.
                    return
                self._alive.add(instance)
            job.next += 1
            if job.next == len(job.slots):
                del jobs[0]
            if not slot.closed:
                if job.announce:
                    job.announce_call(slot)
                slot.in_call, self._is_clearing = True, job.alone
                work = slot.runner.run_as_task(job.orders[at], job.then_reset)
                self._run(Call(instance, work, self._clock(), job, slot))

    def discard(self, instance: Instance) -> None:
        if call := self._running.get(instance):
            call.job, call.then_close = None, True
            self._cancel(call)
        else:
            self._unwanted.append(instance)

    def tidy(self) -> bool:
        now, vitals = self._clock(), self._vitals
        self._collect(now)
        if self._timer.is_due(now):
            self._time_out(now)
        if self._answered:
            answered, self._answered = self._answered, {}
            _send(answered)
        self._is_clearing &= bool(self._running)
        self._close_unwanted()
        vitals[v.OCCUPIED_SECONDS] += (now - self._tidied_at) * self._occupied
        self._tidied_at, self._occupied = now, len(self._running)
        vitals[v.BEAT], vitals[v.RUNNING] = now, len(self._running)
        vitals[v.CONCURRENCY] = self.concurrency
        if self._running:
            vitals[v.OLDEST_CALL] = next(iter(self._running.values())).began
        else:
            vitals[v.ACTIVITY] = v.IDLE
        self._check_if_full()
        return False

    def close(self) -> None:
        while self._running or self._unwanted:
            self.tidy()
            self._wait(self._timer.tick_seconds if self._running else 0)

    def _check_if_full(self) -> bool:
        self._is_clearing &= bool(self._running)
        self._is_crowded &= len(self._alive) >= self._settings.slots and bool(self._running)
        is_busy = len(self._running) >= self.concurrency
        self.is_full = self._is_clearing or self._is_crowded or is_busy
        return self.is_full

    def _start(self, call: Call) -> None:
        raise NotImplementedError

    def _cancel(self, call: Call) -> None:
        """End the call early, if this host can."""

    def _give_up(self, call: Call) -> None:
        """The call has passed its timeout."""
        self._cancel(call)

    def _seconds_run(self, call: Call) -> float:
        """A total that grows while the call's own code runs."""
        raise NotImplementedError

    def _wait(self, timeout: float) -> None:
        """Waits until a call has finished, a connection is ready, or the time has passed."""
        raise NotImplementedError

    def _on_closed(self, instance: Instance) -> None:
        """The instance will have no more calls."""

    def _run(self, call: Call) -> None:
        call.instance.heartbeat[:2] = call.began, v.CALLING
        self._running[call.instance] = call
        # If the worker dies now, nobody can say which call did it.
        self._vitals[v.CLIENT], self._vitals[v.ACTIVITY] = v.UNKNOWN, v.CALLING
        self._start(call)

    def _close_unwanted(self) -> None:
        while self._unwanted and len(self._running) < self.concurrency and not self._is_clearing:
            instance = self._unwanted.popleft()
            self._run(Call(instance, instance.close(), self._clock()))

    def _collect(self, now: float) -> None:
        while self._finished:
            call, result = self._finished.popleft()
            if call in self._abandoned:
                self._abandoned.remove(call)
            else:
                del self._running[call.instance]
            if call.slot is None:
                self._on_closed(call.instance)
                self._alive.discard(call.instance)
                call.instance.on_closed()
                continue
            self._vitals[v.CALLS] += 1
            self._vitals[v.CALL_SECONDS] += now - call.began
            if call.job:
                call.slot.reply, call.slot.in_call = result, False
                call.slot.slow = now > call.began + _SLOW_SECONDS
                self._answered.setdefault(call.job, []).append(call.slot)
            if call.then_close:
                self._unwanted.append(call.instance)

    def _time_out(self, now: float) -> None:
        calls = [*self._running.values(), *self._abandoned]
        for call, message in self._timer.tick(now, calls, self._seconds_run):
            self._give_up(call)  # At every timeout, for as long as the call goes on.
            if call in self._abandoned:
                continue
            self._abandoned.add(self._running.pop(call.instance))
            call.then_close = True
            self._alive.discard(call.instance)
            call.instance.on_closed()  # Nobody should wait for the instance to close.
            if call.job and call.slot:
                _abandon(call.slot, message)
                self._answered.setdefault(call.job, []).append(call.slot)
                call.job = None


def _abandon(slot: ShardSlot, message: str) -> None:
    """Answer for a call that is given up, along with its instance."""
    runner = slot.runner
    slot.reply, slot.in_call = runner.dropped(message, "timeout", "final"), False
    runner.renew()


def _send(answered: dict[Job, list[ShardSlot]]) -> None:
    """One write for each client."""
    replies: dict[Client, list[Any]] = {}
    for job, slots in answered.items():
        replies.setdefault(job.client, []).extend(job.replies(slots))
    for client, items in replies.items():
        client.send(items)
