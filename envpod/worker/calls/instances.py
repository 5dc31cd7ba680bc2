"""Hands out instances, and keeps those of finished episodes, since making one can take seconds.

An episode may leave state that cannot be put back, so an instance never passes to another client.
"""

from collections import deque
from typing import Any

from envpod.settings import Settings
from envpod.worker.calls.host import Host
from envpod.worker.calls.instance import Instance
from envpod.worker.envs.adapting import Factory
from envshard.errors import ProtocolError
from envshard.formats import values

Key = tuple[bytes, str | None]
"""An instance's kwargs, and the client that may reuse it."""


class Instances:
    def __init__(self, factory: Factory, settings: Settings, host: Host) -> None:
        self.discard, self._new_instance = host.discard, host.new_instance
        self._factory, self._settings = factory, settings
        self._spare: dict[Key, deque[tuple[Instance, float]]] = {}  # With when each was kept.
        self._spare_count = 0

    def take(self, kwargs: bytes, width: int = 1, user: str | None = None) -> Instance:
        while (kwargs, user) in self._spare:
            if (spare := self._pop((kwargs, user))).env is not None:
                return spare
            self.discard(spare)  # Its process has died meanwhile.
        instance: Instance = self._new_instance(kwargs, width, self._construct)
        instance.user = user
        return instance

    def keep(self, instance: Instance, now: float) -> None:
        self._spare.setdefault((instance.kwargs, instance.user), deque()).append((instance, now))
        self._spare_count += 1

    def forget(self, user: str) -> None:
        for key in [key for key in self._spare if key[1] == user]:
            while key in self._spare:
                self.discard(self._pop(key))

    def trim(self, spare: int) -> None:
        while self._spare_count > spare:
            self.discard(self._pop(next(iter(self._spare))))

    def expire(self, now: float) -> None:
        """A spare instance may hold a browser or a sandbox, so it is kept no longer than `idle`."""
        for key, spare in [*self._spare.items()]:
            while spare and now >= spare[0][1] + self._settings.idle:
                self.discard(self._pop(key, oldest=True))

    def _pop(self, key: Key, oldest: bool = False) -> Instance:
        instance, _ = self._spare[key].popleft() if oldest else self._spare[key].pop()
        if not self._spare[key]:
            del self._spare[key]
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
