"""Runs a policy on any vector env, in any autoreset mode."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv

from envshard import RemoteVectorEnv
from envshard.rollout import trees
from envshard.rollout.batch import Batch
from envshard.rollout.trees import Inputs, Policy, Tree
from envshard.rollout.views import History, View, check_views

_ALL = slice(None)
_count = np.count_nonzero  # Several times faster than `any`.


class _Turn(NamedTuple):
    """A step of some of the envs."""

    step: int
    rows: Any
    history: History
    actions: Tree


@dataclass
class _Gathered:
    steps: int
    count: int  # Of envs.
    table: dict[str, Tree] = field(default_factory=dict)
    # With overlap, items arrive out of order. So each begins with its place in the table.
    ends: list[tuple[Any, Inputs]] = field(default_factory=list)
    episodes: list[tuple[int, float, int]] = field(default_factory=list)

    def record(self, step: int, rows: Any, **given: Tree) -> None:
        at = step if rows is _ALL else (step, rows)
        for name, row in given.items():
            if name not in self.table:
                self.table[name] = trees.each(partial(self._column_for, rows), row)
            trees.put(self.table[name], at, row)

    def places(self, step: int, rows: Any) -> Any:
        return np.arange(step * self.count, (step + 1) * self.count)[rows]

    def as_batch(self, last: Inputs) -> Batch:
        places, ends = zip(*self.ends, (self.places(self.steps, _ALL), last), strict=True)
        episodes = sorted(self.episodes)
        return Batch(
            **self.table,
            obs=self.table["inputs"]["obs"],
            episode_returns=np.array([each[1] for each in episodes], np.float64),
            episode_lengths=np.array([each[2] for each in episodes], np.int64),
            _ends=trees.take(trees.concatenate(ends), np.argsort(np.concatenate(places))),
        )

    def _column_for(self, rows: Any, leaf: Any) -> Any:
        if rows is not _ALL and leaf.shape[:1] != rows.shape:
            raise ValueError("with overlap, each of the policy's extras needs a row for each env")
        shape = leaf.shape if rows is _ALL else (self.count, *leaf.shape[1:])
        return np.empty((self.steps, *shape), leaf.dtype)


class Collector:
    """Resets `envs` with `seed` at the first `collect`; each later one goes on from there."""

    def __init__(
        self,
        envs: VectorEnv[Any, Any, Any],
        *,
        views: Mapping[str, View] | None = None,
        seed: int | None = None,
        overlap: bool = False,
    ) -> None:
        """With `overlap`, half of the envs step while the policy works on the other half."""
        if overlap and not (type(envs) is RemoteVectorEnv and envs.num_envs > 1):
            raise ValueError(
                "overlap needs 2 or more envs straight from pool.vector, not native ones"
            )
        self._envs: Any = envs
        self._seed = seed
        # Splitting by the parity of a row's bits halves each shard's envs, whether a shard holds
        # consecutive rows or every nth.
        is_odd = np.array([row.bit_count() % 2 for row in range(envs.num_envs)], bool)
        self._parts = [np.flatnonzero(~is_odd), np.flatnonzero(is_odd)] if overlap else [_ALL]
        self._mode = AutoresetMode(envs.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP))
        self._history = History(envs, check_views(views))
        self._needs_reset = True
        self._resetting = np.zeros(envs.num_envs, bool)  # True if the next step only resets.
        self._returns = np.zeros(envs.num_envs)
        self._lengths = np.zeros(envs.num_envs, np.int64)

    def collect(self, policy: Policy, steps: int = 128) -> Batch:
        """`policy(inputs)` returns a batch of actions, or that and a dict of arrays to keep."""
        if steps < 1:
            raise ValueError(f"steps must be 1 or more, not {steps}")
        if self._needs_reset:
            self._reset()
        envs, gathered, pending = self._envs, _Gathered(steps, self._envs.num_envs), None
        parts = [(rows, self._history.part(rows)) for rows in self._parts]
        try:
            for step, (rows, history) in product(range(steps), parts):
                gathered.record(step, rows, inputs=(inputs := history.inputs()))
                actions, extras = trees.split_output(envs.single_action_space, policy(inputs))
                gathered.record(step, rows, extras=trees.each(np.asarray, extras))
                turn = _Turn(
                    step, rows, history, trees.from_batch(envs.single_action_space, actions)
                )
                self._needs_reset = True  # If this step fails, nobody knows where the envs are.
                if rows is _ALL:
                    self._finish(turn, envs.step(actions), gathered)
                else:
                    if pending:
                        self._finish(pending, envs.recv(), gathered)
                    envs.send(actions, rows)
                    pending = turn
                self._needs_reset = False
        finally:  # The episodes go on after an error of the policy too.
            if pending and not self._needs_reset:
                self._needs_reset = True
                self._finish(pending, envs.recv(), gathered)
                self._needs_reset = False
            self._history.rejoin(parts)
        return gathered.as_batch(self._history.inputs())

    def state_dict(self) -> dict[str, Any]:
        """Plain values and arrays. Save it together with the vector's own `save()`."""
        return {
            "seed": self._seed,
            "needs_reset": self._needs_reset,
            "resetting": self._resetting.copy(),
            "returns": self._returns.copy(),
            "lengths": self._lengths.copy(),
            "history": self._history.state_dict(),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Raises ValueError, and changes nothing, if `state` is for other envs or views."""
        if trees.each(np.shape, dict(state)) != trees.each(np.shape, self.state_dict()):
            raise ValueError("this state is not of a Collector with these envs and views")
        self._seed, self._needs_reset = state["seed"], state["needs_reset"]
        self._resetting[:], self._returns[:] = state["resetting"], state["returns"]
        self._lengths[:] = state["lengths"]
        self._history.load_state_dict(state["history"])

    def _reset(self) -> None:
        observations, _ = self._envs.reset(seed=self._seed)
        self._history.restart(_ALL, self._as_tree(observations))
        self._resetting[:], self._returns[:], self._lengths[:] = False, 0, 0
        self._seed, self._needs_reset = None, False

    def _finish(self, turn: _Turn, result: tuple[Any, ...], gathered: _Gathered) -> None:
        (step, rows, history, actions), (batch, rewards, terminated, truncated, info) = turn, result
        rewards = np.array(rewards, np.float64)
        terminated, truncated = np.array(terminated, bool), np.array(truncated, bool)
        observations, ended = self._as_tree(batch), terminated | truncated
        resetting = self._resetting[rows].copy()
        valid = ~(resetting | info["_envshard_lost"] if "_envshard_lost" in info else resetting)
        history.advance(_ALL, actions, rewards, observations)

        has_ending = _count(ended)
        if _count(truncated) and _count(cut_off := valid & truncated & ~terminated):
            if self._mode is AutoresetMode.SAME_STEP:
                for env in np.flatnonzero(cut_off):
                    history.correct(int(env), info["final_obs"][env])
            gathered.ends.append((gathered.places(step, rows)[cut_off], history.inputs(cut_off)))

        begun = ended
        if self._mode is AutoresetMode.NEXT_STEP:
            begun, self._resetting[rows] = resetting, ended
        elif self._mode is AutoresetMode.DISABLED and has_ending:
            mask = np.zeros(gathered.count, bool)
            mask[rows] = ended
            whole = self._as_tree(self._envs.reset(options={"reset_mask": mask})[0])
            observations = trees.take(whole, rows)
        if _count(begun):
            history.restart(begun, trees.take(observations, begun))
        flags = {"terminated": terminated, "truncated": truncated, "valid": valid}
        gathered.record(step, rows, actions=actions, rewards=rewards, **flags)
        returns, lengths = self._returns[rows], self._lengths[rows]
        np.add(returns, rewards, returns, where=valid)
        lengths += valid
        if has_ending:
            whole = ended & valid
            columns = gathered.places(step, rows)[whole], returns[whole], lengths[whole]
            gathered.episodes += zip(*[each.tolist() for each in columns], strict=True)
            returns[ended], lengths[ended] = 0, 0
        if rows is not _ALL:  # Indexing by an array made copies.
            self._returns[rows], self._lengths[rows] = returns, lengths

    def _as_tree(self, observations: Any) -> Tree:
        return trees.from_batch(self._envs.single_observation_space, observations)
