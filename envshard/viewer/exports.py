"""Writes episodes in other tools' formats, one at a time, so that memory stays flat."""

import copy
import json
import re
from collections.abc import Iterable
from itertools import islice
from pathlib import Path
from typing import Any

import gymnasium
from gymnasium.vector.utils import concatenate, create_empty_array

from envshard.core.info import EnvInfo, describe_env
from envshard.recording import RecordedEpisode
from envshard.viewer import shown
from envshard.viewer.replaying import Replayer

_FACTS = "id", "seed", "options", "kwargs", "length", "total_reward", "ending", "cause", "error"
_ORIGIN = "group", "parent", "first_step", "shard", "code", "started", "seconds"
_MINARI_BATCH = 16

Episodes = Iterable[RecordedEpisode]


def to_jsonl(episodes: Episodes, out: Path, replayer: Replayer | None) -> int:
    count = 0
    with out.open("x", encoding="utf-8") as file:
        for episode in episodes:
            fields = _facts(episode)
            if episode.has_steps:
                fields |= {name: getattr(episode, name) for name in ("actions", "rewards", "infos")}
                fields["observations"] = _observations(episode, replayer)
            file.write(json.dumps(shown.as_json(fields)) + "\n")
            count += 1
    return count


def to_atif(episodes: Episodes, out: Path, replayer: Replayer | None) -> int:
    """A file for each episode that has its steps, beside its pictures."""
    out.mkdir()
    count = 0
    for episode in episodes:
        if episode.turns:
            trajectory = _trajectory(episode, _observations(episode, replayer), out)
            (out / f"{episode.id}.json").write_text(json.dumps(trajectory, indent=1))
            count += 1
    return count


def to_minari(episodes: Episodes, out: Path, replayer: Replayer | None) -> int:
    """Of the episodes that have all their steps. One that did not end is marked as truncated."""
    try:
        import minari
        from minari.dataset.minari_storage import MinariStorage
    except ModuleNotFoundError:
        raise ValueError("this format needs Minari: pip install 'minari[hdf5]'") from None
    whole = (each for each in episodes if each.has_steps and each.length and each.first_step == 0)
    storage, count = None, 0
    while some := [*islice(whole, _MINARI_BATCH)]:
        if storage is None:
            env = _env_of(some[0])
            spec = replayer.spec if replayer else _registered_spec(env, some[0].kwargs)
            out.mkdir()
            spaces = env.observation_space, env.action_space
            storage = MinariStorage.new(out / "data", *spaces, spec, jpeg_encoding=False)
            name = re.sub(r"[^\w-]|-v\d+$", "", out.name) or "recording"
            is_named = re.fullmatch(r"[\w-]+-v\d+", out.name)
            about = {"dataset_id": out.name if is_named else f"{name}-v0"}
            storage.update_metadata(about | {"minari_version": minari.__version__})
        storage.update_episodes(_buffer(each, env, replayer) for each in some)
        count += len(some)
    return count


FORMATS = {"jsonl": to_jsonl, "atif": to_atif, "minari": to_minari}


def _facts(episode: RecordedEpisode) -> dict[str, Any]:
    facts = {name: getattr(episode, name) for name in (*_FACTS, *_ORIGIN)}
    return {"env": episode.file.header.env.id, **facts}


def _env_of(episode: RecordedEpisode) -> EnvInfo:
    return describe_env(episode.file.header.env, episode.code)


def _observations(episode: RecordedEpisode, replayer: Replayer | None) -> list[Any]:
    if replayer and any(map(episode.may_lack, episode.turns)) and not episode.why_not_replayable():
        return replayer.observations(episode)
    return episode.observations or []


def _trajectory(episode: RecordedEpisode, observations: list[Any], out: Path) -> dict[str, Any]:
    def content(value: Any, number: int) -> Any:
        text, pictures = shown.show(value)
        parts: list[Any] = [{"type": "text", "text": text}] if text else []
        for at, picture in enumerate(pictures):
            (out / (name := f"{episode.id}.{number}.{at}.png")).write_bytes(picture)
            parts.append({"type": "image", "source": {"media_type": "image/png", "path": name}})
        return parts if pictures else text

    steps = [{"step_id": 1, "source": "user", "message": content(observations[0], 1)}]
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
    tools = shown.as_json(_env_of(episode).tools)
    return {
        "schema_version": "ATIF-v1.8",
        "session_id": episode.id,
        "agent": agent | {"tool_definitions": tools} if tools else agent,
        "steps": steps,
        "extra": shown.as_json(_facts(episode)),
    }


def _registered_spec(env: EnvInfo, kwargs: dict[str, Any]) -> Any:
    """Only of what is registered already, since a file must not choose what is imported."""
    if (spec := gymnasium.registry.get(env.id)) is None:
        return None
    spec, given = copy.deepcopy(spec), env.kwargs | kwargs
    spec.max_episode_steps = given.pop("max_episode_steps", spec.max_episode_steps)
    spec.kwargs |= given
    return spec


def _buffer(episode: RecordedEpisode, env: EnvInfo, replayer: Replayer | None) -> Any:
    from minari.data_collector import EpisodeBuffer

    def stacked(space: Any, each: list[Any]) -> Any:
        if isinstance(space, gymnasium.spaces.Text):
            return each
        empty: Any = create_empty_array(space, len(each))
        return concatenate(space, each, empty)

    if (other := episode.file.header.env.id) != env.id:
        raise ValueError(f"a dataset has one env, and this has {env.id} and {other}")
    if not replayer and any(map(episode.may_lack, episode.turns)):
        raise ValueError(f"observations of the episode {episode.id} were left out; pass --env")
    steps = [turn for turn in episode.turns if turn.is_step]
    cut = [turn.truncated for turn in steps]
    cut[-1] |= not steps[-1].terminated
    try:
        observations = stacked(env.observation_space, _observations(episode, replayer))
        actions = stacked(env.action_space, [turn.action for turn in steps])
        rewards = [float(turn.reward) for turn in steps]
    except (TypeError, NotImplementedError) as error:
        raise ValueError(f"Minari needs spaces and plain rewards, so use jsonl: {error}") from None
    ended = [turn.terminated for turn in steps]
    return EpisodeBuffer(None, episode.seed, None, observations, actions, rewards, ended, cut, {})
