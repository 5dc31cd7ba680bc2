"""Keeps the identity of a module's lists, dicts and sets, so that `self.room is ROOMS["den"]` holds
in a copy too.

Pickle asks no reducer about these types. So a prefix of the pickle puts them into the unpickler's
memo, and the pickler starts with the same memo, as if it had already written them.
"""

import io
import pickle
from collections.abc import Iterable
from typing import Any, NamedTuple

from envpod.worker.snapshots.reducers import constants

_MAX_KEPT = 255  # An env that holds more has a table of data, which is copied.


class Prefix(NamedTuple):
    data: bytes
    memo: dict[int, tuple[int, Any]]


class _PlainPickler(pickle.Pickler):
    def reducer_override(self, obj: Any) -> Any:
        raise pickle.PicklingError


def prefix_for(pickled: Iterable[int]) -> Prefix | None:
    """Takes the ids of an env's objects. Returns None if it holds no container that is kept."""
    known = constants.containers
    found = [key for key in pickled if key in known]
    held = [known[key] for key in found if len(found) <= _MAX_KEPT and _is_small_and_plain(key)]
    if not held:
        return None
    names, things = map(list, zip(*held, strict=True))
    both = _plainly((names, things))
    data = _call(__name__, "_restore", pickle.BINBYTES + len(both).to_bytes(4, "little") + both)
    for at in range(len(things)):
        data += _call("operator", "getitem", pickle.BINGET + b"\0" + pickle.BININT1 + bytes([at]))
    return Prefix(data, {id(each): (at, each) for at, each in enumerate([things, *things])})


def _is_small_and_plain(key: int) -> bool:
    """An object inside a container may share state with the env, so such a container is copied."""
    try:
        if len(_plainly(constants.containers[key][1])) <= constants.MAX_BYTES:
            return True
    except pickle.PicklingError:
        pass
    del constants.containers[key]
    return False


def _plainly(value: Any) -> bytes:
    _PlainPickler(file := io.BytesIO(), pickle.HIGHEST_PROTOCOL).dump(value)
    return file.getvalue()


def _call(module: str, name: str, arguments: bytes) -> bytes:
    """The opcodes that put the result of a call into the memo."""
    function = pickle.GLOBAL + f"{module}\n{name}\n".encode()
    ending = pickle.TUPLE + pickle.REDUCE + pickle.MEMOIZE + pickle.POP
    return function + pickle.MARK + arguments + ending


# Snapshots refer to this function by name, so a move needs a row in unpickling.py.
def _restore(pickled: bytes) -> Any:
    """The containers are chosen together, since one may hold another."""
    names, saved = pickle.loads(pickled)
    return constants.choose([*map(constants.named, names)], saved)
