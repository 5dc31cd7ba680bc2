"""Pickles an env that is made only of classes that the exact pickler has found to be simple.

A text env is pickled with every result, and most text envs need none of the exact pickler's checks.
"""

import pickle
from collections.abc import Callable
from sys import getrefcount
from typing import Any

import numpy as np

from envpod.worker.envs.libraries.base import fields_of

by_class: dict[type, Callable[[Any], Any] | None] = {}
"""The classes whose instances are all pickled alike, each with its reducer if it needs one."""

code: dict[int, tuple[Any, Any]] = {}
"""By their ids: the classes and functions that are pickled by name, each with its reduction."""

singular: set[int] = set()
"""The ids of objects that are not pickled as others of their class are."""


class NeedsCare(Exception):
    pass


def shares_fields(obj: Any) -> bool:
    """Whether something else may hold the object's `__dict__`, as after `self.__dict__ = self`."""
    return getrefcount(fields_of(obj)) > 2


class Pickler(pickle.Pickler):
    def reducer_override(self, obj: Any) -> Any:
        if (key := id(obj)) in code:
            return code[key][1]
        if (kind := type(obj)) in by_class and key not in singular:
            if reduce := by_class[kind]:
                return reduce(obj)
            if not (kind.__dictoffset__ and shares_fields(obj)):
                return NotImplemented
        if kind is np.ndarray and obj.base is None:  # The array is no view of another.
            return NotImplemented
        raise NeedsCare
