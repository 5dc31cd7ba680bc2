"""A set of shards as a SkyRL env.

SkyRL's config has no room for our settings, so they are the `kwargs` of `skyrl_gym.register`.
"""

import os
import warnings
from collections.abc import Mapping
from concurrent.futures import Future
from typing import Any

import numpy as np
from skyrl_gym.envs.base_text_env import BaseTextEnv

import envshard
from envshard.adapters import hydra
from envshard.adapters.chat import Chat
from envshard.adapters.content import with_urls
from envshard.adapters.libraries.base import Message
from envshard.adapters.rules import Rules, count_losses, target_or_default
from envshard.errors import Cause, EpisodeError

_RULES = "fault_reward", "seeds"
_SETTINGS = "target", "kwargs", "timeout", *_RULES
_ONE_TURN = (
    "max_turns is 1, so the model never sees what its tools return; raise generator.max_turns"
)

_pools: dict[tuple[int, str], Future[envshard.Pool]] = {}


class ShardTextEnv(BaseTextEnv):  # type: ignore[misc,unused-ignore]
    """SkyRL calls the constructor on its event loop, so connecting is left to `init`.

    A lost episode that gets no `fault_reward` raises, since SkyRL has no way to leave one out.
    """

    def __init__(
        self, env_config: Any = None, extras: Mapping[str, Any] | None = None, **settings: Any
    ) -> None:
        super().__init__()
        if unknown := [name for name in settings if name not in _SETTINGS]:
            raise TypeError(f"there are no settings {unknown}, only {list(_SETTINGS)}")
        config = hydra.plain(env_config)
        config = config if isinstance(config, Mapping) else getattr(config, "__dict__", {})
        self._config = settings | dict(config)
        self._target = target_or_default(self._config.get("target"))
        self._rules = Rules(**{name: self._config[name] for name in _RULES if name in self._config})
        self._extras = dict(extras or {})
        self.max_turns = self._extras.get("max_turns")
        self._env: envshard.RemoteEnv | None = None
        self._metrics: dict[str, Any] = {}
        self._cause: Cause | None = None
        self._last_reward: Any = None

    def init(self, prompt: list[Message]) -> tuple[list[Message], dict[str, Any]]:
        self.close()
        pool = _pool_for(self._target, self._config.get("timeout", 60))
        about, row = pool.env_info, {**self._extras, "prompt": prompt}
        self._chat, self.turns = Chat(about, row, self._rules), 0
        self._metrics, self._cause, self._last_reward = {}, None, None
        self._is_skyrls_own = about.library == "skyrl_gym"
        if about.tools and self.max_turns == 1:
            warnings.warn(_ONE_TURN, RuntimeWarning, stacklevel=2)
        self._env = pool.env(kwargs=self._config.get("kwargs"), reuse=True)
        try:
            observation, info = self._env.reset(seed=self._chat.seed, options=self._chat.options)
        except BaseException:
            self.close()
            raise
        return self._for_skyrl(self._chat.first_messages(observation, info)), info

    def step(self, action: str) -> dict[str, Any]:
        if self._env is None:
            raise RuntimeError("this env is not in an episode; call init before step")
        before, self.turns = self._chat.total_reward, self.turns + 1
        try:
            messages, info, done = self._act(self._env, action)
        except EpisodeError as error:
            self._score_fault(error)
            messages, info, done = [], {}, True
        # SkyRL's own envs count their turns themselves.
        done = done or (self.turns == self.max_turns and not self._is_skyrls_own)
        if done:
            self._finish()
        reward: Any = self._chat.total_reward - before
        if self._chat.is_scored_at_the_end and not done:
            reward = self._last_reward = np.array(reward)  # `get_metrics` may add to it.
        result = {"observations": [] if done else self._for_skyrl(messages), "reward": reward}
        if "postprocessed_action" in info:
            result["postprocessed_action"] = info.pop("postprocessed_action")
        return result | {"done": done, "metadata": info}

    def get_metrics(self) -> dict[str, Any]:
        """SkyRL calls this after each episode, even one cut off at its limit with no `done`.

        SkyRL reads the steps' rewards only afterwards, so the score is added to the last in place.
        """
        if self._env is not None and self._last_reward is not None:
            before = self._chat.total_reward
            self._finish()
            self._last_reward += self._chat.total_reward - before
        elif self._env is not None:
            self._env.mark_scored()
        return self._read_metrics() | count_losses([self._cause])

    def close(self) -> None:
        env, self._env = self._env, None
        if env is not None:
            env.close()

    def _act(self, env: envshard.RemoteEnv, text: str) -> tuple[list[Message], Any, bool]:
        chat, done = self._chat, False
        messages: list[Message] = []
        info: dict[str, Any] = {}
        try:
            done = not (actions := chat.actions(text))
            for each in actions:
                observation, reward, terminated, truncated, info = env.step(each)
                chat.add_reward(reward)
                messages += chat.reply(observation, info)
                if done := bool(terminated or truncated):
                    break
        except envshard.InvalidAction as error:
            messages += chat.refusal(error)
        return messages, info, done

    def _finish(self) -> None:
        try:
            if self._env is not None and self._chat.is_scored_at_the_end:
                self._chat.add_reward(self._env.call("get_reward"))
            elif self._env is not None:
                self._env.mark_scored()
            self._read_metrics()
            self._chat.finish()
        except EpisodeError as error:
            self._score_fault(error)
        self.close()

    def _read_metrics(self) -> dict[str, Any]:
        if self._env is not None and self._is_skyrls_own:
            self._metrics = dict(self._env.call("get_metrics"))
        return self._metrics

    def _score_fault(self, error: EpisodeError) -> None:
        self.close()
        self._chat.score_fault(error)
        self._cause = error.cause

    def _for_skyrl(self, messages: list[Message]) -> list[Message]:
        return [each | {"content": with_urls(each["content"])} for each in messages]


def _pool_for(target: str, timeout: float) -> envshard.Pool:
    """Threads share one attempt to connect, so that they do not each wait out the timeout."""
    key, own = (os.getpid(), target), Future[envshard.Pool]()
    if (attempt := _pools.setdefault(key, own)) is own:
        try:
            own.set_result(envshard.connect(target, timeout=timeout))
        except BaseException as error:
            del _pools[key]
            own.set_exception(error)
    return attempt.result()
