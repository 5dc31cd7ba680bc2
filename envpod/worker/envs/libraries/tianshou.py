"""Tianshou's `PettingZooEnv`, which gives a game in turns the interface of one env."""

from typing import Any

from envpod.worker.envs.libraries.base import Plain
from envshard.formats import REWARDS


class Agents(Plain):
    """No vector can batch a list of rewards, so it goes in the info and the reward is its sum."""

    library = "tianshou"
    observation_space = None  # The env's observations are not in the space that it declares.

    @property
    def core(self) -> Any:
        return self.inner.env.unwrapped

    def step(self, action: Any) -> Any:
        observation, rewards, terminated, truncated, info = self.inner.step(action)
        return observation, sum(rewards), terminated, truncated, {**info, REWARDS: list(rewards)}
