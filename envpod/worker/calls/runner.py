"""Runs one slot's orders, of every kind, and adds a snapshot to a reply when one is due."""

from typing import Any

from envpod import vitals as v
from envpod.worker.calls import answers
from envpod.worker.calls.counts import Counts
from envpod.worker.calls.instance import Instance
from envpod.worker.calls.served import Served
from envpod.worker.calls.stepper import Order, Setup, Stepper
from envpod.worker.envs.libraries.base import resolved
from envpod.worker.failures import ENV_ERRORS
from envpod.worker.snapshots.snapshots import Blobs, Progress, SnapshotError
from envshard.formats import values
from envshard.formats.entries import Reset
from envshard.formats.packing import PackedResult
from envshard.net.calls import monotonic
from envshard.protocol import messages as m

# The env runs for 200 times as long as its last snapshot took, so snapshots cost 0.5% of its time.
# They must be rare, because a vector's step waits for a snapshot on any of its shards.
_ENV_TIME_FOR_A_SNAPSHOT = 200
# A client's journal must have room for twice as much.
_MAX_ENTRIES_BETWEEN, _MAX_BYTES_BETWEEN = 25_000, 16 * 2**20


_ASKED = frozenset({m.Describe, m.Invoke, m.Replay, m.Save})


class Runner(Stepper):
    def __init__(self, instance: Instance, counts: Counts, setup: Setup, served: Served) -> None:
        super().__init__(instance, counts, setup, served.settings.replayable)
        self._snapshots, self._saves_always = served.snapshots, served.settings.snapshots == "step"
        self._seconds_left = 0.0  # Of the env's own time, until the next snapshot.
        self._entries_left = self._bytes_left = 0
        self._problem: str | None = None
        self._blobs = Blobs()

    def run(self, order: Order, then_reset: bool) -> Any:
        """Returns the reply, or a coroutine for it. For a blocking env, that never suspends."""
        env, self.is_handed_over = self.instance.env, False
        if env is None or type(order) in _ASKED:
            return self._run_other(order, then_reset)
        began = 0.0 if self._snapshots is None else monotonic()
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
        """As `run`, but nothing happens until it is awaited."""
        return await resolved(self.run(order, then_reset))

    async def _finish_move(
        self, pending: Any, order: Order, began: float, checksum: int, count: int
    ) -> PackedResult | m.SlotReply:
        try:
            outcome = await pending
        except ENV_ERRORS as error:
            outcome = self._failed_move(error, checksum, count)
        return self._with_snapshot(outcome, order, began)

    async def _run_other(self, order: Order, then_reset: bool) -> Any:
        """For what is no step or reset, and for a slot whose env is yet to be made."""
        began, kind = monotonic(), type(order)
        if kind is m.Save and self._snapshots:
            snapshot = self._take()
            self.is_handed_over = not (self.replayable or snapshot.problem)
            return m.Saved(0, 0, snapshot)
        if kind is m.Replay and self._snapshots and m.LoadSnapshot in map(type, order.entries[:1]):
            return await self._load(order.entries[0])
        try:
            if (env := self.instance.env) is None:
                env = await self.instance.make()
            if kind in _ASKED:
                return self._with_snapshot(await answers.answer(self, env, order), order, began)
        except ENV_ERRORS as error:
            return self.failure(error, kind is m.Invoke)
        return await self.run_as_task(order, then_reset)

    def _failed_move(self, error: BaseException, checksum: int, count: int) -> m.Failed:
        """The env may have changed before it raised, so the move is one entry with no result."""
        failed = self.failure(error)
        failed.changed = failed.kind == "raised"
        self.checksum, self.count = checksum, count + failed.changed
        return failed

    def _with_snapshot(
        self, reply: PackedResult | m.SlotReply, order: Order, began: float
    ) -> PackedResult | m.SlotReply:
        if self._snapshots is None:
            return reply
        if isinstance(reply, PackedResult):
            if self._is_due(began, _size(order) + len(reply.start or b"")):
                reply.event = reply.event or m.Event()
                reply.event.snapshot = self._take()
        elif isinstance(reply, m.Returned | m.Failed) and reply.changed:
            reply.snapshot = self._take() if self._is_due(began, _size(order)) else None
        return reply

    def _is_due(self, began: float, size: int) -> bool:
        """`size` is about how many bytes the client's journal has just grown by."""
        self._seconds_left -= monotonic() - began
        self._entries_left -= 1
        self._bytes_left -= size
        is_full = self._entries_left <= 0 or self._bytes_left <= 0
        return self._saves_always or self._seconds_left <= 0 or is_full

    def _take(self) -> m.Snapshot:
        instance = self.instance
        instance.heartbeat[v.BEAT] = began = monotonic()
        tally = self.length, self.total_reward, self.is_counted
        state = Progress(instance.streams.save(), self.checksum, self.count, self.reusable, tally)
        try:
            assert self._snapshots and instance.env is not None, "the slot has no env to save"
            env, kwargs = instance.env, instance.kwargs
            taken = self._snapshots.take(env, kwargs, state, self._blobs, not self._problem)
        except ENV_ERRORS as error:
            problem = self._problem or values.printable(str(error))[:2000]
            taken = m.Snapshot(b"", self.count, problem)
        self._problem = taken.problem
        seconds = monotonic() - began
        self._seconds_left = _ENV_TIME_FOR_A_SNAPSHOT * seconds
        self._entries_left, self._bytes_left = _MAX_ENTRIES_BETWEEN, _MAX_BYTES_BETWEEN
        self.counts.snapshots.append((seconds, len(taken.data) + sum(map(len, taken.blobs))))
        return taken

    async def _load(self, entry: Any) -> m.SlotReply:
        self._blobs.receive(entry.blobs)
        if not entry.data:
            return m.Replayed(0, 0, 1, self.checksum)
        snapshots: Any = self._snapshots
        try:
            state = await self.instance.replace(
                lambda: snapshots.load(entry.data, self.instance.kwargs, self._blobs)
            )
            self.instance.streams.restore(state.streams)
        except SnapshotError as error:
            return self.failed("request", str(error))
        except ENV_ERRORS as error:
            return self.failure(error)
        self.checksum, self.count = state.checksum, state.count
        self.reusable &= state.is_reusable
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
