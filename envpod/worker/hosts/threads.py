"""Runs a blocking env on threads: each instance is made, called and closed on its own thread."""

import os
import select
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from queue import SimpleQueue

from envpod import vitals as v
from envpod.settings import Settings
from envpod.worker.calls.host import run_blocking
from envpod.worker.calls.instance import Instance
from envpod.worker.failures import explain
from envpod.worker.hosts.overlapping import OverlappingHost
from envpod.worker.hosts.timing import Call
from envpod.worker.patches import global_random


class ThreadHost(OverlappingHost):
    def __init__(self, settings: Settings, vitals: v.Vitals, concurrency: int) -> None:
        super().__init__(settings, vitals, concurrency)
        self._queues: dict[Instance, SimpleQueue[Call | None]] = {}
        self._threads: dict[Instance, threading.Thread] = {}
        self._woken, self._waker = os.pipe()
        os.set_blocking(self._woken, False)
        self._is_woken = False
        self._events = select.poll()
        self._events.register(self._woken, select.POLLIN)

    def tidy(self) -> bool:
        more = super().tidy()
        self._vitals[v.STUCK] = len(self._abandoned)  # Set after the timeout replies are sent.
        return more

    def waiter(self, fileno: int) -> Callable[[float], None]:
        self._events.register(fileno, select.POLLIN)
        return lambda timeout: self._wait(min(timeout, self._timer.tick_seconds))

    def _wait(self, timeout: float) -> None:
        self._events.poll(0 if self._finished else 1000 * timeout)
        with suppress(BlockingIOError):
            os.read(self._woken, 4096)
        self._is_woken = False

    def _start(self, call: Call) -> None:
        if (calls := self._queues.get(call.instance)) is None:
            calls = SimpleQueue()
            try:
                arguments = call.instance, calls
                thread = threading.Thread(target=self._serve, args=arguments, daemon=True)
                thread.start()
            except RuntimeError as error:  # The container is at its limit of threads.
                call.work.close()
                failure = call.slot.runner.failed("raised", *explain(error)) if call.slot else error
                self._finished.append((call, failure))
                return
            self._queues[call.instance], self._threads[call.instance] = calls, thread
        calls.put(call)

    def _cancel(self, call: Call) -> None:
        if call.slot:
            for sandbox in call.instance.sandboxes:
                sandbox.interrupt()

    def _seconds_run(self, call: Call) -> float:
        thread = self._threads.get(call.instance)
        if sys.platform != "linux" or not (thread and thread.ident):
            return 0.0
        return time.clock_gettime(time.pthread_getcpuclockid(thread.ident))

    def _on_closed(self, instance: Instance) -> None:
        self._threads.pop(instance, None)
        if calls := self._queues.pop(instance, None):
            calls.put(None)

    def _serve(self, instance: Instance, calls: "SimpleQueue[Call | None]") -> None:
        global_random.own.set(instance.streams)
        while call := calls.get():
            self._finished.append((call, run_blocking(call.work)))
            del call  # Otherwise the request's actions would stay in memory until the next call.
            if not self._is_woken:
                self._is_woken = True
                os.write(self._waker, b"!")
