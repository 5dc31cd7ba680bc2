"""Pickles an env exactly, also where its own way of pickling loses state or cannot be loaded."""

import copyreg
import dis
import io
import operator
import pickle
import random
import re
import shutil
import sys
import weakref
from collections import Counter
from collections.abc import Callable, Container, Iterator, Mapping
from contextvars import ContextVar
from functools import lru_cache
from tempfile import TemporaryDirectory
from types import FunctionType, MethodType
from typing import Any

import cloudpickle
import msgspec
import numpy as np
from gymnasium.utils import EzPickle

from envpod.worker.snapshots import quick, unpickling
from envpod.worker.snapshots.reducers import arrays, atari, constants, containers, files
from envshard.fingerprint.sources import SCRIPT
from envshard.sandbox import Sandbox

_MAX_PATH = 16
# What `id` gives, when pickled: an address in the heap or a mapping, on x86-64 or else on Arm.
_ADDRESS = re.compile(rb"\x8a(\x06.{5}[\x55-\x7f]|\x07.{5}[\xaa-\xff]\x00)", re.DOTALL)
_SEARCHED_BYTES = 2**16
_NO_PREFIX = containers.Prefix(b"", {})

_VARYING = np.void, TemporaryDirectory  # Only some of their instances need a reducer.
_HOOKS = "__reduce_ex__", "__reduce__", "__getstate__"
# The pickling hooks of these packages say nothing about an env's folders and processes.
_LIBRARIES = {"envpod", "envshard", "gymnasium", "numpy", "pandas", "pydantic", "scipy", "torch"}

_sent_classes: dict[tuple[str, str], type] = {}
_own_modules = {*SCRIPT}
_module_generators: dict[str, Any] = {}
_sandboxes: ContextVar[list[Sandbox]] = ContextVar("sandboxes")

Links = Callable[[Container[int]], Any]
"""Takes the ids of the pickled objects, and returns a second value that may refer to them."""


class Pickled(msgspec.Struct):
    data: bytes = b""
    holds_code: bool = False  # Such as a lambda's.
    holds_own_code: bool = False  # The env's, and not a library's.
    hooked: list[Any] = []  # The objects that say how they are pickled.
    functions: list[Any] = []  # The functions whose code the pickle holds.
    # The pickle has an address, or a set whose copy would have another order.
    is_doubtful: bool = False
    gap: str | None = None  # Names some state that a copy would lack.
    sandboxes: list[Sandbox] = []  # The pickle has only their indexes in this list.


def note_sent_classes() -> None:
    """Call once `envshard.local`'s factory is loaded. Its classes from `__main__` can be found
    only here, and a snapshot should name them, not carry their code."""
    seen, unseen = set[type](), [object]
    while unseen:
        if (kind := unseen.pop()) not in seen:
            seen.add(kind)
            unseen += type.__subclasses__(kind)
    hidden = [kind for kind in seen if not _can_be_imported(kind)]
    names = Counter(map(_name, hidden))
    _sent_classes.update({_name(kind): kind for kind in hidden if names[_name(kind)] == 1})


def note_own_modules(names: set[str]) -> None:
    _own_modules.update(names)
    quick.singular.update(constants.note(namespaces(names)))


def note_module_generators(by_path: dict[str, Any]) -> None:
    _module_generators.clear()
    _module_generators.update(by_path)
    quick.singular.update(map(id, by_path.values()))


def is_own(kind: type) -> bool:
    return _name(kind)[0] in _own_modules


