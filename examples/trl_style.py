"""TRL's shape: an object for each rollout, reset by a blocking call, stepped from another thread as
a tool, and never closed.

    python examples/trl_style.py [TARGET]
"""

import random
import sys
from concurrent.futures import ThreadPoolExecutor

from number_game import ENV, scripted_move

import envshard


class GameEnvironment:
    def __init__(self, pool: envshard.Pool) -> None:
        self._env = pool.env()  # Its slot is freed when this object is dropped.

    def reset(self, seed: int) -> str:
        self.reward: float | None = 0.0
        self.done = False
        return self._env.reset(seed=seed)[0]

    def guess(self, move: str) -> str:
        """The tool that the model calls."""
        try:
            text, self.reward, terminated, truncated, _ = self._env.step(move)
        except envshard.EpisodeLost:
            self.reward, self.done = None, True  # Left out: a failure is no reward.
            return "The game was interrupted."
        self.done = terminated or truncated
        return text


def generate(environment: GameEnvironment, transcript: str, rng: random.Random) -> float | None:
    while not environment.done:
        transcript = environment.guess(scripted_move(transcript, rng))
    return environment.reward


def main(groups: int = 4, size: int = 8) -> None:
    pool = envshard.connect(sys.argv[1]) if sys.argv[1:] else envshard.local(ENV, shards=2)
    environments = [GameEnvironment(pool) for _ in range(size)]
    with ThreadPoolExecutor(size) as threads:
        for seed in range(groups):
            prompts = [environment.reset(seed) for environment in environments]
            rngs = [random.Random(f"{seed}/{member}") for member in range(size)]
            scores = threads.map(generate, environments, prompts, rngs)
            print(f"group {seed}: rewards {[round(s, 2) for s in scores if s is not None]}")


if __name__ == "__main__":
    main()
