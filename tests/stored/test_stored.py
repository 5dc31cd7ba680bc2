"""What earlier releases stored opens whole. Other suites have the envs of other libraries."""

import asyncio
import json

import gymnasium
import pytest

import envshard
from tests.stored.cases import CASES, HERE, assert_goes_on, describe, stored


@pytest.mark.slow
@pytest.mark.parametrize(("name", "files"), stored("base"))
def test_a_checkpoint_goes_on_as_its_original_did(name, files):
    assert_goes_on("base", name, files)


def test_an_episodes_checkpoint_goes_on_as_a_local_env_does():
    local = gymnasium.make("FrozenLake-v1")
    local.reset(seed=5)
    wanted = [local.step(action)[0] for action in (0, 3, 3, 3)]

    async def go_on(pool, path):
        async with pool.restore(path.read_bytes()) as episode:
            return [episode.observation] + [(await episode.step(3))[0] for _ in range(3)]

    async def main():
        async with envshard.aio.local("FrozenLake-v1", shards=1) as pool:
            return [await go_on(pool, path) for path in HERE.glob("*/episode.bin")]

    assert asyncio.run(main()) == [wanted] * 2


@pytest.mark.parametrize("folder", [*HERE.glob("*/recording")], ids=lambda path: path.parent.name)
def test_a_recording_tells_what_it_told_and_its_steps_can_be_opened(folder):
    run = envshard.recording.open(folder)
    told = [*map(json.loads, (folder / "episodes.txt").read_text().splitlines())]
    for each in told:
        if each["ending"] not in ("terminated", "truncated"):
            each["total_reward"] = None  # CHANGELOG.md has this break.
    assert [*map(describe, run)] == [*map(json.dumps, told)]

    walks = [each for each in run if each.has_steps and str(each.observations[0]) == "start"]
    with CASES["base"]["plain"].pool("never") as pool:
        for each in (whole := [each for each in walks if each.id.split("-")[1] == "0"]):
            env = pool.restore(each.checkpoint(last := each.length - 1))
            assert env.step(each.actions[last])[:2] == (each.observations[-1], each.rewards[last])
    assert len(whole) == 3