def namespaces(modules: set[str]) -> dict[str, Any]:
    """By their names: the variables of these modules and of the script, and their classes."""
    found = {name: vars(sys.modules[name]) for name in sorted(modules & sys.modules.keys())}
    own = [
        each
        for module, space in found.items()
        for each in space.values()
        if issubclass(type(each), type) and vars(each).get("__module__") == module
    ]
    for kind in _sent_classes.values():
        if kind.__module__ in SCRIPT:
            own.append(kind)
            for method in vars(kind).values():
                if isinstance(method, FunctionType) and method.__module__ == kind.__module__:
                    found[kind.__module__] = method.__globals__
    return found | {f"{kind.__module__}:{kind.__qualname__}": kind for kind in own}


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, made: Pickled, hands_over: bool = False) -> None:
        super().__init__(file := io.BytesIO(), pickle.HIGHEST_PROTOCOL)
        self.arrays: list[Any] = []
        self.sharing: arrays.Sharing | None = None
        self.copied: Container[int] | None = ()  # The ids of constants to copy. None is all.
        # By the id of each named constant: its mutable parts.
        self.constants: dict[int, list[Any]] = {}
        self._made, self._hands_over, self.file = made, hands_over, file
        self._storages: dict[tuple[int, Any], Any] = {}

    def dumps(self, value: Any) -> bytes:
        self.dump(value)
        return self.file.getvalue()

    def objects(self) -> Iterator[Any]:
        return (each for _, each in self.memo.copy().values())

    def entangled_constants(self) -> set[int]:
        """The constants of which the env also holds a mutable part. They must be copied with it."""
        held = {*map(id, self.objects())} if self.constants else set()
        return {key for key, parts in self.constants.items() if not held.isdisjoint(map(id, parts))}

    def reducer_override(self, obj: Any) -> Any:
        kind: Any = type(obj)
        if isinstance(obj, type | FunctionType):
            return self._reduce_code(obj)
        if isinstance(obj, np.ndarray) and kind.__reduce__ is np.ndarray.__reduce__:
            self.arrays.append(obj)
            return self.sharing.reduce(obj) if self.sharing else NotImplemented
        if kind is Sandbox:
            if obj not in self._made.sandboxes:
                self._made.sandboxes.append(obj)
            return _sandbox, (self._made.sandboxes.index(obj),)
        if _is_global_generator(obj):
            return _global_generator, (isinstance(obj, random.Random),)
        if kind is MethodType and _is_global_generator(obj.__self__):
            return getattr, (obj.__self__, obj.__name__)
        for path, generator in _module_generators.items():
            if obj is generator:
                return _module_generator, (path,)
        if (name := constants.name_of(obj)) and (reduced := self._reduce_constant(obj, name)):
            return reduced
        if kind is io.TextIOWrapper:
            return files.reduce(obj)
        if kind is TemporaryDirectory and self._hands_over:
            return _temporary_directory, (vars(obj),)
        if getattr(kind, "__getstate__", None) is EzPickle.__getstate__:  # EzPickle loses state.
            return _alike(obj, _reduce_ez)
        if _has_own_hooks(kind):
            self._made.hooked.append(obj)
        # Loading asks an empty object for `__setstate__`, and such a wrapper then recurses.
        if (
            hasattr(kind, "__getattr__")
            and kind.__new__ is object.__new__
            and _has_only_fields(kind)
        ):
            return _alike(obj, _reduce_fields)
        return self._reduce_foreign(obj, _name(kind))

    def _reduce_code(self, obj: Any) -> Any:
        if isinstance(obj, type) and _sent_classes.get(_name(obj)) is obj:
            reduced: Any = _sent_class, _name(obj)
            quick.code[id(obj)] = obj, reduced
            return reduced
        if (reduced := super().reducer_override(obj)) is NotImplemented:
            quick.code[id(obj)] = obj, reduced
        elif obj.__module__ != "builtins":
            self._made.holds_code = True
            if isinstance(obj, FunctionType):
                self._made.functions.append(obj)
            self._made.holds_own_code |= obj.__module__ in _own_modules
        return reduced

    def _reduce_foreign(self, obj: Any, name: tuple[str, str]) -> Any:
        if isinstance(obj, np.void) and obj.base is not None:  # A record is a view of its table.
            return operator.getitem, (np.asarray(obj), ())
        if name[0].startswith("numpy.ma") and name[1] == "MaskedArray":
            # A reduction has no keywords. These are its dtype, copy, subok and ndmin.
            usual, keep_mask = (None, False, True, 0), True
            return type(obj), (obj.data, obj.mask, *usual, obj.fill_value, keep_mask, obj.hardmask)
        if name == ("torch.storage", "TypedStorage"):  # Each view of a tensor brings its own.
            first = self._storages.setdefault((obj._cdata, obj.dtype), obj)
            return NotImplemented if first is obj else (_same, (first,))
        if name[0].partition(".")[0] == "pandas" and name[1] in ("DataFrame", "Series"):
            # They share memory only until a write, but their copies would go on sharing it.
            return obj.copy().__reduce_ex__(pickle.HIGHEST_PROTOCOL)
        kind: Any = type(obj)
        is_usual = not (kind in self.dispatch_table or _has_own_hooks(kind) or kind in _VARYING)
        if is_usual and quick.shares_fields(obj) and _has_only_fields(kind):
            make, arguments, _, items, pairs = obj.__reduce_ex__(pickle.HIGHEST_PROTOCOL)
            return make, arguments, vars(obj), items, pairs, _adopt
        return _alike(obj, None) if is_usual else NotImplemented

    def _reduce_constant(self, obj: Any, name: str) -> Any:
        if self.copied is None or id(obj) in self.copied:
            return None
        apart = _Pickler(self._made)
        apart.copied = None
        if len(pickled := apart.dumps(obj)) > constants.MAX_BYTES:
            constants.forget(obj)
            return None
        parts = (each for each in apart.objects() if not constants.name_of(each))
        self.constants[id(obj)] = [each for each in parts if type(each).__hash__ is None]
        return constants.restore, (name, pickled)


