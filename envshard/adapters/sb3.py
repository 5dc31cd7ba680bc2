"""A pool as a Stable-Baselines3 `VecEnv`."""

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
from stable_baselines3.common.vec_env import VecEnv

from envshard import Pool


class ShardVecEnv(VecEnv):  # type: ignore[misc,unused-ignore]
    """`n` envs of `pool`, which behave as they would in a `DummyVecEnv`."""

    def __init__(
        self,
        pool: Pool,
        n: int,
        *,
        kwargs: dict[str, Any] | Sequence[dict[str, Any] | None] | None = None,
        on_lost: Literal["truncate", "raise"] = "truncate",
    ) -> None:
        self._envs = envs = pool.vector(
            n, kwargs=kwargs, autoreset_mode="SameStep", on_lost=on_lost, merge_infos=False
        )
        super().__init__(n, envs.single_observation_space, envs.single_action_space)

    def reset(self) -> Any:
        self._envs.discard()  # SB3 may reset after a step that failed or was interrupted.
        self._envs.async_reset(self._seeds, [options or None for options in self._options])
        observations, *_, info = self._envs.recv()
        self.reset_infos = info["rows"]
        self._reset_seeds()
        self._reset_options()
        return observations

    def step_async(self, actions: Any) -> None:
        self._actions = actions

    def step_wait(self) -> Any:
        observations, rewards, terminated, truncated, info = self._envs.step(self._actions)
        infos, cut_off = info["rows"], (truncated & ~terminated).tolist()
        for index, row in enumerate(infos):
            if "final_info" in row:
                last = {**row.pop("final_info"), "terminal_observation": row.pop("final_obs")}
                if "envshard_lost" in row:
                    last |= {key: row.pop(key) for key in ("envshard_lost", "envshard_lost_cause")}
                self.reset_infos[index], infos[index] = row, last
                row = last
            row["TimeLimit.truncated"] = cut_off[index]
        return observations, rewards.astype(np.float32), terminated | truncated, infos

    def close(self) -> None:
        self._envs.close()

    def get_images(self) -> Sequence[Any]:
        return self._envs.render()

    def has_attr(self, attr_name: str) -> bool:
        return not attr_name.startswith("_") and all(self.env_method("has_wrapper_attr", attr_name))

    def get_attr(self, attr_name: str, indices: Any = None) -> list[Any]:
        return self.env_method("get_wrapper_attr", attr_name, indices=indices)

    def set_attr(self, attr_name: str, value: Any, indices: Any = None) -> None:
        self.env_method("set_wrapper_attr", attr_name, value, indices=indices)

    def env_method(
        self, method_name: str, *method_args: Any, indices: Any = None, **method_kwargs: Any
    ) -> list[Any]:
        envs = list(self._get_indices(indices))
        return list(self._envs.call_on(envs, method_name, *method_args, **method_kwargs))

    def env_is_wrapped(self, wrapper_class: type, indices: Any = None) -> list[bool]:
        """Compares class names, since the class itself may not exist on the shard."""
        wrapped = wrapper_class.__name__ in self._envs.wrapper_names
        return [wrapped for _ in self._get_indices(indices)]
