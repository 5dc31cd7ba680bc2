"""The bytes that `save` gives. This is a stored format: every later release must open it.

docs/internals.md specifies it. Its fields travel by name, and may be added to, with defaults.
"""

import hashlib
import math
import struct
from decimal import Decimal
from typing import Annotated, Any, Literal

import msgspec

from envshard.errors import ProtocolError
from envshard.formats import MALFORMED, RELEASE, Count, columns, values
from envshard.formats.descriptions import SnapshotMode
from envshard.formats.entries import Actions, Call, Origin, Reset

FORMAT = 1

_MAGIC = b"\x89EnvShard"
_HEAD = struct.Struct(f"<{len(_MAGIC)}sHQ")  # The magic, the format, and the body's length.
_DIGEST_BYTES = 32


class Run(msgspec.Struct):
    entries: list[Reset | Call | Actions]
    checksum: int | None
    finished: bool
    omitted: Count


class Mark(msgspec.Struct):
    snapshot: bytes
    run: Count
    count: Count
    roots: list[bytes] = []


class SavedSlot(msgspec.Struct):
    kwargs: bytes
    width: Annotated[int, msgspec.Meta(ge=1, le=2**31)]
    prologue: Run
    runs: list[Run]
    marks: Annotated[list[Mark], msgspec.Meta(max_length=2)]
    is_periodic: bool | None = None  # Release 0.4.0 says this in place of `mode`.
    lacks_episodes: bool = True  # Whether episodes before `runs` were dropped.
    origin: Origin | None = None
    mode: SnapshotMode | None = None
    is_doubtful: bool = False
    unsaved: str | None = None  # Why its last snapshot failed.
    lasting: list[Run] = []  # What gives a fresh env its lasting state, if it has no `runs`.


class Row(msgspec.Struct):
    """What a vector knows of one of its slots."""

    next: Literal["step", "autoreset", "reset"]
    observation: bytes  # Empty if it has never been reset.
    score: tuple[float, bool, bool]
    info: bytes
    final: tuple[bytes, bytes] | None
    owed: bool  # `recv` has not taken this result.


class Vector(msgspec.Struct, tag="vector"):
    autoreset_mode: Literal["NextStep", "SameStep", "Disabled"]
    on_lost: Literal["truncate", "raise"]
    merge_infos: bool
    rows: list[Row]
    read_only: list[str] | None = None
    copy: bool = True
    observation_mode: Literal["same", "different"] = "same"


class Env(msgspec.Struct, tag="env"):
    needs_reset: bool


class Episode(msgspec.Struct, tag="episode"):
    seed: bytes
    observation: bytes
    info: bytes
    lacks_observation: bool = False  # A recording has left it out, so the shard is asked.


class Checkpoint(msgspec.Struct):
    env: str
    kwargs: bytes
    spaces: bytes
    vectorized: bool
    code: str | None
    slots: Annotated[list[SavedSlot], msgspec.Meta(min_length=1)]
    owner: Vector | Env | Episode = msgspec.field(name="holder")
    release: str = RELEASE
    fingerprint: str | None = None
    blobs: list[bytes] = []  # Every blob under the marks' roots, each after its children.


def encode(checkpoint: Checkpoint) -> bytes:
    body = msgspec.msgpack.encode(checkpoint)
    data = _HEAD.pack(_MAGIC, FORMAT, len(body)) + body
    return data + hashlib.sha256(data).digest()


def decode(data: Any) -> Checkpoint:
    """Raises a ValueError that says what is wrong, if `data` is not a valid checkpoint."""
    if not isinstance(data, bytes | bytearray | memoryview):
        raise TypeError(f"a checkpoint is the bytes that save gave, not a {type(data).__name__}")
    data = bytes(data)
    if not _MAGIC.startswith(data[: len(_MAGIC)]):
        raise ValueError("these bytes are no EnvShard checkpoint, or their start was altered")
    _, version, length = _HEAD.unpack_from(data.ljust(_HEAD.size, b"\0"))
    size = _HEAD.size + length + _DIGEST_BYTES
    is_intact = hashlib.sha256(data[:-_DIGEST_BYTES]).digest() == data[-_DIGEST_BYTES:]
    if version > FORMAT:
        raise ValueError(
            f"the checkpoint has format {version}, and EnvShard {RELEASE} reads formats up to "
            f"{FORMAT}; upgrade EnvShard"
        )
    if len(data) < size:
        raise ValueError(f"the checkpoint is cut short: it has {len(data)} of {size} bytes")
    if len(data) > size or not is_intact:
        raise ValueError("the checkpoint was altered: its checksum does not match")
    return decode_body(data[_HEAD.size : -_DIGEST_BYTES])


def decode_body(body: bytes) -> Checkpoint:
    try:
        checkpoint = msgspec.msgpack.decode(body, type=Checkpoint)
        _check(checkpoint)
    except (*MALFORMED, ProtocolError) as error:
        raise ValueError(f"the checkpoint is malformed: {error}") from None
    return checkpoint


def _check(checkpoint: Checkpoint) -> None:
    owner, encoded = checkpoint.owner, [checkpoint.kwargs, checkpoint.spaces]
    if len(checkpoint.slots) != (len(owner.rows) if isinstance(owner, Vector) else 1):
        raise ProtocolError("it has the wrong number of slots")
    if isinstance(owner, Episode):
        encoded += owner.seed, owner.observation, owner.info
    for slot in checkpoint.slots:
        counts = [_count(run) for run in (*slot.runs, slot.prologue, *slot.lasting)]
        for run in (*slot.runs, *slot.lasting):
            if not (run.entries and isinstance(reset := run.entries[0], Reset)):
                raise ProtocolError("an episode does not begin with a reset")
            encoded += reset.seed, reset.options
        for mark in slot.marks:
            if mark.run >= len(slot.runs) or not slot.runs[mark.run].omitted < mark.count:
                raise ProtocolError("a snapshot belongs to no episode")
            if mark.count > counts[mark.run]:
                raise ProtocolError("a snapshot lies past the end of its episode")
    for value in encoded:
        values.decode(value)


def _count(run: Run) -> int:
    count = run.omitted
    for entry in run.entries:
        length = columns.length(entry.column) if isinstance(entry, Actions) else 1
        if isinstance(entry, Actions):
            columns.check(entry.column, max(1, length))
        count += length
    return count


def as_stored(value: Any) -> Any:
    """The value as Kubernetes would store it in an object, which changes some numbers.

    Releases up to 0.4.0 passed a set's kwargs that way. Their checkpoints hold the changed kwargs,
    and are signed with them.
    """
    if isinstance(value, dict):
        return {key: as_stored(part) for key, part in value.items()}
    if isinstance(value, list):
        return [*map(as_stored, value)]
    is_huge = type(value) is int and 2**63 <= abs(value) < 1e308
    if is_huge or (type(value) is float and math.isfinite(value)):
        number = float(value)
        return int(Decimal(repr(number))) if number.is_integer() and abs(number) < 1e21 else number
    return value
