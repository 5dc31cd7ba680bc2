"""An instance's own process. It runs the worker's orders one by one, and never returns."""

import asyncio
import gc
import logging
import os
import signal
import socket
import tempfile
import traceback
from contextlib import suppress
from time import monotonic, process_time
from typing import Any

from envpod import vitals as v
from envpod.worker.calls.counts import Counts
from envpod.worker.calls.host import Host, run_blocking, settle
from envpod.worker.calls.instances import Instances
from envpod.worker.calls.runner import Runner
from envpod.worker.calls.served import Served
from envpod.worker.envs.factories import Maker, NeedsLoop
from envpod.worker.failures import ENV_ERRORS, Reported, start_failure
from envpod.worker.hosts.process.channel import Begin, Channel, Heartbeat, Ordered, Task, flatten
from envpod.worker.patches import global_random, imports, output, owned_resources
from envshard import processes

log = logging.getLogger("envpod")

_HEARTBEAT_SECONDS = 0.01
_REAPING_SECONDS = 1.0


def run(channel: Channel, begin: Begin, maker: Maker, served: Served) -> None:
    try:
        gc.freeze()  # A collection would write to, and so copy, every page of the worker's.
        os.setpgid(0, 0)
        processes.adopt_orphans()
        os.environ["TMPDIR"] = tempfile.tempdir = begin.folder
        child = _Child(channel, begin, maker, served)
        if begin.is_async:
            child.serve_on_a_loop()
        else:
            child.serve()
    except (EOFError, BrokenPipeError, KeyboardInterrupt):  # The worker or the slot is gone.
        pass
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


class _Heartbeat:
    """Stands in for an instance's heartbeat, and sends it to the worker, which times the call."""

    def __init__(self, channel: Channel) -> None:
        self.told_at, self._activity, self._channel = 0.0, v.CALLING, channel

    def __setitem__(self, field: int, value: float) -> None:
        if field == v.ACTIVITY:
            self._activity = value
        if field == v.ACTIVITY or value > self.told_at + _HEARTBEAT_SECONDS:
            self._channel.send(Heartbeat(self._activity))
            self.told_at = monotonic()


class _Child:
    def __init__(self, channel: Channel, begin: Begin, maker: Maker, served: Served) -> None:
        self._channel, self._served = channel, served
        instances = Instances(maker if begin.is_async else maker.blocking, served.settings, Host(1))
        self._instance = instances.take(begin.kwargs)
        self._instance.heartbeat = self._heartbeat = _Heartbeat(channel)
        global_random.current[0] = streams = self._instance.streams
        imports.after_import("torch", streams.torch.enter)  # No other slot draws here.
        self._counts = Counts(v.attach())
        self._runner: Runner
        self._cpu_seconds, self._reaped_at = process_time(), monotonic()
        self._is_in_call = False

    def serve(self) -> None:
        signal.signal(signal.SIGINT, self._interrupt)
        while True:
            for message in self._channel.receive():
                if type(message) is Task:
                    self._channel.send(run_blocking(self._do(message)))
                else:
                    self._reply(self._run(message))

    def serve_on_a_loop(self) -> None:
        """The loop runs between calls too, for the env's own tasks."""
        loop = asyncio.new_event_loop()
        serving = loop.create_task(self._serve_on_a_loop())
        loop.add_signal_handler(signal.SIGINT, lambda: self._abandon_call() and serving.cancel())
        while not serving.done():
            with suppress(SystemExit, KeyboardInterrupt):  # From a task of the env's own.
                loop.run_until_complete(serving)

    async def _serve_on_a_loop(self) -> None:
        loop, arrived = asyncio.get_running_loop(), asyncio.Event()
        loop.add_reader(self._channel.socket, arrived.set)
        while await arrived.wait():
            arrived.clear()
            for message in self._channel.receive(socket.MSG_DONTWAIT):
                if type(message) is Task:
                    self._channel.send(await self._do(message))
                else:
                    order, then_reset = self._take(message)
                    self._reply(await self._runner.run_as_task(order, then_reset))

    def _run(self, message: Ordered) -> Any:
        order, then_reset = self._take(message)
        reply = self._runner.run(order, then_reset)
        return reply if reply is self._runner.result else settle(reply)

    async def _do(self, task: Task) -> Any:
        if task is Task.CLOSE:
            await self._instance.close()
            self._instance.drop()
            gc.collect()  # So that a file which the env never closed is flushed.
            processes.before_exit()
            output.finish()
            return None
        variables = dict(os.environ)
        try:
            await self._served.learn_from(self._instance)
        except NeedsLoop:
            return NeedsLoop()
        except ENV_ERRORS as error:
            return Reported(start_failure(error))
        # If the factory has set environment variables, the env's import may depend on them. The
        # worker must then leave the import to each instance.
        return self._served.description, os.environ == variables

    def _take(self, message: Ordered) -> tuple[Any, bool]:
        setup, order, then_reset = message
        if setup:
            self._runner = Runner(self._instance, self._counts, setup, self._served)
        self._heartbeat.told_at, self._is_in_call = monotonic(), True
        return order, then_reset

    def _reply(self, reply: Any) -> None:
        self._is_in_call = False
        runner, counts, env = self._runner, self._counts, self._instance.env
        cpu_before, self._cpu_seconds = self._cpu_seconds, process_time()
        done = counts.take(), self._cpu_seconds - cpu_before
        can_reuse = None if env is None else self._instance.can_reuse
        state = runner.reusable, runner.is_handed_over, can_reuse
        self._channel.send((flatten(reply, self._channel.shared), state, done))
        if self._heartbeat.told_at > self._reaped_at + _REAPING_SECONDS:
            self._reaped_at = self._heartbeat.told_at
            _reap_orphans()

    def _interrupt(self, *_: Any) -> None:
        if self._abandon_call():
            raise KeyboardInterrupt

    def _abandon_call(self) -> bool:
        """The slot has been closed. Returns whether a call must end before the env can close."""
        if not self._is_in_call:
            return False
        self._is_in_call = False
        log.setLevel(max(log.level, logging.ERROR))  # The call will fail, through no fault.
        return True


def _reap_orphans() -> None:
    """Reaps only orphans. The env waits for the children that it started itself."""
    own = owned_resources.of_running_instance()
    for pid in processes.children(os.getpid()):
        if not own.has_child(pid):
            with suppress(ChildProcessError):
                os.waitpid(pid, os.WNOHANG)