class _UnhookedPickler(_Pickler):
    def reducer_override(self, obj: Any) -> Any:
        kind: Any = type(obj)
        return (tuple, ()) if _has_own_hooks(kind) else super().reducer_override(obj)


class _ChangePickler(_Pickler):
    def __init__(self, made: Pickled, paths: dict[int, str]) -> None:
        self._paths = paths
        super().__init__(made)

    def persistent_id(self, obj: Any) -> str | None:
        path = self._paths.get(id(obj))
        if path is None and type(obj) is Sandbox:
            raise pickle.PicklingError("a sandbox goes only with a snapshot")
        return path


def dumps(value: Any, hands_over: bool = False, links: Links | None = None) -> Pickled:
    """With `hands_over`, the copy is to take the place of the original."""
    pickler = _dump(value, made := Pickled(), hands_over, _NO_PREFIX)
    memo = pickler.memo.copy() if constants.containers else {}  # A copy is slow.
    if memo and (prefix := containers.prefix_for(memo)):
        memo = _dump(value, made := Pickled(), hands_over, prefix).memo.copy()
    addresses = _ADDRESS.findall(made.data, 0, _SEARCHED_BYTES)
    made.is_doubtful = bool(addresses)
    if links or addresses or made.functions or pickle.EMPTY_SET in made.data:
        memo = memo or pickler.memo.copy()
        sets = (each for _, each in memo.values() if type(each) is set)
        made.is_doubtful |= any([*{*[*each]}] != [*each] for each in sets)
        made.gap = _variables_apart(made.functions, memo)
        if not (made.gap or made.hooked):  # An object's own hooks may mend the ids that it keeps.
            made.gap = _kept_id(addresses, memo)
    if links:  # The value's objects are in the memo, but the objects in the links' keys may be new.
        linker = _Pickler(made, hands_over)
        linker.memo = memo
        made.data += linker.dumps(links(memo))
    return made


def _kept_id(addresses: list[bytes], memo: dict[int, tuple[int, Any]]) -> str | None:
    """Names an object whose id the env keeps. The object's copy would have another id."""
    for each in addresses:
        if found := memo.get(int.from_bytes(each[1:], "little")):
            return f"the id of one of its {type(found[1]).__name__} objects"
    return None


def _variables_apart(functions: list[Any], pickled: Container[int]) -> str | None:
    """Names a variable that a function shares, and of which its copy would get its own."""
    unique = {id(each): each for each in functions}.values()
    users = Counter(id(cell) for each in unique for cell in each.__closure__ or ())
    for each in unique:
        if id(each.__globals__) in pickled:
            return f"the globals of the function {each.__name__}"
        cells = zip(each.__code__.co_freevars, each.__closure__ or (), strict=True)
        if {name for name, cell in cells if users[id(cell)] > 1} & _assigned(each.__code__):
            return f"a variable that the function {each.__name__} shares"
    return None


