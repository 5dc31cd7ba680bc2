"""reasoning-gym: `reasoning_gym:leg_counting`. An episode is one question and its answer."""

import importlib
import random
from typing import Any

from envpod.worker.libraries.base import Spaceless


def make(name: str, /, **kwargs: Any) -> "Questions":
    # Without a seed, each instance would draw a dataset of its own.
    library = importlib.import_module("reasoning_gym")
    return Questions(library.create_dataset(name, **{"seed": 0} | kwargs))


class Questions(Spaceless):
    library = "reasoning_gym"

    async def about(self) -> dict[str, Any]:
        return {"takes_rows": True}

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        """The question is the row in `options`, or that of its `index`, or else the seed's."""
        options, size = options or {}, len(self.inner)
        if "question" in options:
            self._row = options
            return options["question"], {}
        index = options.get("index", random.randrange(size) if seed is None else seed % size)
        if isinstance(index, bool) or index not in range(size):
            raise IndexError(f"index must be an integer below the size {size}, not {index!r}")
        self._row = self.inner[int(index)]
        return self._row["question"], {"index": int(index)}

    def step(self, action: Any) -> Any:
        return "", self.inner.score_answer(action, self._row), True, False, {}
