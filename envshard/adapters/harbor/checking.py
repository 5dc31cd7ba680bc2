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
    output: str = ""  # The end of what the tests printed, or why there is no reward.
    solve_output: str = ""  # The end of what solve.sh printed, and its exit code unless that is 0.


class Verdict(msgspec.Struct):
    name: str
    solution: Play = msgspec.field(default_factory=Play)
    nothing: Play = msgspec.field(default_factory=Play)
    problem: str | None = None  # Why the task could not be played.

    @property
    def is_sound(self) -> bool:
        return (self.solution.reward, self.nothing.reward) == (1, 0)


async def check(
    pool: envshard.aio.Pool, path: Path, registry: str | None, room: asyncio.Semaphore
) -> Verdict:
    async with room:
        try:
            task = tasks.Task(path)
            options, solution = task.options(registry), task.solution()
        except ValueError as error:
            return Verdict(path.name, problem=str(error))
        solved = await _play(pool, options, solution)
        return Verdict(path.name, solved, await _play(pool, options, None))


async def _play(
    pool: envshard.aio.Pool, options: dict[str, Any], solution: tuple[Any, dict[str, str]] | None
) -> Play:
    solve_output = ""
    try:
        async with pool.episode(options={"task": json.dumps(options)}) as episode:
            if solution:
                files, variables = solution
                pairs = {"DEBIAN_FRONTEND": "noninteractive", **variables}.items()
                exports = shlex.join(["export", *(f"{name}={value}" for name, value in pairs)])
                await episode.call("upload", files, "/solution")
                printed = await episode.call("bash", f"{exports}; (/solution/solve.sh)")
                solve_output = printed[-_SHOWN_CHARACTERS:]
            reward = await episode.call("get_reward")
            test_output = await episode.call("test_output")
            return Play(reward, test_output[-_SHOWN_CHARACTERS:], solve_output)
    except (EpisodeLost, EnvError) as error:
        return Play(None, str(error), solve_output)
