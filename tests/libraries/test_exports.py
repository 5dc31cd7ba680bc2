"""Minari and the `atif` package read what `envshard export` writes."""

import asyncio
import json
import os

import atif
import minari
import numpy as np
import pytest

import envshard
from tests.recording.commands import run_cli
from tests.recording.games import Calculator, Captioned, add
from tests.support.shards import ROOT


def export(*arguments):
    ran = run_cli("export", *arguments)
    assert ran.returncode == 0, ran.stderr
    return ran.stdout


@pytest.mark.parametrize("flags", [(), ("--env=Pendulum-v1",)])
def test_minari_loads_a_dataset_and_its_env_repeats_it(tmp_path, monkeypatch, flags):
    kwargs = {"g": 5.0, "max_episode_steps": 20}
    with envshard.local("Pendulum-v1", shards=1, kwargs=kwargs, record=tmp_path / "run") as pool:
        (envs := pool.vector(20)).reset(seed=0)
        for _ in range(20):
            envs.step(envs.action_space.sample())
    export(tmp_path / "run", tmp_path / "sets/swings-v0", "--format=minari", *flags)
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "sets"))
    dataset = minari.load_dataset("swings-v0")
    env, seeds = dataset.recover_environment(), dataset.storage.get_episode_metadata(range(20))
    assert (dataset.total_episodes, dataset.total_steps) == (20, 400)
    for episode, about in zip(dataset, seeds, strict=True):
        first = env.reset(seed=int(about["seed"]))[0]
        observations, *rest, _ = zip(*map(env.step, episode.actions), strict=True)
        assert np.array_equal([first, *observations], episode.observations)
        assert np.array_equal(rest, [episode.rewards, episode.terminations, episode.truncations])


def test_minari_has_pictures_text_options_and_infos_and_no_episode_that_was_cut(tmp_path):
    options = {"level": 2, "start": {"at": [1.5, 2], "rules": [{"a": None}]}}
    with envshard.local(Captioned, shards=1, record=tmp_path / "run") as pool:
        env = pool.env()
        seen = [env.reset(seed=1, options=options)[0], *(env.step(1)[0] for _ in range(5))]
        env.reset(), env.step(1)
    out = os.path.relpath(tmp_path / "out", ROOT)
    assert "1 left out; for each, it was cut" in export(tmp_path / "run", out, "--format=minari")
    (episode,) = dataset = minari.MinariDataset(tmp_path / "out/data")
    assert np.array_equal(episode.observations["frame"], [each["frame"] for each in seen])
    assert episode.observations["caption"] == [each["caption"] for each in seen]
    assert np.array_equal(episode.infos["count"], [np.nan, 1, 2, 3, 4, 5], equal_nan=True)
    assert (episode.infos["said"][2], episode.infos["last"]["x"][5]) == (b"aa", 1.5)
    (about,) = dataset.storage.get_episode_metadata([0])
    start = about["options"]["start"]
    assert (about["options"]["level"], [*start["at"]]) == (2, [1.5, 2])
    assert json.loads(start["rules"]) == [{"a": None}]


def test_atif_validates_a_trajectory_with_tools_and_a_picture(tmp_path):
    async def play():
        async with envshard.aio.local(Calculator, shards=1, record=tmp_path / "run") as pool:
            episode = await pool.episode(seed=4)
            for action in (add(3), {"tool": "draw", "arguments": {}}):
                await episode.step(action)
            await episode.call("get_reward")

    asyncio.run(play())
    export(tmp_path / "run", tmp_path / "out", "--format=atif")
    (path,) = (tmp_path / "out").glob("*.json")
    found = atif.Trajectory.model_validate_json(path.read_text())
    task, added, drawn = found.steps
    assert (task.message, found.extra["total_reward"], found.extra["seed"]) == ("Reach 3.", 1, 4)
    assert added.tool_calls[0].arguments == {"amount": 3}
    assert added.observation.results[0].content == "The total is 3."
    assert (path.parent / drawn.observation.results[0].content[0].source.path).is_file()
