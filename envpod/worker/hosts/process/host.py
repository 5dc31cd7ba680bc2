"""Runs each instance in a process of its own, so that what goes wrong there costs one episode."""

import socket
from collections.abc import Callable
from time import monotonic
from typing import Any

import psutil

from envpod import vitals as v
from envpod.settings import Settings
from envpod.worker.calls.answers import TURN_SECONDS
from envpod.worker.calls.instance import Instance
from envpod.worker.calls.jobs import Job
from envpod.worker.hosts.overlapping import OverlappingHost
from envpod.worker.hosts.process.channel import Heartbeat
from envpod.worker.hosts.process.process import QUICK_SECONDS, Process, Processes
from envpod.worker.hosts.process.remote import END, Ended, IsolatedInstance
from envpod.worker.hosts.timing import Call
from envshard import processes
from envshard.net.poller import MAX_EVENTS, READ, new_poller

_GRACE_SECONDS = 2.0  # How long a closed slot's call may go on before its process is killed.
_ENDING_SECONDS = 0.002  # Between looks at processes that are being ended.
_IDLE_CHECK_SECONDS = 1.0  # Between checks of the memory of instances that are in no call.
_CHECK_SECONDS = 0.05  # Between checks of the others.


class ProcessHost(OverlappingHost):
    def __init__(
        self, settings: Settings, vitals: v.Vitals, concurrency: int, started: Processes
    ) -> None:
        super().__init__(settings, vitals, concurrency)
        self._processes, self._poller = started, new_poller()
        self._limit = settings.instance_bytes
        self._instances: dict[int, IsolatedInstance] = {}  # By their process's `fileno`.
        self._calls: dict[Instance, Call] = {}  # Calls that wait for their process.
        self._graces: dict[Call, float] = {}
        self._looked_at = self._checked_all_at = 0.0

    def new_instance(self, *arguments: Any) -> Instance:
        return IsolatedInstance(*arguments)

    def take_turn(self, jobs: list[Job]) -> None:
        """With a concurrency of 1, waits for each quick call, so that replies share a write."""
        deadline = monotonic() + TURN_SECONDS
        super().take_turn(jobs)
        while self.concurrency == len(self._running) == 1:
            (call,) = self._running.values()
            instance: Any = call.instance
            if not call.slot or call.slot.slow or call.began > deadline or instance.ended:
                return
            self._receive(instance, 0)
            if not self._finished:
                return
            self._collect(monotonic())
            if jobs:
                super().take_turn(jobs)

    def tidy(self) -> bool:
        now = monotonic()
        if self._processes.is_ending_some or now > self._looked_at + _CHECK_SECONDS:
            self._looked_at = now
            self._look_at_processes(now)
        return super().tidy()

    def close(self) -> None:
        super().close()
        while self._instances:  # Instances whose calls timed out.
            self._wait(_ENDING_SECONDS)
            self.tidy()
        self._processes.look_after_import()

    def waiter(self, fileno: int) -> Callable[[float], None]:
        self._poller.register(fileno, READ)
        return self._wait

    def _wait(self, timeout: float) -> None:
        most = self._timer.tick_seconds
        if self._processes.is_ending_some:
            most = _ENDING_SECONDS
        elif self._calls:
            most = min(most, _CHECK_SECONDS)
        timeout = 0 if self._finished else min(timeout, most)
        for fd, _ in self._poller.poll(timeout, MAX_EVENTS):
            if instance := self._instances.get(fd):
                self._receive(instance, socket.MSG_DONTWAIT)
        if self._calls and not self._running:  # Before serving, `tidy` is not called.
            self._look_at_processes(monotonic())

    def _start(self, call: Call) -> None:
        self._resume(call, call.work.send, None)

    def _cancel(self, call: Call) -> None:
        instance: Any = call.instance
        if call.slot and instance.process:
            instance.process.interrupt()
            self._graces.setdefault(call, monotonic() + _GRACE_SECONDS)

    def _give_up(self, call: Call) -> None:
        instance: Any = call.instance
        self._end(instance, Ended("passed its timeout", "timeout", "final"))

    def _seconds_run(self, call: Call) -> float:
        instance: Any = call.instance
        try:
            return sum(psutil.Process(instance.process.pid).cpu_times()[:2])
        except psutil.Error:
            return 0.0

    def _resume(self, call: Call, resume: Callable[[Any], Any], value: Any) -> None:
        try:
            message = resume(value)
        except StopIteration as stop:
            self._graces.pop(call, None)
            self._finished.append((call, stop.value))
            return
        instance: Any = call.instance
        if instance.process is None and not instance.ended:
            self._start_process(instance)
        if instance.process is None or instance.process.is_gone:
            self._resume(call, call.work.throw, instance.ended)
            return
        self._calls[instance] = call
        if message is END:
            self._end(instance, Ended("was closed", "shard", "final"))
        elif not instance.ended:
            try:
                instance.process.channel.send(message)
            except OSError:  # The process has died, or has not read for a long time.
                self._end(instance, None, is_between_calls=True)

    def _start_process(self, instance: IsolatedInstance) -> None:
        try:
            instance.process = process = self._processes.start(instance.kwargs)
        except OSError as error:
            instance.ended = Ended(f"could not be given a process ({error})", "shard", "final")
            return
        instance.heartbeat[v.ACTIVITY] = v.MAKING
        self._instances[process.fileno] = instance
        self._poller.register(process.fileno, READ)

    def _receive(self, instance: Any, flags: int) -> None:
        try:
            messages = instance.process.channel.receive(flags)
        except EOFError:
            self._end(instance, None)
            return
        for message in messages:
            instance.process.on_message()
            if type(message) is Heartbeat:
                instance.heartbeat[:2] = monotonic(), message.activity
            elif (call := self._calls.get(instance)) and not self._is_too_large(instance, call):
                del self._calls[instance]
                self._resume(call, call.work.send, message)

    def _is_too_large(self, instance: IsolatedInstance, call: Call) -> bool:
        """A quick call has had no time to grow by much."""
        if not self._limit or monotonic() <= call.began + QUICK_SECONDS:
            return False
        return self._end_if_too_large(instance)

    def _end_if_too_large(self, instance: IsolatedInstance) -> bool:
        """Returns whether the instance is over the memory limit."""
        if instance.process and self._limit and instance.process.holds_more_than(self._limit):
            message = f"passed the instance memory of {self._settings.instance_memory}"
            self._end(instance, Ended(message, "memory", "final"))
            return True
        return False

    def _end(self, instance: Any, why: Ended | None, is_between_calls: bool = False) -> None:
        """Without a `why`, the process has died, and its exit code will tell how."""
        if instance.ended:
            return
        is_between_calls |= instance not in self._calls
        crash = Ended("", "shard", "before") if is_between_calls else Ended("", "crash", "retry")
        instance.ended = why or crash
        if instance not in self._calls:
            instance.env = None  # So that the instance is not kept for another episode.
        self._poller.unregister(instance.process.fileno)
        self._processes.end(instance.process)

    def _look_at_processes(self, now: float) -> None:
        for process in self._processes.reap():
            self._on_gone(process)
        for call in [call for call, until in self._graces.items() if now > until]:
            self._give_up(call)
        if self._limit:
            if checks_all := now > self._checked_all_at + _IDLE_CHECK_SECONDS:
                self._checked_all_at = now
            for instance in self._instances.values():
                if not instance.ended and (checks_all or instance in self._calls):
                    self._end_if_too_large(instance)

    def _on_gone(self, process: Process) -> None:
        instance = self._instances.pop(process.fileno)
        self._end(instance, None)
        process.channel.socket.close()
        assert instance.ended and process.exit_code is not None
        if not str(instance.ended):
            instance.ended.args = (
                f"ended its process, which {processes.describe_exit(process.exit_code)}",
            )
        if call := self._calls.pop(instance, None):
            self._resume(call, call.work.throw, instance.ended)
