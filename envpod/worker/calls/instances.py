"""Hands out instances, and keeps those of finished episodes, since making one can take seconds."""

from collections import deque
from typing import Any

from envpod.settings import Settings
from envpod.worker.calls.host import Host
from envpod.worker.calls.instance import Instance
from envpod.worker.envs.adapting import Factory
from envshard.errors import ProtocolError
from envshard.formats import values


class Instances:
    def __init__(self, factory: Factory, settings: Settings, host: Host) -> None:
        self.discard, self._new_instance = host.discard, host.new_instance
        self._factory, self._settings = factory, settings
        self._spare: dict[bytes, deque[tuple[Instance, float]]] = {}  # With when each was kept.
        self._spare_count = 0

    def take(self, kwargs: bytes, reuse: bool, width: int = 1) -> Instance:
        while reuse and kwargs in self._spare:
            if (spare := self._pop(kwargs)).env is not None:
                return spare
            self.discard(spare)  # Its process has died meanwhile.
        return self._new_instance(kwargs, width, self._construct)

    def keep(self, instance: Instance, now: float) -> None:
        self._spare.setdefault(instance.kwargs, deque()).append((instance, now))
        self._spare_count += 1

    def trim(self, spare: int) -> None:
        while self._spare_count > spare:
            self.discard(self._pop(next(iter(self._spare))))

    def expire(self, now: float) -> None:
        """A spare instance may hold a browser or a sandbox, so it is kept no longer than `idle`."""
        for kwargs, spare in [*self._spare.items()]:
            while spare and now >= spare[0][1] + self._settings.idle:
                self.discard(self._pop(kwargs, oldest=True))

    def _pop(self, kwargs: bytes, oldest: bool = False) -> Instance:
        instance, _ = self._spare[kwargs].popleft() if oldest else self._spare[kwargs].pop()
        if not self._spare[kwargs]:
            del self._spare[kwargs]
        self._spare_count -= 1
        return instance

    def _construct(self, encoded: bytes, width: int) -> Any:
        kwargs, allowed = values.decode(encoded), self._settings.client_kwargs
        if not isinstance(kwargs, dict):
            raise ProtocolError("kwargs must be a dict")
        if "*" not in allowed and (others := [name for name in kwargs if name not in allowed]):
            raise ProtocolError(f"kwargs {others} are not among the shard's clientKwargs {allowed}")
        size = {"num_envs": width} if self._settings.vectorized else {}
        return self._factory(**kwargs | size)
