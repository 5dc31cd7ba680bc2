"""The calls from a slot's discarded episodes, which must be made again on a fresh env.

Journals and recordings both keep those calls by these rules.
"""

from collections.abc import Sequence

from envshard.formats import values
from envshard.formats.entries import FAILED_MOVE, Call, Reset

MAX_CALLS, _MAX_BYTES = 1000, 8 * 2**20
Earlier = list[Reset | Call]


def extend(earlier: Earlier, reset: Reset | None, calls: Sequence[Call]) -> None:
    """Adds the calls of the episode that began with `reset`."""
    for call in calls:
        if not lasts(call):
            continue
        # A method may need an env that has been reset, so the first reset before a call stays too.
        if reset and Reset not in map(type, earlier):
            earlier.append(reset)
        reset = None
        # Among consecutive `set_wrapper_attr` calls, each attribute needs only its last.
        at = len(earlier) - 1
        while _is_setting(call) and at >= 0 and _is_setting(earlier[at]):
            if _kind_of(earlier[at]) == _kind_of(call):
                del earlier[at]
            at -= 1
        earlier.append(call)


def lasts(call: Call) -> bool:
    return call.name != FAILED_MOVE and not call.is_of_episode


def are_too_many(earlier: Earlier) -> bool:
    return len(earlier) > MAX_CALLS or sum(map(size_of, earlier)) > _MAX_BYTES


def last_of_each(earlier: Earlier) -> Earlier:
    """Keeps the reset, each method's last call and each attribute's last value, while they fit."""
    latest: dict[object, Reset | Call] = {}
    for entry in earlier:
        latest.pop(key := _kind_of(entry), None)
        latest[key] = entry
    kept: Earlier = []
    for entry in latest.values():
        if not are_too_many([*kept, entry]):
            kept.append(entry)
    return kept


def size_of(entry: Reset | Call) -> int:
    if isinstance(entry, Reset):
        return len(entry.options) + len(entry.start or b"") + len(entry.note or b"")
    return len(entry.arguments)


def _is_setting(entry: Reset | Call) -> bool:
    return isinstance(entry, Call) and entry.name == "set_wrapper_attr"


def _kind_of(entry: Reset | Call) -> object:
    """A key that is equal for calls of one method, and for assignments to one attribute."""
    if not (isinstance(entry, Call) and _is_setting(entry)):
        return getattr(entry, "name", None)
    args, kwargs = values.decode(entry.arguments)
    return entry.name, str(args[0] if args else kwargs.get("name"))
