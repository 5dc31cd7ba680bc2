"""A peer in a process of its own: `runner KIND ENV COUNT` prints a rate for each line it reads."""

import sys
from typing import Any

import gymnasium
import numpy as np

from benchmarks.measure import stepper


def sync(env: str, count: int) -> Any:
    return gymnasium.vector.SyncVectorEnv([lambda: gymnasium.make(env)] * count)


class RayActors:
    """Two actors, each with half of the envs in a SyncVectorEnv."""

    def __init__(self, env: str, count: int) -> None:
        import ray

        ray.init(
            num_cpus=2, include_dashboard=False, _node_ip_address="127.0.0.1", logging_level="ERROR"
        )
        self._get = ray.get
        self.action_space = sync(env, count).action_space
        actor = ray.remote(gymnasium.vector.SyncVectorEnv)
        self._actors = [
            actor.remote([lambda: gymnasium.make(env)] * (count // 2)) for _ in range(2)
        ]

    def reset(self) -> None:
        self._get([actor.reset.remote() for actor in self._actors])

    def step(self, actions: Any) -> list[Any]:
        halves = zip(self._actors, np.split(actions, 2), strict=True)
        first, second = self._get([actor.step.remote(half) for actor, half in halves])
        return [np.concatenate(pair) for pair in zip(first[:4], second[:4], strict=True)]


if __name__ == "__main__":
    run = stepper({"sync": sync, "ray": RayActors}[sys.argv[1]](sys.argv[2], int(sys.argv[3])))
    for _ in sys.stdin:
        print("rate", run(), flush=True)
