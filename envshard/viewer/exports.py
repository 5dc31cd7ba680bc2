"""Writes episodes in other tools' formats, one at a time, so that memory stays flat."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from envshard.core.info import EnvInfo, describe_env
from envshard.recording import RecordedEpisode
from envshard.viewer import shown, transcripts
from envshard.viewer.replaying import Replayer

_FACTS = "id", "task", "seed", "options", "kwargs", "length", "total_reward", "ending", "cause"
_ORIGIN = "group", "parent", "first_step", "shard", "code", "started", "seconds"
_OUTCOME = "error", "traceback", "test_output"

Episodes = Iterable[RecordedEpisode]


def to_jsonl(episodes: Episodes, out: Path, replayer: Replayer | None) -> int:
    count = 0
    with out.open("x", encoding="utf-8") as file:
        for episode in episodes:
            fields = _facts(episode)
            if episode.has_steps:
                fields |= {name: getattr(episode, name) for name in ("actions", "rewards", "infos")}
                fields["observations"] = observations_of(episode, replayer)
            file.write(json.dumps(shown.as_json(fields)) + "\n")
            count += 1
    return count


def to_atif(episodes: Episodes, out: Path, replayer: Replayer | None) -> int:
    """A file for each episode that has its steps, beside its pictures."""
    out.mkdir()
    count = 0
    for episode in episodes:
        if episode.turns:
            trajectory = _trajectory(episode, observations_of(episode, replayer), out)
            (out / f"{episode.id}.json").write_text(json.dumps(trajectory, indent=1))
            count += 1
    return count


def _facts(episode: RecordedEpisode) -> dict[str, Any]:
    facts = {name: getattr(episode, name) for name in (*_FACTS, *_OUTCOME, *_ORIGIN)}
    if episode.turns and episode.turns[-1].has_failed:
        facts["failed_action"] = episode.turns[-1].action
    return {"env": episode.file.header.env.id, **facts}


def env_of(episode: RecordedEpisode) -> EnvInfo:
    return describe_env(episode.file.header.env, episode.code)


def observations_of(episode: RecordedEpisode, replayer: Replayer | None) -> list[Any]:
    """Format 1 left large arrays out. This gets them by a replay, or raises ValueError."""
    if not any(map(episode.may_lack, episode.turns)):
        return episode.observations or []
    why = episode.why_not_replayable()
    if why or not replayer:
        raise ValueError(
            f"observations of the episode {episode.id} were left out; {why or 'pass --env'}"
        )
    return replayer.observations(episode)


def _trajectory(episode: RecordedEpisode, observations: list[Any], out: Path) -> dict[str, Any]:
    def content(value: Any, number: int) -> Any:
        blocks, parts = shown.show(value), list[Any]()
        if not any(block.png for block in blocks):
            return _exact(value)
        for at, block in enumerate(blocks):
            if block.png:
                (out / (name := f"{episode.id}.{number}.{at}.png")).write_bytes(block.png)
                parts.append({"type": "image", "source": {"media_type": "image/png", "path": name}})
            else:
                parts.append({"type": "text", "text": block.text})
        return parts

    first = transcripts.opening(episode) if observations[0] is None else observations[0]
    steps = [{"step_id": 1, "source": "user", "message": content(first, 1)}]
    turns = (turn for turn in episode.turns if turn.is_step)
    for number, (turn, observation) in enumerate(zip(turns, observations[1:], strict=True), 2):
        result = {"content": turn.error or content(observation, number)}
        step = {"step_id": number, "source": "agent", "message": shown.as_text(turn.action)}
        if call := shown.tool_call(turn.action):
            result["source_call_id"] = name = f"call-{number}"
            made = {"tool_call_id": name, "function_name": call[0], "arguments": call[1]}
            step |= {"message": "", "tool_calls": [made]}
        extra = {"reward": shown.as_json(turn.reward)}
        steps.append(step | {"observation": {"results": [result]}, "extra": extra})
    header = episode.file.header
    agent = {"name": header.client, "version": "unknown"}
    tools = shown.as_json(env_of(episode).tools)
    trajectory = {
        "schema_version": "ATIF-v1.8",
        "session_id": episode.id,
        "agent": agent | {"tool_definitions": tools} if tools else agent,
        "steps": steps,
        "extra": shown.as_json(_facts(episode)),
    }
    if not has_ended(episode):
        trajectory["notes"] = f"It was cut short: {episode.ending}."
    return trajectory


def _exact(value: Any) -> str:
    """The value in full. `shown.show` would round and shorten an array."""
    return "" if value is None else shown.as_text(value)


def has_ended(episode: RecordedEpisode) -> bool:
    return episode.ending in ("terminated", "truncated")
