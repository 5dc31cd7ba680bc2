"""The events of a slot, other than its results, that a recording is told of."""

import msgspec

from envshard.errors import Cause
from envshard.formats import checkpoints
from envshard.formats.descriptions import Code
from envshard.formats.entries import Call, Reset


class Opened(msgspec.Struct):
    number: int
    kwargs: bytes
    width: int
    leader: int | None  # The number of the first slot of its group, if it is in one.
    is_episode: bool  # Or else it lives through many, as in a vector.


class Placed(msgspec.Struct):
    shard: str
    code: Code


class Continued(msgspec.Struct):
    """The slot is a copy: of the slot with the index `parent`, or else from a checkpoint."""

    prologue: checkpoints.Run
    run: checkpoints.Run | None
    observation: bytes  # The latest observation and info. Both are empty if they are not known.
    info: bytes
    parent: int | None


class Called(msgspec.Struct):
    call: Call
    value: bytes
    error: str | None
    printed: str  # The error's traceback, or the output of the tests that gave a reward.


class Failure(msgspec.Struct):
    """A loss if it has a `cause`. Otherwise an error, which ends the episode if it `is_final`."""

    order: bytes | Reset | Call | None
    message: str
    cause: Cause | None = None
    is_final: bool = True
    traceback: str = ""


class Scored(msgspec.Struct):
    """The trainer scores the episode as far as it went."""

    # False if the trainer only closed the episode, which counts only if it had a step.
    is_sure: bool


class Closed(msgspec.Struct):
    pass
