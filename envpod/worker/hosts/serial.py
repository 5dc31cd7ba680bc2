"""Runs one env call at a time, on the main thread. The supervisor times it, through the vitals."""

from collections.abc import Callable, Coroutine
from typing import Any

from envpod.vitals import (
    ACTIVITY,
    BEAT,
    CALL_SECONDS,
    CALLING,
    CALLS,
    CLIENT,
    CONCURRENCY,
    IDLE,
    SLOT,
    Vitals,
)
from envpod.worker.calls.answers import TURN_SECONDS
from envpod.worker.calls.host import Host, run_blocking, settle
from envpod.worker.calls.instance import Instance
from envpod.worker.calls.jobs import Job, ShardSlot
from envpod.worker.patches import global_random, torch_random
from envshard.net.calls import monotonic

_SLOW_SECONDS = 0.005
_current = global_random.current


class SerialHost(Host):
    def __init__(self, vitals: Vitals, clock: Callable[[], float] | None = None) -> None:
        super().__init__(1)
        self._clock = clock
        self._vitals = self._heartbeat = vitals
        vitals[CONCURRENCY] = 1
        self._unwanted: list[Instance] = []
        self._now = self._deadline = 0.0  # Of the turn.

    def run(self, instance: Instance, work: Coroutine[Any, Any, Any]) -> None:
        instance.heartbeat, _current[0] = self._heartbeat, instance.streams
        run_blocking(work)

    def take_turn(self, jobs: list[Job]) -> None:
        """The replies of one turn share a write."""
        if not jobs:
            return
        job = jobs[0]
        client = job.client
        replies: list[Any] = []
        self._vitals[BEAT] = self._now = began = self._time()
        self._vitals[CLIENT], self._vitals[ACTIVITY] = client.mark, CALLING
        self._deadline = began + TURN_SECONDS
        while jobs and self._now <= self._deadline:
            job = jobs[0]
            if job.announce and replies:
                break
            done = self._run_calls(job, len(replies) > 0)
            replies += job.replies(done)
            self._vitals[CALLS] += len(done)
            if job.next < len(job.slots):
                break
            del jobs[0]
            if job.announce:
                break
        self._vitals[ACTIVITY] = IDLE
        client.send(replies)
        self._vitals[CALL_SECONDS] += self._now - began

    def discard(self, instance: Instance) -> None:
        self._unwanted.append(instance)

    def tidy(self) -> bool:
        if self._unwanted:
            self._close_one()
        self._vitals[BEAT], self._vitals[ACTIVITY] = self._time(), IDLE
        return bool(self._unwanted)

    def close(self) -> None:
        while self._unwanted:
            self._close_one()

    def _run_calls(self, job: Job, has_replies: bool) -> list[ShardSlot]:
        """Returns the slots whose calls ran in this turn."""
        done: list[ShardSlot] = []
        now, swaps_torch = self._now, torch_random.swaps.are_on
        for at in range(job.next, len(job.slots)):
            slot = job.slots[at]
            # Results that are ready must not wait for a call that was slow the last time.
            if now > self._deadline or (slot.slow and (has_replies or len(done) > 0)):
                job.next = at
                break
            if slot.closed:
                continue
            runner = slot.runner
            instance = runner.instance
            if instance.env is None or job.announce:
                self._prepare(job, slot)
            self._vitals[SLOT], _current[0] = slot.number, instance.streams
            if swaps_torch:
                instance.streams.torch.enter()
            reply = runner.run(job.orders[at], job.then_reset)
            slot.reply = reply if reply is runner.result else settle(reply)
            if swaps_torch:
                instance.streams.torch.leave()
            done.append(slot)
            self._vitals[BEAT] = after = monotonic() if self._clock is None else self._clock()
            slot.slow, now = after - now > _SLOW_SECONDS, after
        else:
            job.next = len(job.slots)
        self._now = now
        return done

    def _time(self) -> float:
        return monotonic() if self._clock is None else self._clock()

    def _prepare(self, job: Job, slot: ShardSlot) -> None:
        slot.runner.instance.heartbeat = self._heartbeat
        # One instance is closed for each that is made, so that they never outnumber the slots.
        if slot.runner.instance.env is None and self._unwanted:
            self._close_one()
            self._vitals[CLIENT] = job.client.mark
        if job.announce:
            job.announce_call(slot)

    def _close_one(self) -> None:
        vitals, instance = self._heartbeat, self._unwanted.pop(0)
        vitals[BEAT], vitals[CLIENT], vitals[ACTIVITY] = self._time(), 0.0, CALLING
        _current[0] = instance.streams
        run_blocking(instance.close())
        instance.on_closed()
