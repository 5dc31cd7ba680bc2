"""A hash of what `local` sends to its shards: a factory's code, and all that it refers to.

It is the same in every run of a script, also after an edit elsewhere in that script. A pickle is
not, since it holds line numbers, ids and the order of sets.
"""

import ctypes
import dis
import random
import sys
from contextlib import suppress
from enum import Enum
from operator import itemgetter
from types import CellType, CodeType, FunctionType, MappingProxyType, ModuleType
from typing import Any

import cloudpickle
import numpy as np
from xxhash import xxh3_64

from envshard.fingerprint import sources
from envshard.formats import values

_PLAIN = str, bytes, int, float, complex, bool, type(None)
_LOADS = "LOAD_GLOBAL", "LOAD_NAME"
_GENERATORS = random.Random, np.random.Generator, np.random.RandomState


# Where each library keeps the envs that were registered with it.
REGISTRIES = {
    "gymnasium.envs.registration": "registry",
    "textarena.envs.registration": "ENV_REGISTRY",
    "gem.envs.registration": "ENV_REGISTRY",
    "skyrl_gym.envs.registration": "registry",
}


def of_given(env: Any, kwargs: dict[str, Any]) -> str | None:
    """Hashes the objects that only the trainer has. None if `envpod serve` could serve the env."""
    parts = [] if isinstance(env, str) else [env]
    parts += [(name, value) for name, value in sorted(kwargs.items()) if not _travels(value)]
    for module, name in REGISTRIES.items():
        for key, spec in getattr(sys.modules.get(module), name, {}).items():
            entry = getattr(spec, "entry_point", None)
            may_be_used = not isinstance(env, str) or env.endswith(key)
            if may_be_used and callable(entry) and sources.module_of(entry) in sources.SCRIPT:
                parts.append(spec)
    return of(parts) if parts else None


def _travels(value: Any) -> bool:
    try:
        values.encode_sorted(value)
    except (values.CannotTravel, RecursionError):
        return False
    return True


def of(value: Any) -> str:
    digest = _Digest({})
    digest.add(value)
    return digest.hash.hexdigest()


class _Digest:
    def __init__(self, seen: dict[int, Any]) -> None:
        self.hash = xxh3_64()
        self._seen = seen  # Keeps each object alive, so that no other gets its id.

    def add(self, value: Any) -> None:
        waiting = [value]  # Not recursion, since an argument may be a long chain of objects.
        while waiting:
            kind = type(value := waiting.pop())
            if kind in _PLAIN:
                self.hash.update(value if kind is bytes else ascii(value).encode() + b",")
            elif id(value) in self._seen:
                self.hash.update(b"#%d," % self._seen[id(value)][0])
            else:
                # The compiler merges equal constants, so their identity must not count.
                if kind not in (tuple, frozenset, CodeType):
                    self._seen[id(value)] = len(self._seen), value
                parts = self._parts(value)
                self.hash.update(f"{kind.__qualname__}:{len(parts)},".encode())
                waiting += reversed(parts)

    def _parts(self, value: Any) -> Any:
        kind = type(value)
        if kind in (list, tuple):
            return value
        if kind in (dict, MappingProxyType):
            # The keys' order may come from a set.
            is_named = all(type(key) is str for key in value)
            return sorted(value.items(), key=itemgetter(0)) if is_named else [*value.items()]
        if kind in (set, frozenset):
            return sorted(map(self._apart, value))
        if kind is CodeType:
            return value.co_code, value.co_consts, value.co_names, value.co_varnames
        if isinstance(value, ModuleType):
            return [value.__name__]
        if isinstance(value, type | FunctionType):
            return _parts_of_code(value)
        if isinstance(value, Enum):
            return kind, value.name, value.value
        if isinstance(value, np.ndarray) and not value.dtype.hasobject:
            return str(value.dtype), value.shape, value.tobytes()
        if isinstance(value, _GENERATORS) or kind.__module__.startswith("multiprocessing"):
            return []  # Their state is the run's, and not the code's.
        if kind.__module__ == "torch.storage":  # Its pickle holds its address.
            storage = value.untyped().cpu()
            return [ctypes.string_at(storage.data_ptr(), storage.nbytes())]
        return _reduced(value)

    def _apart(self, value: Any) -> str:
        digest = _Digest({} if type(value) in _PLAIN else dict(self._seen))
        digest.add(value)
        return digest.hash.hexdigest()


def _parts_of_code(value: Any) -> Any:
    found: Any = None if value.__module__ in sources.SCRIPT else sys.modules.get(value.__module__)
    for name in value.__qualname__.split("."):
        found = getattr(found, name, None)
    if found is value or value.__module__ == "builtins":  # A shard imports it.
        return value.__module__, value.__qualname__
    if isinstance(value, type):
        fields = {name: each for name, each in vars(value).items() if _is_behaviour(name, each)}
        return value.__qualname__, value.__bases__, fields
    names = sorted(_names_in(value.__code__) & value.__globals__.keys())
    used = [(name, value.__globals__[name]) for name in names]
    return value.__code__, value.__defaults__, value.__kwdefaults__, value.__closure__, used


def _is_behaviour(name: str, member: Any) -> bool:
    """Python and libraries keep line numbers, ids and caches in a class too."""
    return isinstance(member, FunctionType) or not name.startswith(("__", "_abc_"))


def _names_in(code: CodeType) -> set[str]:
    """The global names that the code and its inner functions use."""
    own = {each.argval for each in dis.get_instructions(code) if each.opname in _LOADS}
    return own.union(*(_names_in(each) for each in code.co_consts if isinstance(each, CodeType)))


def _reduced(value: Any) -> Any:
    """What a pickle of the value would hold."""
    if type(value) is CellType:
        with suppress(ValueError):  # It is empty.
            return [value.cell_contents]
        return []
    try:
        reduce = cloudpickle.Pickler.dispatch_table.get(type(value))
        reduced = reduce(value) if reduce else value.__reduce_ex__(4)
    except Exception:  # Only its type counts then. Whether it can be sent is not decided here.
        return [type(value)]
    if isinstance(reduced, str):
        return [reduced]
    # Its fourth and fifth parts are iterators, over a list's members and a dict's items.
    return [[*part] if at in (3, 4) and part else part for at, part in enumerate(reduced)]
