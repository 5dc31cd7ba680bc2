"""An episode's stored entries, as one turn after the other."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from lz4.block import decompress

from envshard.formats import columns, values
from envshard.formats import recordings as stored
from envshard.formats.columns import SCORE, Packed
from envshard.formats.entries import Call
from envshard.formats.recordings import Records


@dataclass
class Turn:
    """A step or a call, which may have failed."""

    order: bytes | Call
    action: Any  # For a call, {"tool": NAME, "arguments": {...}}.
    is_step: bool  # A call of a tool counts as a step.
    seen: Any = None  # The observation, which may still be compressed.
    reward: Any = None
    terminated: bool = False
    truncated: bool = False
    info: Any = None
    checksum: int | None = None  # Of the episode's results up to here.
    error: str | None = None
    odd_score: bytes = b""  # The encoded score, if the reward is not a plain number.
    has_failed: bool = False  # It gave no result, and a replay leaves it out.
    printed: str = ""  # The error's traceback, or the output of the tests that gave a reward.
    lacks_observation: bool = False  # A start from a checkpoint that held no observation.

    @property
    def observation(self) -> Any:
        return _whole(self.seen)


class _Compressed(NamedTuple):
    """A value that stays compressed until it is used, so that a long episode fits in memory."""

    layout: bytes
    block: bytes


def read(entry: stored.EpisodeEntry, tools: dict[str, list[str]]) -> Iterator[Turn]:
    if isinstance(entry, stored.Steps):
        yield from _steps(entry)
    elif isinstance(entry, stored.Called):
        call, value = entry.call, values.decode(entry.value) if entry.value else None
        action, is_step = _action(call, tools), call.name in tools
        yield Turn(call, action, is_step, value, info={}, error=entry.error, printed=entry.printed)
    elif isinstance(entry, stored.FailedOrder):
        action = _action(entry.order, tools)
        yield Turn(entry.order, action, False, error=entry.error, has_failed=True)
    else:
        raise ValueError("an episode starts twice")


def _steps(steps: stored.Steps) -> Iterator[Turn]:
    scores = [*SCORE.iter_unpack(steps.scores)]
    columns.check(steps.actions, len(scores))
    seen = _values(steps.observations, len(scores)), _values(steps.infos, len(scores))
    checksums, orders = columns.unpack_integers(steps.checksums), columns.encoded(steps.actions)
    rows = enumerate(zip(orders, scores, checksums, *seen, strict=True))
    for at, (order, (reward, ended, cut), checksum, observation, info) in rows:
        turn = Turn(
            order,
            values.decode(order),
            True,
            observation,
            reward,
            ended,
            cut,
            _whole(info),
            checksum,
        )
        if odd := steps.odd_scores.get(at):
            turn.reward, turn.odd_score = values.decode(odd)[0], odd
        yield turn


def _values(parts: list[Records | list[bytes] | int], most: int) -> list[Any]:
    found: list[Any] = []
    for part in parts:
        count = part if isinstance(part, int) else columns.length(part)
        if not 0 < count <= most - len(found):
            raise ValueError("an episode's columns differ in length")
        if isinstance(part, int):
            found += [None] * count
        elif isinstance(part, Records) and part.rows:
            found += (_Compressed(part.layout, block) for block in part.rows)
        else:
            columns.check(part, count)
            found += columns.decoded(part)
    return found


def _whole(value: Any) -> Any:
    if type(value) is not _Compressed:
        return value
    return columns.decoded(Packed(value.layout, 1, memoryview(decompress(value.block))))[0]


def _action(order: bytes | Call, tools: dict[str, list[str]]) -> Any:
    if isinstance(order, bytes):
        return values.decode(order)
    args, kwargs = values.decode(order.arguments)
    names = [*tools.get(order.name, ()), *map(str, range(len(args)))]
    return {"tool": order.name, "arguments": dict(zip(names, args, strict=False)) | kwargs}