@lru_cache(maxsize=256)
def _assigned(code: Any) -> set[str]:
    return {each.argval for each in dis.get_instructions(code) if each.opname == "STORE_DEREF"}


def _dump(value: Any, made: Pickled, hands_over: bool, prefix: containers.Prefix) -> Any:
    """Sets `made.data`, and returns the pickler that wrote it."""
    try:
        pickler: Any = quick.Pickler(file := io.BytesIO(), pickle.HIGHEST_PROTOCOL)
        if prefix.memo:
            pickler.memo = prefix.memo
        pickler.dump(value)
    except quick.NeedsCare:
        pickler = _dump_with_care(value, made, hands_over, prefix)
        file = pickler.file
    made.data = prefix.data + file.getvalue()
    return pickler


def _dump_with_care(
    value: Any, made: Pickled, hands_over: bool, prefix: containers.Prefix
) -> _Pickler:
    def dump(copied: Container[int] = (), sharing: arrays.Sharing | None = None) -> _Pickler:
        pickler = _Pickler(made, hands_over)
        pickler.memo, pickler.copied, pickler.sharing = prefix.memo, copied, sharing
        pickler.dump(value)
        return pickler

    last = dump()
    if entangled := last.entangled_constants():
        last = dump(entangled)
    if sharing := arrays.Sharing(last.arrays, last.objects):
        last = dump(entangled, sharing)
    return last


def loads(data: bytes, sandboxes: list[Sandbox]) -> list[Any]:
    """The value, and then its links if it has any."""
    token = _sandboxes.set(sandboxes)
    try:
        return unpickling.load_all(data)
    finally:
        _sandboxes.reset(token)


def dumps_changes(value: Any, paths: dict[int, str]) -> bytes:
    """An object whose id is in `paths` is pickled as its path."""
    data = _ChangePickler(made := Pickled(), paths).dumps(value)
    if made.holds_code:
        raise pickle.PicklingError("it would bring its code to a shard that may have other code")
    return data


def loads_changes(data: bytes, things: dict[str, Any]) -> Any:
    return unpickling.load_all(data, things)[0]


def dumps_unhooked(value: Any) -> bytes:
    """Pickles all but the objects that say how they are pickled. The result cannot be loaded."""
    return _UnhookedPickler(Pickled()).dumps(value)


def find_unpicklable(env: Any) -> str:
    def failure(value: Any) -> int:
        try:
            dumps(value)
        except Exception:
            return 1
        return 0

    return _follow(env, failure, 1)


