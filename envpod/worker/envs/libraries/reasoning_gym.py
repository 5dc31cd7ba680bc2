"""reasoning-gym: `reasoning_gym:leg_counting`. An episode is one question and its answer."""

import importlib
import random
from contextlib import suppress
from typing import Any

from envpod.worker.envs.libraries.base import Spaceless
from envshard.formats import ANY_QUESTION


def make(name: str, /, **kwargs: Any) -> "Questions":
    # Without a seed, each instance would draw a dataset of its own.
    library = importlib.import_module("reasoning_gym")
    return Questions(library.create_dataset(name, **{"seed": 0} | kwargs), "size" not in kwargs)


class Questions(Spaceless):
    library = "reasoning_gym"
    _is_endless = False  # For snapshots of release 0.3.0, which lack it.

    def __init__(self, inner: Any, is_endless: bool) -> None:
        """A dataset `is_endless` if nobody chose its size: any index then gives a question."""
        super().__init__(inner)
        self._is_endless = is_endless

    async def about(self) -> dict[str, Any]:
        return {"takes_rows": True}

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        """The row is `options` itself, or the one at its `index`, or else the one at the seed."""
        options, size = options or {}, len(self.inner)
        if "question" in options:
            self._row = {name: each for name, each in options.items() if name != ANY_QUESTION}
            return options["question"], {}
        if self._is_endless and options.get(ANY_QUESTION) and "index" not in options and seed:
            with suppress(IndexError):  # A few datasets are lists.
                self._row = self.inner[seed]
                return self._row["question"], {"index": seed}
        index = options.get("index", random.randrange(size) if seed is None else seed % size)
        if isinstance(index, bool) or index not in range(size):
            raise IndexError(f"index must be an integer below the size {size}, not {index!r}")
        self._row = self.inner[int(index)]
        return self._row["question"], {"index": int(index)}

    def step(self, action: Any) -> Any:
        return "", self.inner.score_answer(action, self._row), True, False, {}
