"""What a collector gathered, and the returns that follow from it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from envshard.rollout import trees
from envshard.rollout.trees import Inputs, Tree


@dataclass(frozen=True, eq=False)
class Batch:
    """Arrays are `[steps, envs, ...]`. Row `t` holds what the policy saw, did and got at step `t`.

    `inputs` has `"obs"` and the views. `valid` is false where a row is no real transition.
    `episode_returns` and `episode_lengths` hold the whole episodes that ended in this batch.
    """

    obs: Tree
    actions: Tree
    rewards: NDArray[np.float64]
    terminated: NDArray[np.bool_]
    truncated: NDArray[np.bool_]
    valid: NDArray[np.bool_]
    extras: Tree
    episode_returns: NDArray[np.float64]
    episode_lengths: NDArray[np.int64]
    inputs: Inputs = field(repr=False)
    # The inputs after each truncated row, in row order, then those after the last step.
    _ends: Inputs = field(repr=False)

    def returns(
        self, value: Callable[[Inputs], Any], gamma: float = 0.99, lam: float = 0.95
    ) -> NDArray[np.float64]:
        """Lambda-returns, which are GAE advantages plus values; 0 where `valid` is false.

        `value` is given inputs with any number of rows, and returns one number for each.
        """
        if not (0 <= gamma <= 1 and 0 <= lam <= 1):
            raise ValueError(f"gamma and lam must be from 0 to 1, not {gamma} and {lam}")
        steps, envs = self.valid.shape
        cut_off = self.valid & self.truncated & ~self.terminated
        ends = _evaluate(value, self._ends, int(cut_off.sum()) + envs)
        following = np.empty((steps, envs))
        following[-1] = ends[-envs:]
        if steps > 1:
            flat = trees.each(lambda leaf: leaf[1:].reshape(-1, *leaf.shape[2:]), self.inputs)
            following[:-1] = _evaluate(value, flat, (steps - 1) * envs).reshape(-1, envs)
        following[cut_off] = ends[:-envs]
        following[self.terminated | ~self.valid] = 0
        # An episode that is lost at the next row is cut off there, like one at the batch's end.
        goes_on = ~(self.terminated | self.truncated)[:-1] & self.valid[1:]
        returns = self.rewards + gamma * following
        for step in reversed(range(steps - 1)):
            surprise = returns[step + 1] - following[step]
            returns[step] += np.where(goes_on[step], gamma * lam * surprise, 0)
        return np.where(self.valid, returns, 0.0)


def _evaluate(value: Callable[[Inputs], Any], inputs: Inputs, rows: int) -> NDArray[np.float64]:
    values = np.asarray(value(inputs)).astype(np.float64)
    if values.shape not in ((rows,), (rows, 1)):
        raise ValueError(f"value must give one number for each of {rows} rows, not {values.shape}")
    return values.reshape(rows)
