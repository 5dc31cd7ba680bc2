"""Seeds for new slots, derived from the trainer's generators as a local env's draws would be.

The generators are only read, so the trainer's own random numbers are the same as with local envs.
"""

import random
import sys
from itertools import count
from typing import Any

import numpy as np
from xxhash import xxh3_64_intdigest

from envshard.formats import values
from envshard.formats.entries import Origin

_open_pools: dict[int, "Origins"] = {}


class Origins:
    """One pool's seeds. Pools that are open at once have different numbers, and so other seeds."""

    def __init__(self) -> None:
        self._pool_number = next(
            number for number in count() if _open_pools.setdefault(number, self) is self
        )
        self.read_generators()

    def read_generators(self) -> None:
        torch: Any = getattr(sys.modules.get("torch"), "default_generator", None)
        states = (
            random.getstate(),
            np.random.get_state(legacy=False),
            bytes(torch.get_state().numpy()) if torch else random.getstate(),
        )
        seeds = (xxh3_64_intdigest(values.encode(each), self._pool_number) >> 16 for each in states)
        self._seeds = [*seeds]

    def of(self, number: int) -> Origin:
        python, numpy, torch = self._seeds
        return python + number, numpy + number, torch + number

    def close(self) -> None:
        del _open_pools[self._pool_number]
