"""Plays one env of any library with random actions, for `run` and `check`."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import envshard
from envshard.cli.actions import env_sampler, sampler
from envshard.formats import values
from envshard.formats.rewards import as_number

_MAX_STEPS = 300
_MAX_SECONDS = 2.0  # For one episode.


@dataclass(frozen=True)
class Inputs:
    """What the user said to give the env."""

    choices: list[str] | None
    as_json: list[str] | None
    options: dict[str, Any] | None
    kwargs: dict[str, Any] | None = None


class Player:
    """Returns results as bytes, without their infos, so that they can be compared."""

    def __init__(self, pool: envshard.Pool, inputs: Inputs, seed: int = 0) -> None:
        self._pool, self._inputs, self._about = pool, inputs, pool.env_info
        self._sample: Callable[[Any], Any]
        self.env: Any
        if mode := self._about.native_autoreset_mode:
            self.env = pool.vector(1, autoreset_mode=mode, on_lost="raise")
            batch = sampler(self.env, inputs.choices, inputs.as_json)
            self._sample = lambda _: batch()
        else:
            self.env = pool.env(kwargs=inputs.kwargs)
            space = self.env.action_space
            self._sample = env_sampler(self._about, space, inputs.choices, inputs.as_json, seed)
        self._last: tuple[Any, ...] = ()  # A reset's result is given the form of a step's.
        self.has_ended = False
        self.total = 0.0  # The episode's return.

    @property
    def is_scored_by_call(self) -> bool:
        return bool(self._about.details.get("has_reward"))

    def reset(self, seed: int | None) -> bytes:
        observation, info = self.env.reset(seed=seed, options=self._inputs.options)
        self._last, self.has_ended, self.total = (observation, 0, False, False, info), False, 0.0
        return values.encode(observation)

    def sample(self) -> Any:
        return self._sample(self._last)

    def step(self, action: Any) -> bytes:
        try:
            self._last = self.env.step(action)
        except envshard.InvalidAction as error:
            return error.reason.encode()
        _, reward, terminated, truncated, _ = self._last
        self.has_ended = bool(terminated) or bool(truncated)
        self.total += as_number(reward)
        return values.encode(self._last[:4])

    def go_on(self, steps: int | None = None) -> tuple[list[Any], list[bytes]]:
        """Plays `steps` steps, or a few seconds, or to the end. Returns the actions and results."""
        actions: list[Any] = []
        results = []
        deadline = time.monotonic() + _MAX_SECONDS if steps is None else math.inf
        while not self.has_ended and len(actions) < (_MAX_STEPS if steps is None else steps):
            actions.append(self.sample())
            results.append(self.step(actions[-1]))
            if time.monotonic() > deadline:
                break
        return actions, results

    def follow(self, actions: Sequence[Any]) -> list[bytes]:
        """Plays another player's actions. One may be illegal, if the two envs have diverged."""
        results = []
        try:
            for action in actions:
                if not self.has_ended:
                    results.append(self.step(action))
        except envshard.EnvError:
            self.has_ended = True
        return results

    def score(self) -> bytes:
        """A tool class gives its reward only when it is asked."""
        if not self.is_scored_by_call:
            return b""
        self.total = as_number(reward := self.env.call("get_reward"))
        return values.encode(reward)

    def save(self) -> Callable[[], "Player"]:
        """Returns a function that makes copies of this player as it is now."""
        data, fields = self.env.save(), dict(vars(self))

        def copy() -> Player:
            twin = object.__new__(Player)
            vars(twin).update(fields, env=self._pool.restore(data))
            return twin

        return copy

    def close(self) -> None:
        self.env.close()
