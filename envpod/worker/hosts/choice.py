"""Chooses the host for a shard's env. Some envs turn out to be async only once they are made."""

import asyncio
from collections.abc import Callable
from functools import partial
from inspect import isawaitable
from typing import Any, TypeVar

from envpod import vitals as v
from envpod.settings import Settings
from envpod.worker import envs
from envpod.worker.factories import Maker
from envpod.worker.host import Host
from envpod.worker.hosts.loop import LoopHost
from envpod.worker.hosts.serial import SerialHost
from envpod.worker.hosts.threads import ThreadHost
from envpod.worker.instance import Instance
from envpod.worker.libraries.base import Unservable

T = TypeVar("T")


class _NeedsLoop(Unservable):
    def __init__(self, made: Any) -> None:
        super().__init__("this instance is async, and the first that the shard made was not")
        self.made = made


def start(
    maker: Maker, settings: Settings, vitals: v.Vitals, build: Callable[[envs.Factory, Host], T]
) -> T:
    """`build` makes the first instance."""
    host: Host
    unwanted = None
    if not maker.is_async:
        count = settings.concurrency or 1
        host = SerialHost(vitals) if count == 1 else ThreadHost(settings, vitals, count)
        try:
            return build(partial(_make_blocking, maker), host)
        except _NeedsLoop as signal:
            host.close()
            unwanted = signal.made
    host = LoopHost(settings, vitals, settings.concurrency or settings.slots)
    if unwanted is not None:
        instance = Instance(b"", 1, lambda *_: unwanted)
        host.run(instance, instance.make())
        host.discard(instance)
        host.close()
    return build(maker, host)


def _make_blocking(maker: Maker, **kwargs: Any) -> Any:
    try:
        made = maker(**kwargs)
    except RuntimeError as error:
        if str(error) == _no_loop_message():
            raise _NeedsLoop(None) from error
        raise
    if isawaitable(made) or envs.is_async(made):
        raise _NeedsLoop(made)
    return made


def _no_loop_message() -> str:
    try:
        return str(asyncio.get_running_loop())
    except RuntimeError as error:
        return str(error)
