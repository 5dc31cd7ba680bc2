"""One recorded episode. Its steps are read when they are first asked for."""

import math
from functools import cached_property
from typing import Any

import msgspec
from msgspec.structs import replace

from envshard.errors import Cause
from envshard.formats import Count, checkpoints, values
from envshard.formats import recordings as stored
from envshard.formats.descriptions import Code
from envshard.formats.entries import Actions, Call, Reset
from envshard.recording.read import turns
from envshard.recording.read.file import File
from envshard.recording.read.turns import Turn

COLUMNS = (
    "key, ending, started, seconds, length, total_reward, shard, code, family, has_steps, details"
)
Row = tuple[int, int, float, float, Count, float | None, str, str, int, int, str]
_NO_DETAILS = stored.Details()


class RecordedEpisode:
    """`observations` and `infos` begin with the reset's, so they have one more than `actions`."""

    def __init__(self, file: File, row: Any, is_live: bool) -> None:
        with file.reading():
            fields = msgspec.convert(row, Row)
            self._key, ending, self.started, self.seconds, self.length, total, *rest = fields
            self.shard, self.version, family, has_steps, text = rest
            details = msgspec.json.decode(text, type=stored.Details) if text else _NO_DETAILS
            self.ending: stored.Ending | None = stored.ENDINGS[ending]
        if self.ending is None and not is_live:
            self.ending = "abandoned"
        self.file, self._details, pool = file, details, file.header.pool
        self.id, self.has_steps = stored.id_of(pool, self._key), bool(has_steps)
        total = math.nan if total is None else total
        self.total_reward: float | None = total if stored.has_score(ending, details) else None
        self.group = f"g{stored.id_of(pool, family)}" if family else None
        self.parent = details.parent and stored.id_of(pool, details.parent)
        self.code = Code.parse(self.version).package
        self.seed, self.first_step, self.error = details.seed, details.first_step, details.error
        self.cause: Cause | None = details.cause
        self.traceback = details.traceback

    @property
    def shard_kwargs(self) -> dict[str, Any]:
        """The kwargs that the episode's shards were started with."""
        with self.file.reading():
            return dict(values.decode(self.file.header.env.kwargs))

    @property
    def task(self) -> str | None:
        return self.file.task(self._details.options)

    @property
    def test_output(self) -> str | None:
        """What the tests printed when it was last scored."""
        return next((t.printed for t in reversed(self.turns) if t.printed and not t.error), None)

    @cached_property
    def options(self) -> dict[str, Any] | None:
        return self.file.shared(self._details.options)

    @cached_property
    def kwargs(self) -> dict[str, Any]:
        return self.file.shared(self._details.kwargs) or {}

    @property
    def actions(self) -> list[Any] | None:
        return self._each("action")

    @property
    def rewards(self) -> list[Any] | None:
        return self._each("reward")

    @property
    def observations(self) -> list[Any] | None:
        return self._each("observation", with_first=True)

    @property
    def infos(self) -> list[Any] | None:
        return self._each("info", with_first=True)

    @property
    def turns(self) -> list[Turn]:
        """The reset's result, and then its steps with the calls between them."""
        return self._stored[1]

    def checkpoint(self, step: int = 0) -> bytes:
        """For `Pool.restore`: the episode as it was after that many of its steps."""
        return checkpoints.encode(self.at_step(step))

    def at_step(self, step: int) -> checkpoints.Checkpoint:
        if problem := self.why_not_replayable():
            raise ValueError(f"the episode {self.id} cannot be opened: {problem}")
        if not (hasattr(step, "__index__") and 0 <= step <= self.length):
            raise ValueError(f"step must be from 0 to {self.length}, not {step!r}")
        start, (last, *later), env = *self._stored, self.file.header.env
        assert start and isinstance(start.lead[0], Reset)
        entries = [replace(start.lead[0], options=values.encode(self.options)), *start.lead[1:]]
        checksum, taken = start.checksum, 0
        for turn in later if step else ():
            if isinstance(turn.order, Call) and not turn.has_failed:
                entries.append(turn.order)
            elif isinstance(turn.order, bytes) and turn.is_step:
                entries.append(Actions([turn.order]))
                checksum = turn.checksum
            last, taken = turn, taken + turn.is_step
            if taken == step:
                break
        if last.terminated or last.truncated:
            raise ValueError(f"the episode {self.id} ended with step {step}; open an earlier one")
        prologue = checkpoints.Run([*(start.prologue or ())], None, False, 0)
        run = checkpoints.Run(entries, checksum, False, 0)
        slot = checkpoints.SavedSlot(values.encode(self.kwargs), 1, prologue, [run], [])
        seen = values.encode(last.observation), values.encode(last.info or {})
        is_lacking = self.may_lack(last) or (last.seen is None and not (step or start.observation))
        owner = checkpoints.Episode(values.encode(self.seed), *seen, is_lacking)
        code = Code.parse(self.version)
        return checkpoints.Checkpoint(
            env.id,
            env.kwargs,
            env.spaces,
            False,
            code.package,
            [slot],
            owner,
            fingerprint=code.whole,
        )

    def why_not_replayable(self) -> str | None:
        env = self.file.header.env
        if env.native_mode:
            return "a row of a native vector env has no actions of its own"
        if not env.replayable:
            return "its env is not replayable"
        if not self.has_steps:
            return "its actions were not recorded, since `every` is above 1"
        if not (start := self._stored[0]):
            return "its reset failed"
        if start.prologue is None:
            return "its env had had too many calls before it to record"
        return None if start.lead else "it began from a snapshot, and its first actions are missing"

    def may_lack(self, turn: Turn) -> bool:
        """Whether large arrays may have been left out of the turn's observation, as in format 1."""
        is_move = self.file.version == 1 and isinstance(turn.order, bytes) and not turn.has_failed
        return is_move and not stored.tools_of(self.file.header.env) and _has_none(turn.observation)

    def __repr__(self) -> str:
        state = self.ending or "running"
        score = "no score" if self.total_reward is None else f"return {self.total_reward:g}"
        return f"<episode {self.id}: {state}, {self.length} steps, {score}>"

    @cached_property
    def _stored(self) -> tuple[stored.Start | None, list[Turn]]:
        if not self.has_steps:
            return None, []
        rows = self.file.query("SELECT data FROM steps WHERE key = ? ORDER BY part", self._key)
        with self.file.reading():
            entries = [entry for (data,) in rows for entry in stored.decode_entries(data)]
            start = entries[0] if entries else None
            if not isinstance(start, stored.Start):
                if entries or self.length:
                    raise ValueError(f"the start of the episode {self.id} is missing")
                return None, []
            if start.lead and not isinstance(start.lead[0], Reset):
                raise ValueError(f"the episode {self.id} does not begin with a reset")
            observation, info = (
                values.decode(e or values.NONE) for e in (start.observation, start.info)
            )
            found = [Turn(b"", None, False, observation, info=info, checksum=start.checksum)]
            found[0].lacks_observation = not start.observation
            steps, tools = 0, stored.tools_of(self.file.header.env)
            for turn in (turn for entry in entries[1:] for turn in turns.read(entry, tools)):
                if turn.is_step and steps == self.length:  # Written since the row was read.
                    break
                found.append(turn)
                steps += turn.is_step
            if steps < self.length:
                raise ValueError(f"steps of the episode {self.id} are missing")
            return start, found

    def _each(self, field: str, with_first: bool = False) -> list[Any] | None:
        if not self.has_steps:
            return None
        chosen = (t for at, t in enumerate(self.turns) if t.is_step or (with_first and not at))
        return [getattr(turn, field) for turn in chosen]


def _has_none(value: Any) -> bool:
    if isinstance(value, dict | list | tuple):
        return any(map(_has_none, value.values() if isinstance(value, dict) else value))
    return value is None
