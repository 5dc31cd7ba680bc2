"""Runs an async env's calls as tasks of one event loop, which runs while the worker waits."""

import asyncio
import types
from collections.abc import Callable, Generator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from contextvars import Context
from functools import partial
from time import monotonic
from typing import Any

from envpod import vitals as v
from envpod.settings import Settings
from envpod.worker.calls.instance import Instance
from envpod.worker.hosts.overlapping import OverlappingHost
from envpod.worker.hosts.timing import Call
from envpod.worker.patches import global_random, torch_random

_DONE = types.SimpleNamespace(cancel=lambda: False)  # Breaks the cycle of a call and its task.


class _Threads(ThreadPoolExecutor):
    """Runs `to_thread` calls, and remembers each one's slot, since cancelling ends no thread."""

    def __init__(self, count: int) -> None:
        super().__init__(count)
        self.unfinished: dict[Future[Any], global_random.Streams] = {}

    def submit(self, *args: Any, **kwargs: Any) -> Future[Any]:
        future = super().submit(*args, **kwargs)
        self.unfinished[future] = global_random.running()
        future.add_done_callback(self.unfinished.pop)
        return future


class LoopHost(OverlappingHost):
    def __init__(self, settings: Settings, vitals: v.Vitals, concurrency: int) -> None:
        super().__init__(settings, vitals, concurrency)
        self._contexts: dict[Instance, Context] = {}
        self._loop = asyncio.new_event_loop()
        # The default executor has few threads, so calls of `to_thread` would queue.
        self._threads = _Threads(concurrency + 32)
        self._loop.set_default_executor(self._threads)
        # Calls of `to_thread` that outlived their instance, and from when each counts as stuck.
        self._ownerless: dict[Future[Any], float] = {}
        self._seconds: dict[Instance, float] = {}

    def tidy(self) -> bool:
        more = super().tidy()
        if self._ownerless:
            now = monotonic()
            self._ownerless = {key: at for key, at in self._ownerless.items() if not key.done()}
            self._vitals[v.STUCK] = sum(now >= at for at in self._ownerless.values())
        return more

    def waiter(self, fileno: int) -> Callable[[float], None]:
        self._loop.add_reader(fileno, self._loop.stop)
        return lambda timeout: self._wait(min(timeout, self._timer.tick_seconds))

    def _wait(self, timeout: float) -> None:
        timer = self._loop.call_later(timeout, self._loop.stop)
        # If an env's own task calls `exit`, only that task ends.
        with suppress(SystemExit, KeyboardInterrupt):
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

    def _give_up(self, call: Call) -> None:
        self._disown_threads(call.instance, stuck_at=0.0)
        self._cancel(call)

    def _seconds_run(self, call: Call) -> float:
        return self._seconds.get(call.instance, 0.0)

    def _disown_threads(self, instance: Instance, stuck_at: float) -> None:
        for future, streams in self._threads.unfinished.copy().items():
            if streams is instance.streams:
                self._ownerless.setdefault(future, stuck_at)

    def _on_closed(self, instance: Instance) -> None:
        self._disown_threads(instance, monotonic() + self._settings.step_timeout)
        self._seconds.pop(instance, None)
        self._contexts.pop(instance, None)

    def _on_done(self, call: Call, task: "asyncio.Task[Any]") -> None:
        call.work.close()  # A task that was cancelled at once never started this coroutine.
        call.handle = _DONE
        if task.cancelled():
            outcome = call.slot and call.slot.runner.failed("raised", "CancelledError")
        else:
            outcome = task.result()
        self._finished.append((call, outcome))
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
            vitals[v.BEAT] = began = monotonic()
            vitals[v.CLIENT], vitals[v.SLOT] = client, slot
            vitals[v.ACTIVITY] = v.MAKING if instance.env is None else v.CALLING
            if swaps_torch := torch_random.swaps.are_on:
                instance.streams.torch.enter()
            try:
                awaited = resume(value)
            except StopIteration as stop:
                return stop.value
            finally:
                if swaps_torch:
                    instance.streams.torch.leave()
                vitals[v.BEAT] = now = monotonic()
                vitals[v.CLIENT] = v.UNKNOWN
                self._seconds[instance] = self._seconds.get(instance, 0.0) + now - began
            try:
                resume, value = call.work.send, (yield awaited)
            except BaseException as error:
                resume, value = call.work.throw, error
