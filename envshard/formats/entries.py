"""What a slot was asked, as journals, checkpoints and recordings hold it. This is a stored format.

Fields are stored by position, so they may only be added, at the end and with defaults. Those of the
type `bytes` hold encoded values.
"""

import msgspec

from envshard.formats import Count, values
from envshard.formats.columns import Column

FAILED_MOVE = "envshard.failed_move"
"""The name of the call that stands in a journal for a step or a reset that raised."""


Origin = tuple[Count, Count, Count]
"""A slot's first seeds, for `random`, NumPy and torch, so that its instances are all made alike."""


class Entry(msgspec.Struct, array_like=True, gc=False, tag=str.lower):
    """It is stored as an array: the name of its class, and then its fields."""


class _Padded(Entry, kw_only=True):
    """A stored reset or call begins with three fields that mean nothing."""

    _unused_1: int = 0
    _unused_2: int = 0
    _unused_3: bool = False


class Reset(_Padded, kw_only=True):
    seed: bytes = values.NONE
    options: bytes = values.NONE
    drawn: bool = False  # The seed is not the caller's own.
    start: bytes | None = None  # The env's starting state, which a replay restores first.
    # The env's other state at the time, which a new instance lacks. Only shards read it.
    note: bytes | None = None


class Call(_Padded, kw_only=True):
    name: str
    arguments: bytes
    read_only: bool = False
    raised: bool = False  # It may raise again in a replay.
    # Set for a tool or `get_reward`. Such a call is never replayed after its episode.
    is_of_episode: bool = False
    result: int | None = None  # The hash of what it returned, which a replay must match.


class Actions(Entry):
    """The actions of consecutive steps."""

    column: Column


PLAIN_RESET = Reset()


def failed_move(order: bytes | Reset, then_reset: bool) -> Call:
    arguments = msgspec.msgpack.encode((order, then_reset))
    return Call(name=FAILED_MOVE, arguments=arguments, raised=True)


def read_failed_move(call: Call) -> tuple[bytes | Reset, bool]:
    return msgspec.msgpack.decode(call.arguments, type=tuple[bytes | Reset, bool])
