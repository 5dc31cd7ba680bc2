"""What stands in the worker for an instance and its runner, which are in another process.

Their coroutines yield what is to be sent there. The host resumes them with the answer, or throws
`Ended` into them.
"""

import importlib
import types
from collections.abc import Generator
from contextlib import suppress
from typing import Any

from envpod.worker.calls.counts import Counts
from envpod.worker.calls.instance import Instance
from envpod.worker.calls.runner import Runner
from envpod.worker.calls.served import Served
from envpod.worker.calls.stepper import Order, Setup
from envpod.worker.hosts.process.channel import Task, flatten_order, unflatten
from envpod.worker.hosts.process.process import Process
from envshard.formats.packing import PackedResult
from envshard.protocol import messages as m

_REUSABLE: Any = types.SimpleNamespace(can_reuse=True)
_NOT_REUSABLE: Any = types.SimpleNamespace(can_reuse=False)
END = object()
"""Yielded to have the process ended. `Ended` answers it."""


class Ended(Exception):
    """The instance's process is gone."""

    def __init__(self, message: str, cause: m.Cause, ending: m.Ending) -> None:
        super().__init__(message)
        self.cause, self.ending = cause, ending


@types.coroutine
def _ask(message: Any) -> Generator[Any, Any, Any]:
    return (yield message)


class IsolatedInstance(Instance):
    """Here `env` tells only whether the process has an env, and whether that can be reused."""

    __slots__ = ("ended", "process")

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.process: Process | None = None
        self.ended: Ended | None = None  # Why its process is gone, or is about to be.

    async def describe_to(self, served: Any) -> None:
        if isinstance(answer := await _ask(Task.DESCRIBE), Exception):
            self.env = _NOT_REUSABLE  # The process may have made an env, which must be closed.
            raise answer
        self.env, (description, may_import) = _NOT_REUSABLE, answer
        if may_import and description.module:
            with suppress(Exception):  # So that forked instances need not each import the module.
                importlib.import_module(description.module)
        served.adopt(description)

    async def close(self) -> None:
        if self.process:
            with suppress(Ended):
                if self.env is not None:
                    await _ask(Task.CLOSE)
                await _ask(END)


class RemoteRunner(Runner):
    def __init__(self, instance: Instance, counts: Counts, setup: Setup, served: Served) -> None:
        super().__init__(instance, counts, setup, served)
        self._setup = setup
        self._told: Instance | None = None  # The instance that was sent the setup.

    async def run_as_task(self, order: Order, then_reset: bool) -> PackedResult | m.SlotReply:
        instance: Any = self.instance
        setup = None if self._told is instance else self._setup
        self._told = instance
        try:
            flat, state, done = await _ask((setup, flatten_order(order), then_reset))
        except Ended as error:
            instance.env = None
            if instance.process and instance.process.is_interrupted:
                return m.Failed(0, 0, "request", "the slot was closed")  # Nobody reads this reply.
            return self.dropped(str(error), error.cause, error.ending)
        self.reusable, self.is_handed_over, can_reuse = state
        instance.env = None if can_reuse is None else _REUSABLE if can_reuse else _NOT_REUSABLE
        self.counts.add(*done)
        return unflatten(flat, self.result, instance.process.channel.shared, self.cell)
