"""Plays a fixed list of seeded episodes to their ends, on slots of its own."""

from collections import Counter, deque
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from envshard import EpisodeLost, Pool, RemoteVectorEnv
from envshard.rollout import trees
from envshard.rollout.trees import Policy
from envshard.rollout.views import History, View, check_views

_MAX_LOSSES = 3  # How often one episode is played again after a loss.


@dataclass(frozen=True, eq=False)
class EvalResult:
    """`returns[k]` and `lengths[k]` belong to the episode with the seed `seed + k`."""

    returns: NDArray[np.float64]
    lengths: NDArray[np.int64]
    mean_return: float
    healthy_shards: int
    recreated_workers: int
    lost_episodes: int


class Evaluator:
    """Takes `envs` slots for the length of each evaluation."""

    def __init__(
        self,
        pool: Pool,
        envs: int = 8,
        *,
        kwargs: dict[str, Any] | None = None,
        views: Mapping[str, View] | None = None,
        on_end: Callable[[EvalResult], object] | None = None,
    ) -> None:
        if envs < 1:
            raise ValueError(f"envs must be 1 or more, not {envs}")
        self._pool, self._envs, self._kwargs = pool, envs, kwargs
        self._views, self._on_end = check_views(views), on_end
        self._background = ThreadPoolExecutor(1, thread_name_prefix="envshard-evaluator")

    def evaluate(
        self,
        policy: Policy,
        episodes: int = 20,
        *,
        seed: int = 0,
        options: dict[str, Any] | None = None,
        max_steps: int = 100_000,
    ) -> EvalResult:
        if episodes < 1 or max_steps < 1:
            raise ValueError(f"episodes and max_steps must be 1 or more: {episodes}, {max_steps}")
        pool = self._pool
        recreated = pool.stats.recreated_workers
        count = min(self._envs, episodes)
        with closing(pool.vector(count, kwargs=self._kwargs, autoreset_mode="Disabled")) as envs:
            play = _Play(envs, History(envs, self._views), episodes, seed, options, max_steps)
            while play.start_episodes():
                play.step(policy)
        result = EvalResult(
            returns=play.returns,
            lengths=play.lengths,
            mean_return=float(play.returns.mean()),
            healthy_shards=sum(not shard.draining for shard in pool.shards),
            recreated_workers=pool.stats.recreated_workers - recreated,
            lost_episodes=play.losses.total(),
        )
        if self._on_end:
            self._on_end(result)
        return result

    def submit(
        self,
        policy: Policy,
        episodes: int = 20,
        *,
        seed: int = 0,
        options: dict[str, Any] | None = None,
        max_steps: int = 100_000,
    ) -> Future[EvalResult]:
        """`evaluate` on a background thread, after those submitted before."""
        return self._background.submit(
            self.evaluate, policy, episodes, seed=seed, options=options, max_steps=max_steps
        )


class _Play:
    def __init__(
        self,
        envs: RemoteVectorEnv,
        history: History,
        episodes: int,
        seed: int,
        options: dict[str, Any] | None,
        max_steps: int,
    ) -> None:
        self.returns = np.zeros(episodes)
        self.lengths = np.zeros(episodes, np.int64)
        self.losses: Counter[int] = Counter()
        self._envs, self._history = envs, history
        self._seed, self._options, self._max_steps = seed, options, max_steps
        self._unplayed = deque(range(episodes))
        self._playing = np.full(envs.num_envs, -1)  # Each env's episode, or -1 if it is idle.

    def start_episodes(self) -> bool:
        """Returns whether any episode is under way."""
        idle = np.flatnonzero(self._playing < 0)[: len(self._unplayed)]
        if idle.size:
            self._playing[idle] = [self._unplayed.popleft() for _ in idle]
            seeds = [self._seed + int(episode) for episode in self._playing[idle]]
            self._envs.async_reset(seeds, self._options, env_id=idle)
            self._history.restart(idle, self._as_tree(self._envs.recv()[0]))
        return bool((self._playing >= 0).any())

    def step(self, policy: Policy) -> None:
        space, busy = self._envs.single_action_space, np.flatnonzero(self._playing >= 0)
        output, _ = trees.split_output(space, policy(self._history.inputs()))
        actions = trees.take(trees.from_batch(space, output), busy)
        self._envs.send(actions, env_id=busy)
        observations, rewards, terminated, truncated, info = self._envs.recv()
        self._history.advance(busy, actions, rewards, self._as_tree(observations))
        episodes = self._playing[busy]
        self.returns[episodes] += rewards
        self.lengths[episodes] += 1
        has_ended = terminated | truncated | (self.lengths[episodes] >= self._max_steps)
        self._playing[busy[has_ended]] = -1
        if "_envshard_lost" in info:
            for episode in episodes[info["_envshard_lost"]].tolist():
                self._play_again(episode)

    def _play_again(self, episode: int) -> None:
        self.losses[episode] += 1
        if self.losses[episode] > _MAX_LOSSES:
            seed = self._seed + episode
            message = f"the episode with the seed {seed} was lost {self.losses[episode]} times"
            raise EpisodeLost(message, seed=seed, options=self._options)
        self.returns[episode], self.lengths[episode] = 0, 0
        self._unplayed.append(episode)

    def _as_tree(self, observations: Any) -> Any:
        return trees.from_batch(self._envs.single_observation_space, observations)
