"""Sees where an env's own way of pickling leaves out some of its state."""

from collections import deque
from collections.abc import Iterable
from types import GeneratorType, SimpleNamespace
from typing import Any

import numpy as np

from envpod.worker.envs.libraries.base import package_of
from envpod.worker.lasting import generators
from envpod.worker.lasting.first_state import FirstState, is_native
from envpod.worker.lasting.parts import SCALARS
from envpod.worker.snapshots import pickling

_PLAIN = list, dict, set, tuple, deque, bytearray, np.ndarray, np.generic, SimpleNamespace


def holds_state(value: Any) -> bool:
    """Whether the value is data, and not a lock, a connection, code, or a library's helper."""
    kind = type(value)
    if kind in SCALARS or kind in generators.KINDS or issubclass(kind, _PLAIN):
        return value is not None
    return pickling.is_own(kind) or package_of(kind) == "itertools"


def left_out(first: FirstState, hooked: Iterable[Any]) -> str | None:
    """The first attribute of these objects that may have changed and is not in their pickle."""
    for thing in hooked:
        for name, value in _omitted(thing).items():
            is_unseen = type(value) is GeneratorType or is_native(value)
            if is_unseen or (holds_state(value) and _has_changed(thing, name, first)):
                return f"{type(thing).__name__}.{name}"
    return None


def _omitted(thing: Any) -> dict[str, Any]:
    """The attributes that the object's pickle leaves out. A pickled state whose keys are not the
    attributes' names is trusted to cover them all."""
    fields, reduced = getattr(thing, "__dict__", {}), thing.__reduce_ex__(5)
    if isinstance(reduced, str):
        return {}
    arguments, state = reduced[1], reduced[2] if reduced[2:] else None
    if state is None:
        return {k: v for k, v in fields.items() if not any(v is each for each in arguments)}
    if not (isinstance(state, dict) and state.keys() <= fields.keys()):
        return {}
    return {name: value for name, value in fields.items() if _is_blank(state.get(name), value)}


def _is_blank(saved: Any, value: Any) -> bool:
    is_empty = saved is None or (type(saved) in (list, dict, set) and not saved)
    return is_empty and saved is not value and (type(saved) is not type(value) or bool(value))


def _has_changed(thing: Any, name: str, first: FirstState) -> bool:
    part = first.parts.get(first.paths.get(id(thing), ""))
    if part is None or name in part.changes():
        return True
    if not (path := first.paths.get(id(vars(thing)[name]))):
        return False
    inside = f"{path}.", f"{path}["
    return any(p.changes() for at, p in first.parts.items() if at == path or at.startswith(inside))
