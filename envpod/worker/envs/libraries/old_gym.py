"""Envs with the interface of Gym before 0.26, as TextWorld's and ALFWorld's have.

`calls/stepper.py` turns a step's four results into five, as it does for any env.
"""

from typing import Any

from envpod.worker.envs.libraries.base import Plain, Unservable, is_from, signature_of


def is_one(made: Any) -> bool:
    is_known = any(is_from(made, package) for package in ("textworld", "alfworld", "gym"))
    core: Any = getattr(made, "unwrapped", made) if is_known else None
    return hasattr(core, "step") and "seed" not in signature_of(core.reset).parameters


class OldGym(Plain):
    """TextWorld's batch of one, which is all that ALFWorld makes, is served as a single env."""

    def __init__(self, inner: Any) -> None:
        super().__init__(inner)
        is_single = is_from(inner, "textworld", "TextworldGymEnv")
        self._is_batch = is_from(inner, "textworld", "TextworldBatchGymEnv") and not is_single
        if self._is_batch and inner.batch_size != 1:
            raise Unservable(f"it is a batch of {inner.batch_size} games; use batch_size=1")

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        if seed is not None and hasattr(self.inner, "seed"):
            self.inner.seed(seed % 2**32)
        result = self.inner.reset(**options or {})
        has_info = isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)
        return self._unbatched(result) if has_info else (result, {})

    def step(self, action: Any) -> Any:
        return self._unbatched(self.inner.step([action] if self._is_batch else action))

    def _unbatched(self, result: Any) -> Any:
        if not self._is_batch:
            return result
        *parts, infos = result
        return *(part[0] for part in parts), {key: each[0] for key, each in infos.items()}
