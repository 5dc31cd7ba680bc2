"""Plays a task with its own solution, and with a policy that does nothing."""

import asyncio
import json
import shlex
from pathlib import Path
from typing import Any

import msgspec

import envshard.aio
from envshard.adapters.harbor import tasks
from envshard.errors import EnvError, EpisodeLost

_SHOWN_CHARACTERS = 1500


class Play(msgspec.Struct):
    reward: float | None = None
    output: str = ""  # The end of what its tests printed, or why it has no reward.


class Verdict(msgspec.Struct):
    name: str
    solution: Play = msgspec.field(default_factory=Play)
    nothing: Play = msgspec.field(default_factory=Play)
    problem: str | None = None  # Why it could not be played.

    @property
    def is_sound(self) -> bool:
        return (self.solution.reward, self.nothing.reward) == (1, 0)


async def check(
    pool: envshard.aio.Pool, path: Path, registry: str | None, room: asyncio.Semaphore
) -> Verdict:
    async with room:
        try:
            options = (task := tasks.Task(path)).options(registry)
            solution = task.solution()
        except ValueError as error:
            return Verdict(path.name, problem=str(error))
        solved = await _play(pool, options, solution)
        return Verdict(path.name, solved, await _play(pool, options, None))


async def _play(
    pool: envshard.aio.Pool, options: dict[str, Any], solution: tuple[Any, dict[str, str]] | None
) -> Play:
    try:
        async with pool.episode(options={"task": json.dumps(options)}) as episode:
            if solution:
                files, variables = solution
                pairs = {"DEBIAN_FRONTEND": "noninteractive", **variables}.items()
                exports = shlex.join(["export", *(f"{name}={value}" for name, value in pairs)])
                await episode.call("upload", files, "/solution")
                await episode.call("bash", f"{exports}; (/solution/solve.sh)")
            reward = await episode.call("get_reward")
            return Play(reward, (await episode.call("test_output"))[-_SHOWN_CHARACTERS:])
    except (EpisodeLost, EnvError) as error:
        return Play(None, str(error))
