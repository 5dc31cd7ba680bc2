"""Stores what a release writes: `python -m tests.stored.write WHAT`, with that release installed.

WHAT is a group of cases.py, `episode` or `recording`. What has been written is never changed.
"""

import asyncio
import json
import sys
import zipfile
from contextlib import suppress
from importlib.metadata import version

import envshard
from tests.stored.cases import CASES, HERE, describe

MODES = "never", "periodic", "step"


def write_checkpoints(group, folder):
    results = {}
    with zipfile.ZipFile(folder / f"{group}.zip", "x", zipfile.ZIP_LZMA) as archive:
        for name, case in CASES[group].items():
            for mode in MODES:
                try:
                    with case.pool(mode) as pool:
                        checkpoint = (env := case.begin(pool)).save()
                        went_on = case.go_on(env)
                        assert case.go_on(pool.restore(checkpoint)) == went_on
                except (envshard.EnvShardError, AssertionError) as error:
                    print(f"this release cannot save {name}/{mode}: {error}")
                    continue
                results[f"{name}/{mode}"] = went_on
                archive.writestr(f"{name}/{mode}", checkpoint)
        archive.writestr("results.json", json.dumps(results))


async def write_episode(folder):
    async with envshard.aio.local("FrozenLake-v1", shards=1) as pool, pool.episode(seed=5) as one:
        await one.step(0)
        (folder / "episode.bin").write_bytes(await one.save())


def write_recording(folder):
    """With settings, calls, a restored vector, a failed step, tools and a native vector."""
    for name in ("vector", "native", "plain", "tools", "sandbox"):
        case = CASES["base"][name]
        with case.pool("never", record=folder) as pool:
            env = case.begin(pool)
            case.go_on(pool.restore(env.save()))
            case.go_on(env)
            if name == "plain":
                with suppress(envshard.EnvError):
                    env.step("no number")
    episodes = [*map(describe, envshard.recording.open(folder))]
    (folder / "episodes.txt").write_text("".join(f"{each}\n" for each in episodes))


if __name__ == "__main__":
    (target := HERE / version("envshard")).mkdir(exist_ok=True)
    if sys.argv[1] == "episode":
        asyncio.run(write_episode(target))
    elif sys.argv[1] == "recording":
        write_recording(target / "recording")
    else:
        write_checkpoints(sys.argv[1], target)
