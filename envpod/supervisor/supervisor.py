"""Keeps one worker running, and remembers how the last ones ended."""

import asyncio
import logging
import secrets
import signal
import socket
import tempfile
from collections import deque
from contextlib import suppress
from time import monotonic

from msgspec.structs import replace

from envpod import vitals as v
from envpod.settings import Settings
from envpod.supervisor.meter import Meter
from envpod.supervisor.process import ForkedWorker, SpawnedWorker, WorkerProcess
from envpod.worker import CONNECTION, DRAIN, OUT_OF_DESCRIPTORS, RELAYED_CONNECTION, STOP
from envshard import processes
from envshard.errors import Cause, StartFailure
from envshard.formats import RELEASE
from envshard.formats.descriptions import Code
from envshard.protocol import VERSION
from envshard.protocol.messages import Death, Health, Usage

log = logging.getLogger("envpod")

_TICK_SECONDS = 1.0
_STALL_SECONDS = 20.0  # Between env calls, a worker's loop turns several times a second.
_CLOSING_SECONDS = 3.0


class Supervisor:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.name = settings.name
        self.serving = False
        self.draining = False
        self.restarts = 0
        self.code = Code()
        self._memory = tempfile.TemporaryFile()  # noqa: SIM115 (it lasts as long as the process)
        self.vitals = v.attach(self._memory.fileno())
        self._incarnation = secrets.token_hex(8)
        self._deaths: deque[Death] = deque(maxlen=32)
        self._worker: WorkerProcess | None = None
        self._is_blameless = False  # The worker is ended for something that no running call did.
        self._stop_at = float("inf")
        self._woken = asyncio.Event()
        self._tick = min(
            _TICK_SECONDS, max(0.05, min(settings.step_timeout, settings.start_timeout) / 10)
        )
        self.cpu, self.calls = Meter(), Meter()  # Shares of one core, and of `concurrency`.

    def health(self) -> Health:
        return Health(
            self.name,
            self._incarnation,
            self.serving,
            self._call_seconds(),
            [*self._deaths],
            RELEASE,
            VERSION,
            self.code.package,
        )

    def usages(self) -> list[Usage]:
        return v.read_usages(self._memory.fileno())

    @property
    def running_calls(self) -> float:
        return float(self.vitals[v.RUNNING] or (self.serving and self.vitals[v.ACTIVITY] != v.IDLE))

    @property
    def connections(self) -> int:
        return int(self.vitals[v.CONNECTIONS]) + (self._worker.backlog if self._worker else 0)

    def hand_over(self, sock: socket.socket, is_relayed: bool = False) -> None:
        assert self._worker is not None
        self._worker.send(RELAYED_CONNECTION if is_relayed else CONNECTION, sock)

    def drain(self) -> None:
        if self.draining:
            return
        log.info("draining: %d slots are in use", self.vitals[v.USED])
        self.draining = True
        patience = self.settings.drain if self.serving else 0
        self._stop_at = min(self._stop_at, monotonic() + patience)
        self._woken.set()
        if self._worker and self.serving:
            self._worker.send(DRAIN)

    def stop(self) -> None:
        self.draining, self._stop_at = True, 0.0
        self._woken.set()

    async def run(self) -> None:
        """Returns when the shard should exit. Raises EnvError if the env cannot be made."""
        processes.adopt_orphans()
        while not self.draining:
            self.vitals[v.BEAT], self.vitals[v.ACTIVITY] = monotonic(), v.MAKING
            for field in (v.CLIENT, v.USED, v.WANTED, v.CONNECTIONS, v.RUNNING, v.STUCK):
                self.vitals[field] = 0.0
            former = {each.client: each.slots for each in self.usages() if each.free_in is None}
            v.write_usages(self._memory.fileno(), [])
            trial = self.settings.trial_reset and not self.restarts
            settings = replace(self.settings, former_holders=former, trial_reset=trial)
            kind = SpawnedWorker if settings.template_fd is None else ForkedWorker
            worker = kind(settings, self._incarnation, self._memory.fileno())
            self._worker = worker
            try:
                await self._run_worker(worker)
            finally:
                self.serving = False
                worker.close()

    async def _run_worker(self, worker: WorkerProcess) -> None:
        self._is_blameless = False
        starting = asyncio.create_task(self._await_start(worker))
        ending = await self._watch(worker)
        if self.draining:
            starting.cancel()
            worker.send(STOP)
            await asyncio.wait([worker.exited], timeout=_CLOSING_SECONDS if self.serving else 0)
            return
        worker.kill()
        code = await worker.exited
        cause, kind = ending or _ending_of(code)
        failure = await starting
        if failure or not (self.serving or self.restarts):
            failure = failure or StartFailure(f"the worker {cause}")
            message = f"cannot make the env {self.settings.env!r}: {failure.message}"
            raise failure._replace(message=message).error(self.name)
        death = Death(self._incarnation, cause, kind)
        if self.vitals[v.ACTIVITY] != v.IDLE and not self._is_blameless:
            death.client, death.slot = int(self.vitals[v.CLIENT]), int(self.vitals[v.SLOT])
        self._deaths.append(death)
        self._incarnation = secrets.token_hex(8)
        self.restarts += 1
        log.warning("the worker %s; starting another", cause)

    async def _await_start(self, worker: WorkerProcess) -> StartFailure | None:
        try:
            report = await worker.report()
        except EOFError:
            return None
        if report.failure is None:
            self.serving, self.code = True, Code.parse(report.code)
            log.info("serving %r with %d slots", self.settings.env, self.settings.slots)
        return report.failure

    async def _watch(self, worker: WorkerProcess) -> tuple[str, Cause] | None:
        """Wait until the worker exits or the shard must stop, or return why to kill the worker."""
        timed_since = last = monotonic()
        worker.exited.add_done_callback(lambda _: self._woken.set())
        while not worker.exited.done() and last < self._stop_at:
            with suppress(TimeoutError):
                async with asyncio.timeout(min(self._tick, self._stop_at - last)):
                    await self._woken.wait()
            self._woken.clear()
            now = monotonic()
            # If this loop is late, the whole shard was frozen, and that time is not the env's.
            late, last = max(0.0, now - last - self._tick), now
            timed_since = min(
                now, max(timed_since, self.vitals[v.BEAT], self.vitals[v.EXTENDED]) + late
            )
            self._measure(now, worker)
            if 0 < self.vitals[v.CONCURRENCY] <= 2 * self.vitals[v.STUCK]:
                self._is_blameless = True
                stuck = self.vitals[v.STUCK]
                return f"had {stuck:.0f} threads stuck, half of its concurrency", "shard"
            name, limit = {
                v.IDLE: ("stall limit", _STALL_SECONDS),
                v.CALLING: ("step timeout", self.settings.step_timeout),
                v.MAKING: ("start timeout", self.settings.start_timeout),
            }[activity := self.vitals[v.ACTIVITY]]
            if now - max(self.vitals[v.BEAT], timed_since) > limit:
                return (
                    f"passed the {name} of {limit:g} s",
                    "shard" if activity == v.IDLE else "timeout",
                )
        return None

    def _measure(self, now: float, worker: WorkerProcess) -> None:
        vitals = self.vitals
        if not self.serving:
            return
        self.cpu.add(now, worker.cpu_seconds() + vitals[v.INSTANCE_CPU_SECONDS])
        if vitals[v.OCCUPIED_SECONDS]:
            self.calls.add(now, vitals[v.OCCUPIED_SECONDS] / vitals[v.CONCURRENCY])
        else:
            self.calls.add(now, vitals[v.CALL_SECONDS] + self._call_seconds())

    def _call_seconds(self) -> float:
        """The age of the oldest call that is running."""
        if self.vitals[v.ACTIVITY] == v.IDLE or not self.serving:
            return 0.0
        began = self.vitals[v.OLDEST_CALL if self.vitals[v.RUNNING] else v.BEAT]
        return float(max(0.0, monotonic() - began))


def _ending_of(code: int) -> tuple[str, Cause]:
    """A signal from outside says nothing of the call that was running."""
    if code == OUT_OF_DESCRIPTORS:
        return "ran out of file descriptors, which the env may be leaking", "shard"
    is_from_outside = -code in (signal.SIGKILL, signal.SIGTERM)
    return processes.describe_exit(code), "shard" if is_from_outside else "crash"
