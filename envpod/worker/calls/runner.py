"""Runs one slot's orders, of every kind, and adds a snapshot to a reply when one is due."""

from typing import Any

from envpod.worker.calls import answers
from envpod.worker.calls.budget import Budget
from envpod.worker.calls.counts import Counts
from envpod.worker.calls.instance import Instance
from envpod.worker.calls.saver import Saver
from envpod.worker.calls.served import Served
from envpod.worker.calls.stepper import Order, Setup, Stepper
from envpod.worker.envs.libraries.base import resolved
from envpod.worker.failures import ENV_ERRORS
from envpod.worker.snapshots.snapshots import Progress, SnapshotError
from envshard.formats.entries import Reset
from envshard.formats.packing import PackedResult
from envshard.net.calls import monotonic
from envshard.protocol import messages as m

# Timing would slow a quick step, so one quick step in 16 is timed and stands for the others.
_QUICK_SECONDS, _SAMPLED_EVERY = 1e-4, 16

_ASKED = frozenset({m.Describe, m.Invoke, m.Replay, m.Save})


class Runner(Stepper):
    def __init__(self, instance: Instance, counts: Counts, setup: Setup, served: Served) -> None:
        super().__init__(instance, counts, setup, served.settings.replayable)
        self._served, self._is_ready = served, False
        self._is_continued, self._is_spare = setup.begun > 0, instance.env is not None
        self._snapshot_budget = self._note_budget = Budget()
        self._is_eager, self._untimed, self._untimed_left = False, 0, 0
        if served.snapshots:
            self.saver = saver = Saver(instance, counts, served, setup.reuse)
            self._snapshot_budget, self._note_budget = saver.snapshot_budget, saver.note_budget
            self.wants_note = True
        # The slot's states of the generators that the env's modules have, if they have any.
        salt = setup.origin or setup.label if setup.reuse else setup.label
        self._module_states = served.modules.first_states(salt) or None

    def run(self, order: Order, then_reset: bool) -> Any:
        """Returns the reply, or a coroutine for it. A blocking env's coroutine never suspends."""
        env, self.is_handed_over = self.instance.env, False
        if self._module_states is not None:
            self._served.modules.hand_to(self._module_states)
        if env is None or not self._is_ready or type(order) in _ASKED:
            return self._run_other(order, then_reset)
        began = 0.0 if self.saver is None or self._untimed_left else monotonic()
        checksum, count = self.checksum, self.count
        try:
            outcome = self.move(env, order, then_reset)
        except ENV_ERRORS as error:
            outcome = self._failed_move(error, checksum, count)
        else:
            if outcome is not self.result:
                return self._finish_move(outcome, order, began, checksum, count)
        return self._with_snapshot(outcome, order, began)

    async def run_as_task(self, order: Order, then_reset: bool) -> Any:
        """As `run`, but nothing happens until the coroutine is awaited."""
        return await resolved(self.run(order, then_reset))

    def renew(self) -> None:
        """Replaces the instance with a new one, whose env is not yet made."""
        self.instance = self.instance.twin()
        if self.saver:
            self.saver.instance = self.instance

    async def _finish_move(
        self, pending: Any, order: Order, began: float, checksum: int, count: int
    ) -> PackedResult | m.SlotReply:
        try:
            outcome = await pending
        except ENV_ERRORS as error:
            outcome = self._failed_move(error, checksum, count)
        return self._with_snapshot(outcome, order, began)

    async def _run_other(self, order: Order, then_reset: bool) -> Any:
        """Runs an order that is no step or reset, or a slot's first order."""
        began, kind, saver = monotonic(), type(order), self.saver
        if kind is m.Save and saver:
            if order.is_whole:
                saver.blobs.known = set()
            snapshot = self._take()
            self.is_handed_over = not (self.replayable or snapshot.problem)
            return m.Saved(0, 0, snapshot)
        if kind is m.Replay and saver and m.LoadSnapshot in map(type, order.entries[:1]):
            return await self._load(order.entries[0])
        try:
            env = await self._get_ready(kind is m.Replay)
            if kind in _ASKED:
                return self._with_snapshot(await answers.answer(self, env, order), order, began)
        except ENV_ERRORS as error:
            return self.failure(error, kind is m.Invoke)
        return await self.run_as_task(order, then_reset)

    async def _get_ready(self, is_replay: bool) -> Any:
        instance, served = self.instance, self._served
        if (env := instance.env) is None:
            env = await instance.make(served, is_replay or self._is_continued)
        elif self._is_spare:
            instance.put_back(served.description.seeded)
        if self.saver and not self._is_ready:
            self.saver.meet(env)
            self._is_eager = self.saver.is_eager
        if not is_replay:
            instance.logs.release()
        self._is_ready, self._is_spare = not is_replay, False
        return env

    def _failed_move(self, error: BaseException, checksum: int, count: int) -> m.Failed:
        """The env may have changed before it raised, so the move is one entry with no result."""
        failed = self.failure(error)
        failed.changed = failed.kind == "raised"
        self.checksum, self.count = checksum, count + failed.changed
        return failed

    def _with_snapshot(
        self, reply: PackedResult | m.SlotReply, order: Order, began: float
    ) -> PackedResult | m.SlotReply:
        if self.saver is None:
            return reply
        if isinstance(reply, PackedResult):
            if self._untimed_left:
                self._untimed_left -= 1
            elif self._is_due(
                began, _size(order) + len(reply.start or b""), reply.start is not None
            ):
                reply.event = reply.event or m.Event()
                reply.event.snapshot = self._take()
        elif isinstance(reply, m.Returned | m.Failed) and reply.changed:
            self._untimed = 0  # A call is not like the steps before it.
            reply.snapshot = self._take() if self._is_due(began, _size(order), False) else None
        return reply

    def _is_due(self, began: float, size: int, is_reset: bool) -> bool:
        seconds, count = monotonic() - began if began else 0.0, 1 + self._untimed
        self.wants_note = self._note_budget.spend(count * seconds, count, count * size)
        is_due = self._snapshot_budget.spend(count * seconds, count, count * size)
        is_quick = seconds < _QUICK_SECONDS and not (self._is_eager or is_reset)
        self._untimed = self._untimed_left = _SAMPLED_EVERY - 1 if is_quick else 0
        return (self._is_eager and self.saver.can_afford(is_reset)) or is_due

    def _take(self) -> m.Snapshot:
        tally, streams = (self.length, self.total_reward, self.is_counted), self.instance.streams
        state = Progress(streams.save(), self.checksum, self.count, False, tally)
        taken: m.Snapshot = self.saver.snapshot(state)
        self._is_eager = self.saver.is_eager
        return taken

    async def _load(self, entry: Any) -> m.SlotReply:
        self.saver.blobs.receive(entry.blobs)
        if not entry.data:
            return m.Replayed(0, 0, 1, self.checksum)
        try:
            state = await self.saver.load(entry.data)
        except SnapshotError as error:
            return self.failed("request", str(error))
        except ENV_ERRORS as error:
            return self.failure(error)
        self.checksum, self.count, self._is_spare = state.checksum, state.count, False
        self.length, self.total_reward, self.is_counted = state.tally
        return m.Replayed(0, 0, 1, self.checksum)


def _size(order: Order) -> int:
    if type(order) is bytes:
        return len(order)
    if (size := getattr(order, "nbytes", None)) is not None:
        return int(size)
    if isinstance(order, (dict, tuple)):
        return sum(map(_size, order.values() if isinstance(order, dict) else order))
    if isinstance(order, (Reset, m.Invoke)):
        return len(order.options if isinstance(order, Reset) else order.call.arguments)
    return 8
