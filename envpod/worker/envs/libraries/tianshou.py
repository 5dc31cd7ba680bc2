"""Tianshou's `PettingZooEnv`, which gives a game in turns the interface of one env."""

from typing import Any

from envpod.worker.envs.libraries.base import Plain
from envshard.formats import REWARDS


class Agents(Plain):
    """Its reward is a list, which no vector batches. So that goes in the info, beside the sum."""

    library = "tianshou"
    observation_space = None  # Its observations are not in the space that it has.

    @property
    def core(self) -> Any:
        return self.inner.env.unwrapped

    def step(self, action: Any) -> Any:
        observation, rewards, terminated, truncated, info = self.inner.step(action)
        return observation, sum(rewards), terminated, truncated, {**info, REWARDS: list(rewards)}
