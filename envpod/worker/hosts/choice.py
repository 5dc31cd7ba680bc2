"""Chooses the host for a shard's env. Some envs turn out to be async only once they are made."""

from typing import Protocol, TypeVar

from envpod import vitals as v
from envpod.worker.calls.host import Host
from envpod.worker.calls.instance import Instance
from envpod.worker.calls.served import Served
from envpod.worker.envs import adapting
from envpod.worker.envs.factories import Maker, NeedsLoop
from envpod.worker.hosts.loop import LoopHost
from envpod.worker.hosts.process.host import ProcessHost
from envpod.worker.hosts.process.process import Processes
from envpod.worker.hosts.serial import SerialHost
from envpod.worker.hosts.threads import ThreadHost

T = TypeVar("T", covariant=True)


class Build(Protocol[T]):
    """Builds the shard, which makes the first instance."""

    def __call__(self, factory: adapting.Factory, *, host: Host) -> T: ...


def start(maker: Maker, served: Served, vitals: v.Vitals, build: Build[T]) -> T:
    unwanted = None
    if not maker.is_async:
        try:
            return build(maker.blocking, host=_host(maker, served, vitals, is_async=False))
        except NeedsLoop as signal:
            unwanted = signal.made
    host = _host(maker, served, vitals, is_async=True)
    if unwanted is not None:
        instance = Instance(b"", 1, lambda *_: unwanted)
        host.run(instance, instance.make(served, is_copy=False))
        host.discard(instance)
        host.close()
    return build(maker, host=host)


def _host(maker: Maker, served: Served, vitals: v.Vitals, is_async: bool) -> Host:
    settings = served.settings
    count = settings.concurrency or (settings.slots if is_async or maker.calls_overlap else 1)
    if settings.is_isolated:
        return ProcessHost(settings, vitals, count, Processes(maker, served, is_async))
    if is_async:
        return LoopHost(settings, vitals, count)
    return SerialHost(vitals) if count == 1 else ThreadHost(settings, vitals, count)
