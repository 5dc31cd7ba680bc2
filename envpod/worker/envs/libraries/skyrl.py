"""skyrl-gym: `skyrl_gym:gsm8k`. A reset's options are the dataset's row, with its `prompt`."""

import importlib
from collections.abc import Callable
from functools import partial
from typing import Any

from envpod.worker.envs.libraries.base import Spaceless


def make(env_id: str, /, **kwargs: Any) -> "SkyRL":
    importlib.import_module("skyrl_gym.envs.registration").spec(env_id)  # Raises if it is unknown.
    return SkyRL(partial(importlib.import_module("skyrl_gym").make, env_id), **kwargs)


class SkyRL(Spaceless):
    """A skyrl-gym env takes its row in its constructor, so each reset makes a new env."""

    library = "skyrl_gym"

    def __init__(
        self, construct: Callable[..., Any], /, env_config: Any = None, **extras: Any
    ) -> None:
        super().__init__(None)
        self._construct, self._config, self._extras = construct, env_config or {}, extras

    async def about(self) -> dict[str, Any]:
        return {"takes_rows": True}

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        row = self._extras | (options or {})
        self.close()
        self.inner = None
        config = importlib.import_module("omegaconf").OmegaConf.create(self._config)
        self.inner = self._construct(env_config=config, extras=row)
        return self.inner.init(list(row.get("prompt", [])))

    def step(self, action: Any) -> Any:
        result = self.inner.step(action)
        info = dict(result["metadata"] or {})
        if result.get("postprocessed_action") is not None:
            info["postprocessed_action"] = result["postprocessed_action"]
        return result["observations"], result["reward"], result["done"], False, info
