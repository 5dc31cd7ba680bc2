"""Makes env instances, and keeps those of finished episodes, since making one can take seconds."""

import copy
import logging
from collections import deque
from time import monotonic
from typing import Any

from envpod import vitals as v
from envpod.settings import Settings
from envpod.worker import global_random
from envpod.worker.envs import Env, Factory, adapt
from envshard.errors import ProtocolError
from envshard.wire import values

log = logging.getLogger("envpod")


class Instances:
    def __init__(self, factory: Factory, settings: Settings, vitals: v.Vitals) -> None:
        self._spare_count = 0
        self._factory = factory
        self._settings = settings
        self._vitals = vitals
        self._spare: dict[bytes, deque[Env]] = {}
        self.unwanted: deque[Env] = deque()

    def take(self, kwargs: bytes, reuse: bool) -> Env:
        if reuse and kwargs in self._spare:
            return self._pop(kwargs)
        arguments = copy.deepcopy(self._settings.kwargs) | self._allowed(values.decode(kwargs))
        self.trim(self._settings.slots - int(self._vitals[v.USED]))
        self._vitals[v.ACTIVITY] = v.MAKING
        try:
            return adapt(self._factory(**arguments))
        finally:
            self._vitals[v.BEAT] = monotonic()
            self._vitals[v.ACTIVITY] = v.CALLING

    def keep(self, kwargs: bytes, env: Env) -> None:
        self._spare.setdefault(kwargs, deque()).append(env)
        self._spare_count += 1

    def trim(self, spare: int) -> None:
        while self._spare_count > spare:
            self.unwanted.append(self._pop(next(iter(self._spare))))

    def close_one(self) -> None:
        self._vitals[v.BEAT] = monotonic()
        global_random.current = global_random.Streams()  # Not those of the slot that ran last.
        try:
            self.unwanted.popleft().close()
        except (Exception, SystemExit):
            log.exception("an env raised in close")

    def _pop(self, kwargs: bytes) -> Env:
        env = self._spare[kwargs].pop()
        if not self._spare[kwargs]:
            del self._spare[kwargs]
        self._spare_count -= 1
        return env

    def _allowed(self, kwargs: Any) -> dict[str, Any]:
        if not isinstance(kwargs, dict):
            raise ProtocolError("kwargs must be a dict")
        allowed = self._settings.client_kwargs
        if "*" not in allowed and (others := [name for name in kwargs if name not in allowed]):
            raise ProtocolError(f"kwargs {others} are not among the shard's clientKwargs {allowed}")
        return kwargs
