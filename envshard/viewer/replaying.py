"""Plays recorded episodes again, on an env that the user has named. A file never chooses code."""

import copy
import math
import reprlib
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

import msgspec
import numpy as np
from xxhash import xxh3_64_intdigest

import envshard
from envshard.errors import EpisodeError, InvalidAction
from envshard.formats import OBSERVATION, checkpoints, values
from envshard.formats.entries import Call
from envshard.formats.packing import PackedResult
from envshard.recording import RecordedEpisode
from envshard.recording.read.turns import Turn

_SHORT = reprlib.Repr()
_SHORT.maxstring = _SHORT.maxother = 400
_SHORT.maxdict = _SHORT.maxlist = _SHORT.maxtuple = 20


class Difference(NamedTuple):
    step: int
    what: str
    recorded: str
    now: str


class Replayer:
    def __init__(self, env_or_target: str, kwargs: dict[str, Any], recorded: set[str]) -> None:
        """`recorded` has the recording's env ids. A target ignores `kwargs`: it has its own."""
        self.given, self.is_local = env_or_target, "://" not in env_or_target
        if self.is_local:
            self.pool = envshard.local(env_or_target, shards=1, kwargs=kwargs, record=False)
        else:
            self.pool = envshard.connect(env_or_target, record=False)
        try:
            with closing(self.pool.env()) as env:
                self.spec, self._blank = env.spec, checkpoints.decode(env.save())
                self.renders = "rgb_array" in (env.metadata.get("render_modes") or [])
            self._name, self._recorded = self.pool.env_info.id, recorded
        except BaseException:
            self.close()
            raise

    def is_for(self, episode: RecordedEpisode) -> bool:
        """A folder may hold several envs. An env that is none of them is tried on every episode."""
        return self._name not in self._recorded or episode.file.header.env.id == self._name

    def close(self) -> None:
        self.pool.close()

    @contextmanager
    def opened(self, episode: RecordedEpisode) -> Iterator[Any]:
        """A fresh env at the episode's start. Code and checksum go unchecked, so it may differ."""
        recorded, kwargs = episode.at_step(0), episode.kwargs
        (slot,) = recorded.slots
        if self.is_local:
            kwargs = values.decode(recorded.kwargs) | kwargs
        slot.kwargs, slot.runs[0].checksum = values.encode(kwargs), None
        ours = msgspec.structs.replace(self._blank, slots=[slot], owner=recorded.owner)
        with closing(self.pool.restore(checkpoints.encode(ours))) as env:
            yield env

    def find_difference(self, episode: RecordedEpisode) -> Difference | None:
        """The first difference. Infos are not compared, since they often hold times."""
        try:
            with self.opened(episode) as env:
                for _ in repeat(env, episode):
                    pass
        except NotRepeated as error:
            return error.difference
        except EpisodeError as error:
            return Difference(0, "the start", "no error", str(error))
        return None

    def observations(self, episode: RecordedEpisode) -> list[Any]:
        """The whole observations, by a replay. Raises ValueError if the replay differs."""
        found: list[Any] = []
        with self.opened(episode) as env:
            for recorded, now in repeat(env, episode):
                if recorded.is_step or not found:
                    found.append(now.observation)
        return found


class NotRepeated(ValueError):
    def __init__(self, episode: RecordedEpisode, difference: Difference) -> None:
        super().__init__(
            f"the env does not repeat the episode {episode.id} from step {difference.step} on; "
            "see envshard replay"
        )
        self.difference = difference


def repeat(env: Any, episode: RecordedEpisode) -> Iterator[tuple[Turn, Turn]]:
    """Each turn as it was recorded, and as it goes now. Raises NotRepeated where they differ."""
    step = 0
    before = 0 if episode.first_step == 0 else None
    for recorded, now in _play(env, episode):
        step += recorded.is_step
        if found := _compare(episode, recorded, now, before):
            raise NotRepeated(episode, Difference(step, *found))
        before = before if recorded.checksum is None else recorded.checksum
        yield recorded, now


def _play(env: Any, episode: RecordedEpisode) -> Iterator[tuple[Turn, Turn]]:
    first, *later = episode.turns
    # A copy that begins later may have a call's result in place of its first observation.
    is_known = episode.first_step == 0
    yield first, replace(first, seen=env.call(OBSERVATION)) if is_known else first
    for turn in later:
        if turn.has_failed:
            continue
        now = copy.copy(turn)
        try:
            if isinstance(turn.order, Call):
                args, kwargs = values.decode(turn.order.arguments)
                now.seen, now.error = env.call(turn.order.name, *args, **kwargs), None
            else:
                now.seen, now.reward, ended, cut, now.info = env.step(turn.action)
                now.terminated, now.truncated = bool(ended), bool(cut)
        except (EpisodeError, InvalidAction) as error:
            now.error = str(error)
        yield turn, now


def _compare(
    episode: RecordedEpisode, recorded: Turn, now: Turn, before: int | None
) -> tuple[str, str, str] | None:
    """`before` is the checksum of the results so far."""
    if bool(recorded.error) != bool(now.error):
        return "the error", recorded.error or "none", now.error or "none"
    may_lack, seen = episode.may_lack(recorded), now.observation
    pairs = {
        "the reward": (recorded.reward, now.reward),
        "terminated": (recorded.terminated, now.terminated),
        "truncated": (recorded.truncated, now.truncated),
    }
    if isinstance(recorded.order, Call):
        pairs[f"the result of {recorded.order.name}"] = recorded.observation, seen
    elif not (recorded.lacks_observation or (may_lack and recorded.observation is None)):
        thinned = _without_large_arrays(seen) if may_lack else seen
        pairs["the observation"] = recorded.observation, thinned
    for what, pair in pairs.items():
        if values.encode(pair[0]) != values.encode(pair[1]):
            return what, *_shown(*pair)
    if may_lack and before is not None and now is not recorded:
        if recorded.odd_score:
            before = xxh3_64_intdigest(recorded.odd_score, before)
        reward = math.nan if recorded.odd_score else now.reward or 0.0
        (result := PackedResult()).set_score(reward, now.terminated, now.truncated)
        if result.extend_checksum(before, [values.encode(seen)]) != recorded.checksum:
            return "the observation", "a large array with another checksum", _SHORT.repr(seen)
    return None


def _shown(one: Any, other: Any) -> tuple[str, str]:
    """Long texts are shown from just before where they part, and arrays with all their digits."""
    if isinstance(one, str) and isinstance(other, str):
        same = next((at for at, (a, b) in enumerate(zip(one, other, strict=False)) if a != b), None)
        start = max(0, (min(len(one), len(other)) if same is None else same) - 100)
        one, other = (("..." if start else "") + each[start : start + 300] for each in (one, other))
    with np.printoptions(floatmode="unique"):
        return _SHORT.repr(one), _SHORT.repr(other)


def _without_large_arrays(value: Any) -> Any:
    """The value as format 1 stored it."""
    if isinstance(value, dict):
        return {key: _without_large_arrays(each) for key, each in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_without_large_arrays, value))
    return None if isinstance(value, np.ndarray) and value.nbytes >= 4096 else value
