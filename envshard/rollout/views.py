"""Views of past observations, actions and rewards, and the ring buffers that hold them."""

import copy
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal

import numpy as np
from gymnasium.vector import VectorEnv

from envshard.rollout import trees
from envshard.rollout.trees import Inputs, Tree

_RANGE = re.compile(r"\s*([-+]?\d{1,9})\s*:\s*([-+]?\d{1,9})\s*(?::\s*(\d{1,9})\s*)?", re.ASCII)
_MAX_SHIFT = 100_000


@dataclass(frozen=True)
class View:
    """`source` at `shift`: an integer, a list, or "from:to[:step]" with both ends included.

    An integer gives `[envs, ...]` and the others `[envs, shifts, ...]`. Before an episode's start,
    observations repeat its first one, and actions and rewards are zero.
    """

    source: Literal["obs", "action", "reward"]
    shift: int | Sequence[int] | str = 0
    _shifts: Any = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        if self.source not in ("obs", "action", "reward"):
            raise ValueError(f"a view's source is 'obs', 'action' or 'reward', not {self.source!r}")
        shifts = np.asarray(_expand(self.shift) if isinstance(self.shift, str) else self.shift)
        if not shifts.size or shifts.ndim > 1 or shifts.dtype.kind not in "iu":
            raise ValueError(
                f"a shift is an integer, a list of them or a range, not {self.shift!r}"
            )
        newest = 0 if self.source == "obs" else -1
        if shifts.max() > newest:
            raise ValueError(
                f"a policy cannot see the future: the shift of {self.source!r} must be {newest} or "
                f"less, not {self.shift!r}"
            )
        if shifts.min() < -_MAX_SHIFT:
            raise ValueError(f"the shift {self.shift!r} is past the limit of {_MAX_SHIFT} steps")
        object.__setattr__(self, "_shifts", shifts.astype(np.int64))


def _expand(text: str) -> range:
    if not (found := _RANGE.fullmatch(text)):
        raise ValueError(f"a range of shifts is 'from:to' or 'from:to:step', not {text!r}")
    first, last, step = int(found[1]), int(found[2]), int(found[3] or 1)
    if not (step and 0 <= last - first <= _MAX_SHIFT):
        raise ValueError(f"{text!r} must run upwards, over at most {_MAX_SHIFT} steps")
    return range(first, last + 1, step)


def check_views(views: Mapping[str, View] | None) -> dict[str, View]:
    for name, view in (views or {}).items():
        if name == "obs":
            raise ValueError("a view cannot be called 'obs': that is the current observation")
        if not isinstance(view, View):
            raise TypeError(f"the view {name!r} must be a View, not {view!r}")
    return dict(views or {})


class History:
    """Rings of `[depth, envs, ...]`. Row `now` holds the current observation, `now - 1` the action
    and the reward that led to it. An env's `age` keeps its views inside its episode."""

    def __init__(self, envs: VectorEnv[Any, Any, Any], views: Mapping[str, View]) -> None:
        self._views = {"obs": View("obs"), **views}
        self._envs = np.arange(envs.num_envs)
        self._age = np.zeros(envs.num_envs, np.int64)
        self._now = 0
        rows = {
            "obs": trees.zeros(envs.single_observation_space, envs.num_envs),
            "action": trees.zeros(envs.single_action_space, envs.num_envs),
            "reward": np.zeros(envs.num_envs),
        }
        self._depths: dict[str, int] = {}
        for view in self._views.values():
            depth = -int(view._shifts.min())
            if view.source == "obs":
                depth += 1  # For the current observation.
            self._depths[view.source] = max(depth, self._depths.get(view.source, 0))
        self._rings = {
            source: trees.each(lambda leaf, n=depth: np.repeat(leaf[None], n, 0), rows[source])
            for source, depth in self._depths.items()
        }

    def restart(self, envs: Any, observations: Tree) -> None:
        """These envs have begun an episode, with these first observations."""
        self._age[envs] = 0
        self._write("obs", envs, observations)

    def advance(self, envs: Any, actions: Tree, rewards: Any, observations: Tree) -> None:
        """These envs have stepped. The others' rows mean nothing until they restart."""
        self._write("action", envs, actions)
        self._write("reward", envs, rewards)
        self._now += 1
        self._age += 1
        self._write("obs", envs, observations)

    def correct(self, env: int, observation: Any) -> None:
        """Replace one env's current observation."""
        self._write("obs", env, observation)

    def inputs(self, envs: Any = slice(None)) -> Inputs:
        """New arrays, with one row for each of `envs`."""
        if len(self._views) == 1 and type(envs) is slice:  # Only the current observation.
            return {"obs": trees.each(lambda ring: ring[0, envs].copy(), self._rings["obs"])}
        return {name: self._read(view, self._envs[envs]) for name, view in self._views.items()}

    def part(self, envs: Any) -> "History":
        """A copy for these envs alone, which `rejoin` takes back."""
        part = copy.copy(self)
        part._age, part._rings = self._age[envs], trees.take(self._rings, (slice(None), envs))
        part._envs = np.arange(len(part._age))
        return part

    def rejoin(self, parts: Sequence[tuple[Any, "History"]]) -> None:
        """Takes the parts back. A later part may be a step behind the first."""
        self._now = parts[0][1]._now
        for envs, part in parts:
            rings = part._rings
            if behind := self._now - part._now:
                rings = trees.each(partial(np.roll, shift=behind, axis=0), rings)
            self._age[envs] = part._age
            trees.put(self._rings, (slice(None), envs), rings)

    def state_dict(self) -> dict[str, Any]:
        return {
            "now": self._now,
            "age": self._age.copy(),
            "rings": trees.each(np.copy, self._rings),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._now, self._age[:] = state["now"], state["age"]
        trees.put(self._rings, slice(None), state["rings"])

    def _write(self, source: str, envs: Any, rows: Tree) -> None:
        if source in self._rings:
            trees.put(self._rings[source], (self._now % self._depths[source], envs), rows)

    def _read(self, view: View, envs: Any) -> Tree:
        envs = envs[:, None] if view._shifts.ndim else envs
        first = -self._age[envs]
        steps = (self._now + np.maximum(view._shifts, first)) % self._depths[view.source]
        found = trees.take(self._rings[view.source], (steps, envs))
        if view.source != "obs":
            trees.each(lambda leaf: leaf.__setitem__(view._shifts < first, 0), found)
        return found
