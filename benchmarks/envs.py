"""Envs whose cost is known, so that what is measured is ours."""

import asyncio
import os
import time
from typing import Any

import gymnasium
import numpy as np

TEXT = "x" * 500


class Idle(gymnasium.Env):
    """Never ends. A step sleeps between `low` and `high` seconds, if at all."""

    def __init__(self, low: float = 0, high: float = 0) -> None:
        self.observation_space = gymnasium.spaces.Box(-1, 1, (4,))
        self.action_space = gymnasium.spaces.Discrete(2)
        self._low, self._high = low, high
        self._observation = np.zeros(4, np.float32)

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        super().reset(seed=seed)
        return self._observation, {}

    def step(self, action: Any) -> Any:
        if self._low:
            time.sleep(self.np_random.uniform(self._low, self._high) if self._high else self._low)
        return self._observation, 0.0, False, False, {}

    @property
    def pid(self) -> int:
        return os.getpid()


class Nested(Idle):
    def __init__(self) -> None:
        super().__init__()
        box = self.observation_space
        self.observation_space = gymnasium.spaces.Dict(goal=box, state=box, turn=self.action_space)
        self._observation = {"goal": self._observation, "state": self._observation, "turn": 0}


class Text:
    def reset(self, seed: int | None = None) -> Any:
        return TEXT, {}

    def step(self, action: str) -> Any:
        return TEXT, 0.0, False, False, {}


class Judged(Text):
    """A step waits for an HTTP server, for as many seconds as its action says."""

    def __init__(self, url: str) -> None:
        import httpx

        self._client = httpx.Client(base_url=url, verify=False, timeout=60)

    def step(self, action: str) -> Any:
        return self._client.get(f"/{action}").text, 0.0, False, False, {}


class AsyncJudged(Text):
    def __init__(self, url: str) -> None:
        import httpx

        self._client = httpx.AsyncClient(base_url=url, verify=False, timeout=60)

    async def step(self, action: str) -> Any:
        return (await self._client.get(f"/{action}")).text, 0.0, False, False, {}


class Sleeper(Text):
    def step(self, action: str) -> Any:
        time.sleep(1)
        return super().step(action)


class AsyncSleeper(Text):
    async def step(self, action: str) -> Any:
        await asyncio.sleep(1)
        return super().step(action)


def make(low: float = 0, high: float = 0, nested: bool = False) -> Idle:
    return Nested() if nested else Idle(low, high)
