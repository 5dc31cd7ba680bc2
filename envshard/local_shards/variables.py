"""The variables of the trainer's own modules and classes, as they are when it calls `local`.

A worker imports those modules anew. It then sets the variables whose values differ from the
trainer's.
"""

import argparse
import io
import pickle
import random
import sys
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Iterator
from enum import Enum
from fractions import Fraction
from pathlib import PurePath
from types import BuiltinFunctionType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

import cloudpickle

from envshard.fingerprint import sources

_MAX_BYTES = 2**23  # A larger value is a table that its module loads.
_PLAIN = (
    *(Counter, OrderedDict, defaultdict, deque, range, slice, complex, Fraction, PurePath, Enum),
    *(SimpleNamespace, argparse.Namespace, random.Random),
)

Variables = dict[tuple[str, str], bytes]
"""One module's pickled variables, by their class's name (or "") and their own name.

A variable that cannot be sent has empty bytes.
"""


def read() -> dict[str, Variables]:
    own = sources.not_installed([*sys.modules])
    return {name: dict(_pickled(sys.modules[name], own)) for name in own}


def _pickled(module: ModuleType, own: dict[str, str]) -> Iterator[tuple[tuple[str, str], bytes]]:
    spaces: dict[str, Any] = {"": module}
    for name, value in [*vars(module).items()]:
        is_class = issubclass(type(value), type) and not issubclass(value, Enum)
        if is_class and vars(value).get("__module__") == module.__name__:
            spaces[name] = value
    for owner, space in spaces.items():
        for name, value in [*vars(space).items()]:
            is_code = issubclass(type(value), type | FunctionType | BuiltinFunctionType)
            if not name.startswith("__") and (not is_code or value.__module__ in sources.SCRIPT):
                try:
                    _Pickler(file := _SmallFile(), own).dump(value)
                    yield (owner, name), file.getvalue()
                except Exception:
                    yield (owner, name), b""


class _SmallFile(io.BytesIO):
    def write(self, data: Any) -> int:
        if self.tell() + memoryview(data).nbytes > _MAX_BYTES:
            raise pickle.PicklingError("it is too large")
        return super().write(data)


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """It refuses the objects of libraries, which may stand for a resource of this process."""

    def __init__(self, file: io.BytesIO, own: dict[str, str]) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self._own, self._is_in_script = {*own, *sources.SCRIPT}, False

    def reducer_override(self, obj: Any) -> Any:
        kind = type(obj)
        if issubclass(kind, type | FunctionType | BuiltinFunctionType):
            reduced = super().reducer_override(obj)
            self._is_in_script |= obj.__module__ in sources.SCRIPT
            is_allowed = reduced is NotImplemented or self._is_in_script
        else:
            module = obj.__module__ if kind.__name__.startswith("cython_") else kind.__module__
            reduced, package = NotImplemented, str(module).partition(".")[0]
            is_plain = issubclass(kind, _PLAIN) or package in ("numpy", "pandas")
            is_plain |= str(kind.__module__).startswith("gymnasium.spaces")
            is_allowed = is_plain or kind.__module__ in self._own or self._is_in_script
        if not is_allowed:
            raise pickle.PicklingError("it is no plain value")
        return reduced
