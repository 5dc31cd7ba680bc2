"""Callers' arguments as requests, checked before any env is touched."""

from collections.abc import Collection
from typing import Any

import numpy as np

from envshard.formats import CONTAINS, values
from envshard.formats.entries import Call, Reset

READ_ONLY = "action_masks", "compute_reward", "compute_terminated", "compute_truncated"
"""Methods that change nothing, and that trainers call so often that they would fill a journal."""


def reset(seed: Any, options: Any, drawn: bool = False) -> Reset:
    if seed is not None:
        if isinstance(seed, bool) or not isinstance(seed, int | np.integer):
            raise TypeError(f"a seed must be an integer or None, not {seed!r}")
        if seed < 0:
            raise ValueError(f"a seed must not be negative, as {seed} is")
        seed = int(seed)
    if not isinstance(options, dict | None):
        raise TypeError(f"options must be a dict or None, not {options!r}")
    encoded = values.encode_checked("options", options)
    return Reset(seed=values.encode(seed), options=encoded, drawn=drawn)


def call(
    name: Any, args: tuple[Any, ...], kwargs: dict[str, Any], read_only: Collection[str] = READ_ONLY
) -> Call:
    if not isinstance(name, str):
        raise TypeError(f"an attribute's name must be text, not {name!r}")
    arguments = values.encode_checked("a call", (args, kwargs))
    # A goal env's `compute_*` methods are pure functions of their arguments. A method of such a
    # name that takes no arguments works on the env itself.
    is_other = name.startswith("compute_") and not (args or kwargs) and (*read_only,) == READ_ONLY
    reads = (name in read_only and not is_other) or name == CONTAINS
    return Call(name=values.printable(name), arguments=arguments, read_only=reads)


def check_names(read_only: Any) -> list[str]:
    if read_only is None:
        return list(READ_ONLY)
    if isinstance(read_only, str) or not all(isinstance(name, str) for name in read_only):
        raise TypeError(f"read_only must be a list of methods' names, not {read_only!r}")
    return list(read_only)


def check_count(name: str, count: Any) -> int:
    if isinstance(count, bool) or not isinstance(count, int | np.integer):
        raise TypeError(f"{name} must be an integer, not {count!r}")
    if count < 1:
        raise ValueError(f"{name} must be 1 or more, not {count}")
    return int(count)
