"""Runs an async env's calls as tasks of one event loop, which runs while the worker waits."""

import asyncio
import types
from collections.abc import Callable, Generator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from contextvars import Context
from functools import partial
from time import monotonic
from typing import Any

from envpod import vitals as v
from envpod.settings import Settings
from envpod.worker import global_random
from envpod.worker.hosts.overlapping import Call, OverlappingHost
from envpod.worker.instance import Instance


class LoopHost(OverlappingHost):
    def __init__(self, settings: Settings, vitals: v.Vitals, concurrency: int) -> None:
        super().__init__(settings, vitals, concurrency)
        self._contexts: dict[Instance, Context] = {}
        self._loop = asyncio.new_event_loop()
        # The default has a handful of threads, behind which calls of `to_thread` would queue.
        self._loop.set_default_executor(ThreadPoolExecutor(concurrency + 32))

    def waiter(self, fileno: int) -> Callable[[float], None]:
        self._loop.add_reader(fileno, self._loop.stop)
        return lambda timeout: self._wait(min(timeout, self._patience))

    def _wait(self, timeout: float) -> None:
        timer = self._loop.call_later(timeout, self._loop.stop)
        with suppress(SystemExit):  # An env's own task called `exit`. Only that task ends.
            self._loop.run_forever()
        timer.cancel()

    def _start(self, call: Call) -> None:
        if (context := self._contexts.get(call.instance)) is None:
            context = self._contexts[call.instance] = Context()
            context.run(global_random.own.set, call.instance.streams)
        call.handle = self._loop.create_task(self._run_marked(call), context=context)
        call.handle.add_done_callback(partial(self._on_done, call))

    def _cancel(self, call: Call) -> None:
        call.handle.cancel()

    def _on_closed(self, instance: Instance) -> None:
        self._contexts.pop(instance, None)

    def _on_done(self, call: Call, task: "asyncio.Task[Any]") -> None:
        call.work.close()  # A task that was cancelled at once never started this coroutine.
        call.handle = _DONE
        if not task.cancelled():
            self._finished.append((call, task.result()))
        else:
            self._finished.append(
                (call, call.slot and call.slot.runner.failed("raised", "CancelledError"))
            )
        self._loop.stop()

    async def _run_marked(self, call: Call) -> Any:
        return await self._marked(call)

    @types.coroutine
    def _marked(self, call: Call) -> Generator[Any, Any, Any]:
        """Names the call in the vitals whenever its code runs, in case it crashes or blocks."""
        vitals, instance = self._vitals, call.instance
        client, slot = (
            (call.job.client.mark, call.slot.number) if call.job and call.slot else (0, 0)
        )
        resume: Callable[[Any], Any] = call.work.send
        value = None
        while True:
            vitals[v.BEAT], vitals[v.CLIENT], vitals[v.SLOT] = monotonic(), client, slot
            vitals[v.ACTIVITY] = v.MAKING if instance.env is None else v.CALLING
            try:
                awaited = resume(value)
            except StopIteration as stop:
                return stop.value
            finally:
                vitals[v.BEAT], vitals[v.CLIENT] = monotonic(), v.UNKNOWN
            try:
                resume, value = call.work.send, (yield awaited)
            except BaseException as error:
                resume, value = call.work.throw, error


_DONE = types.SimpleNamespace(cancel=lambda: False)  # Breaks the cycle of a call and its task.
