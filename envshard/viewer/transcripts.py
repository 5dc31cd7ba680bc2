"""An episode's turns by their numbers, and where two episodes part."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import zip_longest
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium

from envshard.formats import values
from envshard.recording import RecordedEpisode, Recording
from envshard.recording.read.turns import Turn


@dataclass
class Step:
    """A step or the start, with the calls after it. A fork counts on from where it began."""

    number: int
    turn: Turn
    episode: RecordedEpisode
    calls: list[Turn] = field(default_factory=list)

    @property
    def is_start(self) -> bool:
        return self.turn is self.episode.turns[0]


class Parting(NamedTuple):
    number: int
    what: str


def own_steps(episode: RecordedEpisode) -> list[Step]:
    steps: list[Step] = []
    for turn in episode.turns:
        if turn.is_step or not steps:
            steps.append(Step((episode.first_step or 0) + len(steps), turn, episode))
        else:
            steps[-1].calls.append(turn)
    return steps


def all_steps(recording: Recording, episode: RecordedEpisode) -> list[Step | None]:
    """Steps by their numbers, with None for an unknown one. A fork begins with its parent's."""
    found: dict[int, Step] = {}
    seen, stop = {episode.id}, None
    while True:
        for step in own_steps(episode)[:stop]:
            found[step.number] = step
        if not episode.parent or episode.parent in seen or episode.parent not in recording:
            return [found.get(number) for number in range(max(found, default=-1) + 1)]
        began, episode = episode.first_step or 0, recording[episode.parent]
        seen.add(episode.id)
        stop = began - (episode.first_step or 0) + 1


def partings(one: list[Step | None], other: list[Step | None]) -> Iterator[Parting]:
    for number, (a, b) in enumerate(zip_longest(one, other, fillvalue="over")):
        if a is None or b is None:
            continue
        if not (isinstance(a, Step) and isinstance(b, Step)):
            yield Parting(number, "length")
            return
        if a.is_start or b.is_start:  # Of a restored episode, only the observation is known.
            if _differ(a.turn.observation, b.turn.observation):
                yield Parting(number, "result")
        elif _differ(a.turn.action, b.turn.action):
            yield Parting(number, "action")
        elif _differ(*((e.turn.observation, e.turn.reward, e.turn.error) for e in (a, b))):
            yield Parting(number, "result")


def opening(episode: RecordedEpisode) -> Any:
    """What the model was asked, where a dataset's row told it and the env did not."""
    options = episode.options or {}
    places = [each for each in (options, options.get("options")) if isinstance(each, dict)]
    found = (each.get(name) for each in places for name in ("prompt", "instruction"))
    return next((each for each in found if isinstance(each, str | list) and each), None)


def code_to_open(step: Step, folder: Path, env_or_target: str | None) -> str:
    """Python code that opens the episode just before the step, and takes the step again."""
    episode, env = step.episode, step.episode.file.header.env
    before = max(step.number - (episode.first_step or 0) - 1, 0)
    more = ", kwargs=episode.shard_kwargs" if episode.shard_kwargs else ""
    name = env_or_target or env.id
    if env_or_target and "://" in env_or_target:
        pool = f"connect({name!r})"
    elif ":" in name or name in gymnasium.registry:
        pool = f"local({name!r}, shards=1{more})"
    else:
        pool = f"local(YOUR_ENV, shards=1{more})  # Your {name!r}. `view --env` fills it in."
    lines = [
        "import envshard\n",
        f"episode = envshard.recording.open({str(folder.absolute())!r})[{episode.id!r}]",
        f"pool = envshard.{pool}",
        f"env = pool.restore(episode.checkpoint(step={before}))",
    ]
    if not step.is_start:
        lines.append(f"print(env.step(episode.actions[{before}]))  # Or try another action.")
    return "\n".join(lines)


def _differ(one: Any, other: Any) -> bool:
    return values.encode_sorted(one) != values.encode_sorted(other)
