"""A pool as a Tianshou vector env."""

import copy
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, Literal

import numpy as np
from gymnasium.vector.utils import concatenate, create_empty_array, iterate

from envshard import EnvError, Pool
from envshard.formats import REWARDS

_NOT_SEEDABLE = "raised AttributeError", "raised NotImplementedError"


class ShardVectorEnv:
    """`n` envs of `pool`, for Tianshou's `Collector`.

    With `wait_num` or `timeout` it suits `AsyncCollector`: a step returns the first `wait_num`
    results, or those that are ready after `timeout` seconds, and at least one.
    """

    def __init__(
        self,
        pool: Pool,
        n: int,
        wait_num: int | None = None,
        timeout: float | None = None,
        *,
        kwargs: dict[str, Any] | Sequence[dict[str, Any] | None] | None = None,
        on_lost: Literal["truncate", "raise"] = "truncate",
    ) -> None:
        if not (wait_num is None or 1 <= wait_num <= n) or not (timeout is None or timeout > 0):
            raise ValueError(
                f"wait_num must be 1 to {n} and timeout positive: {wait_num}, {timeout}"
            )
        self._envs = envs = pool.vector(
            n, kwargs=kwargs, autoreset_mode="Disabled", on_lost=on_lost, merge_infos=False
        )
        self.env_num, self.wait_num, self.timeout = n, wait_num or n, timeout
        self.is_async = self.wait_num != n or timeout is not None
        self.waiting_id: list[int] = []
        self.action_space = [copy.deepcopy(envs.single_action_space) for _ in range(n)]
        self.observation_space = [envs.single_observation_space] * n
        self._no_reward: Any = None  # In a game of several agents, a zero for each agent.
        if pool.env_info.library == "tianshou":
            self.observation_space = self.get_env_attr("observation_space")
            self._no_reward = [0] * len(self.get_env_attr("agents", 0)[0])
        self.metadata = [envs.metadata] * n
        self._early: dict[int, tuple[Any, ...]] = {}  # Results that came while others were awaited.

    def __len__(self) -> int:
        return self.env_num

    @property
    def is_closed(self) -> bool:
        return self._envs.closed

    def reset(self, env_id: Any = None, **kwargs: Any) -> tuple[Any, Any]:
        """As in Tianshou, one `seed` goes to every env alike; `seed()` gives each its own."""
        ids = self._ids(env_id)
        seed, options = kwargs.pop("seed", None), kwargs.pop("options", None)
        if kwargs:
            raise TypeError(f"reset takes seed and options, not {list(kwargs)}")
        return self._reset(ids, [seed] * len(ids), options)

    def step(self, action: Any, id: Any = None) -> tuple[Any, ...]:
        ids = self._ids(id)
        if action is not None:
            space = self._envs.single_action_space
            if space.shape is None:  # Tianshou lists such actions one by one.
                empty: Any = create_empty_array(space, len(action))
                action = concatenate(space, action, empty)
            self._envs.send(action, ids)
            self.waiting_id += ids
        if action is None or not self.is_async:
            self._wait_for(ids)
        else:
            missing = min(self.wait_num, len(self.waiting_id)) - len(self._early)
            if missing > 0:
                with suppress(TimeoutError):
                    self._receive(missing, self.timeout)
            if not self._early:
                self._receive(1)
            ids = list(self._early)
        self.waiting_id = [each for each in self.waiting_id if each not in ids]
        return self._hand_over(ids)

    def seed(self, seed: int | Sequence[int] | None = None) -> list[Any]:
        """Seeds each action space, and each env: by its own `seed`, or else by resetting it."""
        ids = self._ids(None)
        seeds: list[Any] = [None] * len(ids)
        if seed is not None:
            seeds = list(seed) if isinstance(seed, Sequence) else [seed + index for index in ids]
        for space, each in zip(self.action_space, seeds, strict=True):
            space.seed(each)
        results, unseeded = [[each] for each in seeds], []
        has_own = self._envs.call("has_wrapper_attr", "seed")
        for index, each in zip(ids, seeds, strict=True):
            try:
                if self._envs.wrapper_names or not has_own[index]:  # A wrapper hides the method.
                    unseeded.append(index)
                else:
                    (results[index],) = self._envs.call_on(index, "seed", each)
            except EnvError as error:
                if not any(name in str(error) for name in _NOT_SEEDABLE):
                    raise
                unseeded.append(index)
        if unseeded:
            self._reset(unseeded, [seeds[index] for index in unseeded], None)
        return results

    def get_env_attr(self, key: str, id: Any = None) -> list[Any]:
        return list(self._envs.call_on(id, "get_wrapper_attr", key))

    def set_env_attr(self, key: str, value: Any, id: Any = None) -> None:
        self._envs.call_on(id, "set_wrapper_attr", key, value)

    def render(self, **kwargs: Any) -> list[Any]:
        return list(self._envs.render())

    def close(self) -> None:
        self._envs.close()

    def _ids(self, given: Any) -> list[int]:
        return list(range(self.env_num)) if given is None else np.atleast_1d(given).tolist()

    def _reset(self, ids: list[int], seeds: list[Any], options: Any) -> tuple[Any, Any]:
        self._envs.async_reset(seeds, options, ids)
        self._wait_for(ids)
        observations, *_, infos = self._hand_over(ids)
        for info in infos:
            del info["env_id"]  # Tianshou sets it at steps only.
        return observations, infos

    def _wait_for(self, ids: list[int]) -> None:
        while missing := sum(each not in self._early for each in ids):
            self._receive(missing)

    def _receive(self, count: int, timeout: float | None = None) -> None:
        batch, rewards, terminated, truncated, info = self._envs.recv(count, timeout)
        observations = iterate(self._envs.observation_space, batch)
        rows = zip(observations, rewards, terminated, truncated, strict=True)
        ids = info["env_id"].tolist()
        for each, row, row_info in zip(ids, rows, info["rows"], strict=True):
            if self._no_reward:
                row = row[0], row_info.pop(REWARDS, self._no_reward), *row[2:]
            self._early[each] = *row, {**row_info, "env_id": each}

    def _hand_over(self, ids: list[int]) -> tuple[Any, ...]:
        return tuple(map(np.array, zip(*(self._early.pop(each) for each in ids), strict=True)))
