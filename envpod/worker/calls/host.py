"""The interface of a host, which runs a shard's env calls. `hosts/` has one of each kind."""

from collections.abc import Callable, Coroutine
from inspect import isawaitable
from typing import Any, TypeVar, cast

from envpod.worker.calls.instance import Instance

T = TypeVar("T")


class Host:
    def __init__(self, concurrency: int) -> None:
        self.concurrency = concurrency
        self.is_full = False  # No call can start until another has ended.

    def new_instance(self, *arguments: Any) -> Instance:
        return Instance(*arguments)

    def run(self, instance: Instance, work: Coroutine[Any, Any, Any]) -> None:
        """Before serving: run something on an instance that has no slot, and wait for it."""
        raise NotImplementedError

    def take_turn(self, jobs: list[Any]) -> None:
        """Run or start some of one client's calls, and drop the jobs that have none left."""
        raise NotImplementedError

    def discard(self, instance: Instance) -> None:
        """Close the instance soon, after any call that it is in."""
        raise NotImplementedError

    def tidy(self) -> bool:
        """Do what is due between turns. Returns whether there is more to do at once."""
        raise NotImplementedError

    def waiter(self, fileno: int) -> Callable[[float], None] | None:
        """A function that waits until `fileno` is ready or `tidy` is due, if no poll would do."""
        return None

    def close(self) -> None:
        """Return once every discarded instance is closed."""
        raise NotImplementedError


def run_blocking(call: Coroutine[Any, Any, T]) -> T:
    """Runs a runner's coroutine without a loop. A blocking env's coroutine never suspends."""
    try:
        call.send(None)
        while True:
            call.throw(TypeError("an env whose reset and step are not async returned an awaitable"))
    except StopIteration as stop:
        result: T = stop.value
        return result


def settle(reply: Any) -> Any:
    """A blocking env's reply, from what `Runner.run` has returned."""
    return run_blocking(cast(Any, reply)) if isawaitable(reply) else reply
