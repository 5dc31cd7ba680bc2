"""Writes episodes as a Minari dataset."""

import copy
import inspect
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.vector.utils import concatenate, create_empty_array

from envshard.core.info import EnvInfo
from envshard.recording import RecordedEpisode
from envshard.viewer import shown
from envshard.viewer.exports import Episodes, env_of, has_ended, observations_of
from envshard.viewer.replaying import Replayer

_BATCH = 4
_LONGEST_ATTRIBUTE = 2**14


def why_left_out(episode: RecordedEpisode) -> str | None:
    if not has_ended(episode):
        return "it was cut short, which Minari cannot say"
    if episode.first_step != 0:
        return "it is a fork, or was restored"
    return None if episode.has_steps and episode.length else "it has no steps"


def to_minari(episodes: Episodes, out: Path, replayer: Replayer | None) -> int:
    try:
        import minari
        from minari.dataset.minari_storage import MinariStorage
    except ModuleNotFoundError:
        raise ValueError("this format needs Minari: pip install 'minari[hdf5]'") from None
    can_be_exact = "jpeg_encoding" in inspect.signature(MinariStorage.new).parameters
    exact = {"jpeg_encoding": False} if can_be_exact else {}
    unwritten: Iterator[RecordedEpisode] = iter(episodes)
    storage, count = None, 0
    while some := [*islice(unwritten, _BATCH)]:
        if storage is None:
            env = env_of(some[0])
            spec = replayer.spec if replayer else _registered_spec(env, some[0].kwargs)
            out.mkdir()
            # Releases of Minari after 0.5.3 store pictures as JPEG, unless told not to.
            both = env.observation_space, env.action_space
            storage = MinariStorage.new(out / "data", *both, spec, **exact)
            name = re.sub(r"[^\w-]|-v\d+$", "", out.name) or "recording"
            is_named = re.fullmatch(r"[\w-]+-v\d+", out.name)
            about = {"dataset_id": out.name if is_named else f"{name}-v0"}
            storage.update_metadata(about | {"minari_version": minari.__version__})
        buffers = [_buffer(each, env, replayer) for each in some]
        if not can_be_exact and any(
            _has_bytes([b.observations, b.actions, b.infos]) for b in buffers
        ):
            raise ValueError(f"Minari {minari.__version__} would store frames as JPEG; upgrade it")
        storage.update_episodes(buffers)
        count += len(some)
    return count


def _registered_spec(env: EnvInfo, kwargs: dict[str, Any]) -> Any:
    """None unless the id is registered already: a file must not choose what is imported."""
    if (spec := gymnasium.registry.get(env.id)) is None:
        return None
    spec, given = copy.deepcopy(spec), env.kwargs | kwargs
    spec.max_episode_steps = given.pop("max_episode_steps", spec.max_episode_steps)
    spec.kwargs |= given
    return spec


def _buffer(episode: RecordedEpisode, env: EnvInfo, replayer: Replayer | None) -> Any:
    from minari.data_collector import EpisodeBuffer

    if (other := episode.file.header.env.id) != env.id:
        raise ValueError(f"a dataset has one env, and this has {env.id} and {other}; use --env")
    steps = [turn for turn in episode.turns if turn.is_step]
    try:
        observations = _stacked(env.observation_space, observations_of(episode, replayer))
        actions = _stacked(env.action_space, [turn.action for turn in steps])
        rewards = [float(turn.reward) for turn in steps]
    except (TypeError, NotImplementedError) as error:
        raise ValueError(f"Minari needs spaces and plain rewards, so use jsonl: {error}") from None
    flags = [turn.terminated for turn in steps], [turn.truncated for turn in steps]
    options = _as_attributes(episode.options) if episode.options else None
    infos = _column([info or {} for info in episode.infos or ()])
    return EpisodeBuffer(None, episode.seed, options, observations, actions, rewards, *flags, infos)


def _has_bytes(value: Any) -> bool:
    if isinstance(value, dict | list | tuple):
        return any(map(_has_bytes, value.values() if isinstance(value, dict) else value))
    return isinstance(value, np.ndarray) and value.dtype == np.uint8 and value.ndim > 1


def _stacked(space: Any, each: list[Any]) -> Any:
    if isinstance(space, spaces.Text):
        return each
    if isinstance(space, spaces.Dict):
        return {key: _stacked(part, [one[key] for one in each]) for key, part in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(_stacked(part, [one[at] for one in each]) for at, part in enumerate(space))
    empty: Any = create_empty_array(space, len(each))
    return concatenate(space, each, empty)


def _column(each: list[Any]) -> Any:
    """None marks a step that lacks the value. It becomes NaN among numbers, and "" otherwise."""
    present = [one for one in each if one is not None]
    if present and all(isinstance(one, dict) for one in present):
        keys = dict.fromkeys(key for one in present for key in one)
        return {_as_name(k): _column([(one or {}).get(k) for one in each]) for k in keys}
    arrays = [*map(_as_numbers, present)]
    if arrays and all(one is not None and one.shape == arrays[0].shape for one in arrays):
        lacking = np.full(arrays[0].shape, np.nan)
        if len(present) == len(each) or all(map(_fits_a_float, arrays)):
            return np.stack([lacking if one is None else _as_numbers(one) for one in each])
    return ["" if one is None else _as_text(one) for one in each]


def _as_attributes(value: Any) -> Any:
    """What HDF5 cannot hold becomes JSON."""
    if isinstance(value, dict) and value:
        return {_as_name(key): _as_attributes(each) for key, each in value.items()}
    numbers = _as_numbers(value)
    return value if numbers is not None and numbers.nbytes < _LONGEST_ATTRIBUTE else _as_text(value)


def _as_numbers(value: Any) -> Any:
    try:
        array = np.asarray(value)
    except ValueError:  # It is ragged.
        return None
    return array if array.dtype.kind in "biuf" and array.size else None


def _fits_a_float(array: Any) -> bool:
    return array.dtype.kind not in "iu" or bool(-(2**53) <= array.min() <= array.max() <= 2**53)


def _as_name(key: Any) -> str:
    """HDF5 reads a name as a path, so a slash, "." and "" are escaped."""
    name = _as_text(key).replace("/", "%2F")
    return f'"{name}"' if name in ("", ".") else name


def _as_text(value: Any) -> str:
    return shown.as_text(value).replace("\0", "\\0")  # HDF5's text ends at a NUL.
