"""The settings that all the LLM trainers' adapters take, and what follows from them."""

import hashlib
import json
import math
import os
import secrets
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any, Literal, get_args

import numpy as np

from envshard import EpisodeLost
from envshard.adapters.content import as_json, to_text
from envshard.errors import Cause, EpisodeError

Seeds = Literal["group", "row", "fresh"]
FaultReward = float | Literal["lowest"] | None

_NO_SEEDS = """\
nothing tells this row from the others, so every episode would start alike. Drop seeds="row", or \
give the trainer a dataset with a `seed` column:
    prompt = [{"role": "user", "content": ""}]
    Dataset.from_list([{"prompt": prompt, "seed": seed} for seed in range(1000)])\
"""

_lowest: dict[str, float] = {}  # By env: the lowest return that this process has seen.


@dataclass(frozen=True)
class Rules:
    fault_reward: FaultReward = "lowest"
    seeds: Seeds = "group"

    def __post_init__(self) -> None:
        if self.seeds not in get_args(Seeds):
            raise ValueError(f'seeds must be "group", "row" or "fresh", not {self.seeds!r}')
        reward = self.fault_reward
        is_number = isinstance(reward, Real) and math.isfinite(reward)
        if not (is_number or reward in (None, "lowest")):
            raise ValueError(f'fault_reward must be a number, "lowest" or None, not {reward!r}')

    def scores(self, error: Exception) -> bool:
        """Whether the episode gets `fault_reward`: one of its own calls has ended its env."""
        cause = error.cause if isinstance(error, EpisodeError) else None
        return self.fault_reward is not None and cause not in (None, "shard")

    def is_a_loss(self, error: Exception) -> bool:
        return isinstance(error, EpisodeLost) or self.scores(error)

    def reward_for_a_fault(self, returns: Iterable[float]) -> float | None:
        """With "lowest", the reward is at most 0, and at most each of `returns`."""
        if isinstance(self.fault_reward, str):
            return min([0.0, *returns])
        return None if self.fault_reward is None else float(self.fault_reward)

    def seed_for(self, row: Mapping[str, Any], group: object) -> int | None:
        """`group` is None if the trainer does not say. With no seed, a rollout draws its own."""
        if self.seeds == "fresh":
            return None
        if (seed := row.get("seed")) is not None:
            if isinstance(seed, bool) or not isinstance(seed, int | np.integer) or seed < 0:
                raise ValueError(f"a row's seed must be an integer of 0 or more, not {seed!r}")
            return int(seed)
        if self.seeds == "group" and group is None:
            return secrets.randbits(31)
        if self.seeds == "row" and row.keys() <= {"prompt"} and not to_text(row.get("prompt")):
            raise ValueError(_NO_SEEDS)
        hashed = [dict(row), str(group)] if self.seeds == "group" else dict(row)
        text = json.dumps(hashed, sort_keys=True, default=as_json)
        return int.from_bytes(hashlib.sha256(text.encode()).digest()[:4]) >> 1


def note_return(env_id: str, total: float) -> None:
    if total < lowest_return(env_id):
        _lowest[env_id] = total


def lowest_return(env_id: str) -> float:
    return _lowest.get(env_id, 0.0)


def target_or_default(target: str | None) -> str:
    if not (target := target or os.environ.get("ENVSHARD_TARGET")):
        raise ValueError(
            "it needs a `target`, such as k8s://NAMESPACE/NAME; pass one, or set ENVSHARD_TARGET"
        )
    return target


def count_losses(causes: Iterable[Cause | None]) -> dict[str, int]:
    """A metric for every cause, even at 0: trainers expect the same keys from each rollout."""
    found = [*causes]
    return {f"envshard_lost_{cause}": found.count(cause) for cause in get_args(Cause)}