def find_largest(env: Any, size: int) -> str:
    return _follow(env, lambda value: len(dumps(value).data), size // 2)


def _follow(value: Any, weigh: Callable[[Any], int], enough: int) -> str:
    """The path to the innermost part of the value for which `weigh` gives at least `enough`."""
    path, seen = type(value).__name__, {id(value)}
    for _ in range(_MAX_PATH):
        fresh = ((name, part) for name, part in _parts(value) if id(part) not in seen)
        if not (found := next(((n, part) for n, part in fresh if weigh(part) >= enough), None)):
            break
        name, part = found
        # A wrapper is not the cause, so the path starts anew at what it wraps.
        path = type(part).__name__ if name in (".env", ".inner", ".vector") else path + name
        value = part
        seen.add(id(part))
    return path


def _parts(value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, Mapping):
        yield from ((f"[{key!r:.40}]", part) for key, part in value.items())
    elif isinstance(value, list | tuple):
        yield from ((f"[{at}]", part) for at, part in enumerate(value[:1000]))
    elif not isinstance(value, type | FunctionType):
        fields = getattr(value, "__dict__", {})
        hook: Any = type(value).__getstate__
        if hook is not object.__getstate__ and hook is not EzPickle.__getstate__:
            try:
                state = value.__getstate__()
            except Exception:
                return
            fields = state if isinstance(state, dict) else {}
        yield from ((f".{name}", part) for name, part in fields.items())


def _is_global_generator(value: Any) -> bool:
    return value is vars(random)["_inst"] or value is vars(np.random.mtrand)["_rand"]


def _name(kind: type) -> tuple[str, str]:
    return str(getattr(kind, "__module__", "")), kind.__qualname__


def _can_be_imported(kind: type) -> bool:
    module, name = _name(kind)
    if module in SCRIPT:  # Even in a fork of the trainer, cloudpickle would carry its code.
        return False
    is_python_class = "__module__" in vars(kind) and "." not in name
    return not is_python_class or getattr(sys.modules.get(module), "__dict__", {}).get(name) is kind


@lru_cache(maxsize=1024)
def _has_own_hooks(kind: type) -> bool:
    hooks = (getattr(kind, name) for name in _HOOKS)
    packages = {str(h.__module__).partition(".")[0] for h in hooks if isinstance(h, FunctionType)}
    return bool(packages - _LIBRARIES - sys.stdlib_module_names)


def _has_only_fields(kind: Any) -> bool:
    """Whether pickle takes an instance's `__dict__` as its whole state."""
    if hasattr(kind, "__setstate__"):
        return False
    has_slots = any(vars(base).get("__slots__") for base in kind.__mro__)
    return not has_slots and all(getattr(kind, hook) is getattr(object, hook) for hook in _HOOKS)


def _alike(obj: Any, reduce: Callable[[Any], Any] | None) -> Any:
    """Reduces an object, and tells the quick pickler to treat all of its class alike."""
    if "<locals>" not in type(obj).__qualname__:  # Each env may have made a local class of its own.
        quick.by_class[type(obj)] = reduce
    return reduce(obj) if reduce else NotImplemented


def _reduce_ez(obj: Any) -> Any:
    return _reduce_atari(obj) if hasattr(obj, "ale") else _reduce_fields(obj)


def _reduce_fields(obj: Any) -> Any:
    fill = _adopt if quick.shares_fields(obj) else _fill
    return vars(copyreg)["__newobj__"], (type(obj),), vars(obj), None, None, fill


def _reduce_atari(env: Any) -> Any:
    """The emulator does not pickle, so a new one is made and given the old one's state."""
    fields = {name: value for name, value in vars(env).items() if name != "ale"}
    emulator = env.clone_state(include_rng=True).serialize()
    history = atari.history_of(env.ale)
    arguments = type(env), env._ezpickle_args, env._ezpickle_kwargs
    return _construct, arguments, (fields, emulator, history), None, None, _fill_atari


# Snapshots refer to the functions below by name, so a move needs a row in unpickling.py.


def _sent_class(module: str, name: str) -> type:
    if (module, name) not in _sent_classes:
        raise pickle.UnpicklingError(f"the env no longer has the class {module}.{name}")
    return _sent_classes[module, name]


def _sandbox(at: int) -> Sandbox:
    return _sandboxes.get()[at]


def _global_generator(is_python: bool) -> Any:
    return vars(random)["_inst"] if is_python else vars(np.random.mtrand)["_rand"]


def _module_generator(path: str) -> Any:
    return _module_generators[path]


def _fill(obj: Any, fields: dict[str, Any]) -> None:
    vars(obj).update(fields)


def _adopt(obj: Any, fields: dict[str, Any]) -> None:
    object.__setattr__(obj, "__dict__", fields)


def _construct(kind: type, args: Any, kwargs: Any) -> Any:
    return kind(*args, **kwargs)


def _same(value: Any) -> Any:
    return value


def _temporary_directory(fields: dict[str, Any]) -> Any:
    """A finalizer does not pickle, and the original's will never run."""
    folder = object.__new__(TemporaryDirectory)
    finalizer = weakref.finalize(folder, shutil.rmtree, fields["name"], ignore_errors=True)
    _fill(folder, fields | {"_finalizer": finalizer})
    return folder


def _fill_atari(env: Any, state: tuple[Any, ...]) -> None:
    fields, emulator, *history = state  # Snapshots of release 0.3.0 have no history.
    _fill(env, fields)
    if any(history):
        atari.catch_up(env.ale, history[0], emulator)
    else:
        env.restore_state(type(env.clone_state())(emulator))
