"""GEM: `gem:game:GuessTheNumber-v0-hard`. A reset's options are its keywords, such as `idx`."""

import importlib
from typing import Any

from envpod.worker.envs.libraries.base import Spaceless


def make(env_id: str, /, **kwargs: Any) -> "Gem":
    return Gem(importlib.import_module("gem").make(env_id, **kwargs))


class Gem(Spaceless):
    library = "gem"
    can_reuse = False  # GEM's `rg:` envs change their data after a number of resets.

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        return self.inner.reset(seed=seed, **options or {})
