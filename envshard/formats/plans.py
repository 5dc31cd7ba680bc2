"""A *plan* says how to make a batch from memory whose contents change at each step."""

from collections.abc import Callable
from typing import Any

import numpy as np

Plan = Any
"""An array to copy, a function to call, a tuple of plans, or a list of keys and plans, which makes
a dict."""

_ARRAY = np.ndarray


def follow(plan: Plan, copy: Callable[[Any], Any]) -> Any:
    if type(plan) is _ARRAY:
        return copy(plan)
    if type(plan) is not list:
        return tuple([follow(part, copy) for part in plan]) if type(plan) is tuple else plan()
    merged = {}
    for pair in plan:
        merged[pair[0]] = follow(pair[1], copy)
    return merged
