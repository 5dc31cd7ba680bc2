"""Replaces a library's functions, also for modules that have imported them by name already."""

import sys
from typing import Any

_replaced: dict[int, tuple[Any, Any]] = {}  # By the old function's id: the old and the new.


def replace(owner: Any, name: str, new: Any) -> None:
    old = getattr(owner, name)
    _replaced[id(old)] = old, new
    setattr(owner, name, new)


def update_imported_names() -> None:
    """For a fork of the trainer, in which `from random import choice` has run."""
    for name, module in [*sys.modules.items()]:
        is_library = name.partition(".")[0] in ("numpy", "envpod", *sys.stdlib_module_names)
        space = getattr(module, "__dict__", None)
        if type(space) is dict and (name == "__main__" or not is_library):
            for key, value in [*space.items()]:
                if id(value) in _replaced:
                    space[key] = _replaced[id(value)][1]
