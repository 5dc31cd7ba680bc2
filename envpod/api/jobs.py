"""The statistics that an OpenTinker trainer reads, for each of its jobs."""

from collections import OrderedDict
from dataclasses import dataclass, field
from time import monotonic
from typing import Any

MAX_JOBS = 256
MAX_GAMES = 2**16  # The most game ids that one step of a job remembers. The oldest are forgotten.


@dataclass(slots=True)
class _Tally:
    steps: int = 0
    reward: float = 0.0


@dataclass
class _Round:
    """The figures of one training step."""

    games: OrderedDict[int, _Tally] = field(default_factory=OrderedDict)  # By the hash of an id.
    samples: int = 0
    interactions: int = 0
    finished: int = 0
    final_rewards: float = 0.0
    sum_rewards: float = 0.0
    average_rewards: float = 0.0
    game_steps: int = 0

    def tally(self, instance: str) -> _Tally:
        if hash(instance) not in self.games:
            self.samples += 1
            self.games[hash(instance)] = _Tally()
            if len(self.games) > MAX_GAMES:
                self.games.popitem(last=False)
        return self.games[hash(instance)]

    def unfinished(self) -> list[_Tally]:
        return [tally for tally in self.games.values() if tally.steps]


class Job:
    def __init__(self) -> None:
        self.step = 0
        self.step_began = float("-inf")
        self.cumulative: dict[str, float] = {}
        self._round = _Round()

    def record_reset(self, instance: str) -> None:
        tally = self._round.tally(instance)
        tally.steps, tally.reward = 0, 0.0

    def record_step(self, instance: str, reward: float, done: bool) -> None:
        now, tally = self._round, self._round.tally(instance)
        now.interactions += 1
        tally.steps += 1
        tally.reward += reward
        if done:
            now.finished += 1
            now.final_rewards += reward
            now.sum_rewards += tally.reward
            now.average_rewards += tally.reward / tally.steps
            now.game_steps += tally.steps
            self._count("total_games", 1)
            self.record_reset(instance)

    def next_step(self) -> int:
        """Returns how many games were unfinished."""
        unfinished = len(self._round.unfinished())
        if unfinished:
            self._count("total_incomplete", unfinished)
        self.step, self.step_began, self._round = self.step + 1, monotonic(), _Round()
        return unfinished

    def step_figures(self) -> dict[str, Any]:
        now, unfinished = self._round, self._round.unfinished()
        all_rewards = now.sum_rewards + sum(tally.reward for tally in unfinished)
        return {
            "step": self.step,
            "total_samples": now.samples,
            "games_in_step": now.finished,
            "incomplete_samples": len(unfinished),
            "total_interactions": now.interactions,
            "completion_rate": _mean(now.finished, now.samples),
            "mean_final_reward": _mean(now.final_rewards, now.finished),
            "mean_reward": _mean(now.final_rewards, now.finished),
            "mean_sum_reward": _mean(now.sum_rewards, now.finished),
            "mean_avg_reward": _mean(now.average_rewards, now.finished),
            "mean_game_steps": _mean(now.game_steps, now.finished),
            "mean_sum_reward_all": _mean(all_rewards, now.finished + len(unfinished)),
        }

    def _count(self, name: str, amount: int) -> None:
        self.cumulative[name] = self.cumulative.get(name, 0.0) + amount


class Jobs(OrderedDict[str, Job]):
    def use(self, name: str) -> Job:
        """Creates the job if need be, in place of the one that has gone unused the longest."""
        self[name] = job = self.pop(name, None) or Job()
        if len(self) > MAX_JOBS:
            self.popitem(last=False)
        return job


def _mean(total: float, count: int) -> float:
    return total / count if count else 0.0
