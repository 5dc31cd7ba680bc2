"""`envshard run`."""

import json
import re
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated, Any

import gymnasium
import numpy as np
import typer
from gymnasium.vector import AutoresetMode
from rich.console import Console
from rich.progress import track

import envshard
from envshard.cli import flags
from envshard.cli.actions import AsJson, Choices, JsonChoices, Options, check_has_row, sampler
from envshard.cli.player import Inputs, Player
from envshard.env_settings import EnvSettings, parse_object

# These libraries' rewards may be None or dicts, which no vector takes.
_ODD_REWARDS = "openenv", "pettingzoo", "tools"


@flags.with_settings("kwargs", "vectorized", "concurrency", "isolation", "instance_memory")
def run(
    env_or_target: Annotated[str, typer.Argument(help="An env to run here, or shards to use.")],
    settings: EnvSettings,
    shards: Annotated[
        int | None, typer.Option(min=1, help="How many to start, or to wait for at a target.")
    ] = None,
    envs: Annotated[int, typer.Option(min=1, help="How many envs to step together.")] = 16,
    steps: Annotated[int, typer.Option(min=1, help="How many steps each env takes.")] = 1000,
    action: Choices = None,
    as_json: AsJson = False,
    action_json: JsonChoices = None,
    options: Options = "{}",
    record: Annotated[str | None, typer.Option(metavar="FOLDER", help="Record there.")] = None,
    ca: flags.Ca = None,
) -> None:
    """Play random actions, and report speed and returns."""
    arguments, row = settings.kwargs, parse_object(options, "--options")
    if re.fullmatch(r"[^/]+:\d+", env_or_target):
        raise ValueError(f"a shard's address needs its scheme: http://{env_or_target}")
    if re.fullmatch(r"[a-z][-a-z0-9]*", env_or_target) and not _is_registered(env_or_target):
        raise ValueError(
            f"{env_or_target!r} is no Gymnasium id; for a set, pass k8s://NAMESPACE/"
            f"{env_or_target} (see `envshard list`), and for your own env, MODULE:CALLABLE"
        )
    if "://" in env_or_target:
        pool = envshard.connect(env_or_target, min_shards=shards or 1, record=record, ca=ca)
    else:
        pool = envshard.local(
            env_or_target,
            shards=shards,
            kwargs=arguments,
            slots=max(envs, 1024),
            vectorized=settings.vectorized,
            concurrency=settings.concurrency,
            isolation="process" if settings.is_isolated else "none",
            instance_memory=settings.instance_memory,
            record=record,
        )
    with pool:
        check_has_row(pool.env_info, row)
        if pool.env_info.library in _ODD_REWARDS or pool.env_info.agents:
            inputs = Inputs(action, action_json, row or None, arguments)
            returns, seconds = _play_apart([Player(pool, inputs, at) for at in range(envs)], steps)
        else:
            # An autoreset takes no options.
            mode = pool.env_info.native_autoreset_mode or ("Disabled" if row else "SameStep")
            vector = pool.vector(envs, kwargs=arguments, autoreset_mode=mode)
            returns, seconds = _play(vector, sampler(vector, action, action_json), steps, row)
        used = len(pool.shards)
        report = {
            "shards": used,
            "envs": envs,
            "steps": envs * steps,
            "steps_per_second": envs * steps / seconds,
            "episodes": len(returns),
            "mean_return": float(np.mean(returns)) if returns else None,
            "lost_episodes": pool.stats.lost,
        }
    if as_json:
        print(json.dumps(report))
        return
    print(
        f"{_count(envs * steps, 'step')} of {_count(envs, 'env')} on {_count(used, 'shard')}: "
        f"{report['steps_per_second']:,.0f} steps a second"
    )
    spread = ""
    if returns:
        spread = f", returns {min(returns):g} to {max(returns):g}, mean {np.mean(returns):.4g}"
    print(f"{_count(len(returns), 'episode')} ended{spread}")


def _count(number: int, noun: str) -> str:
    return f"1 {noun}" if number == 1 else f"{number:,} {noun}s"


def _play(
    envs: envshard.RemoteVectorEnv, sample: Callable[[], Any], steps: int, options: dict[str, Any]
) -> tuple[list[float], float]:
    console = Console(stderr=True)
    returns: list[float] = []
    running = np.zeros(envs.num_envs)
    envs.reset(seed=0, options=options or None)
    began = time.perf_counter()
    for _ in track(
        range(steps), "Stepping", console=console, transient=True, disable=not console.is_terminal
    ):
        _, rewards, terminated, truncated, info = envs.step(sample())
        running += rewards
        if (ended := terminated | truncated).any():
            returns += running[ended & ~info.get("_envshard_lost", np.False_)].tolist()
            running[ended] = 0
            if envs.autoreset_mode is AutoresetMode.DISABLED:
                envs.reset(options=options | {"reset_mask": ended})
    return returns, time.perf_counter() - began


def _play_apart(players: list[Player], steps: int) -> tuple[list[float], float]:
    """A thread for each env. A tool class's episode never ends, so it is scored after the steps."""

    def play(seed: int, player: Player) -> list[float]:
        returns = []
        player.reset(seed)
        for _ in range(steps):
            try:
                player.step(player.sample())
            except envshard.EpisodeLost:
                player.reset(None)
            if player.has_ended:
                returns.append(player.total)
                player.reset(None)
        return [*returns, player.total] if player.score() else returns

    began, threads = time.perf_counter(), ThreadPoolExecutor(len(players))
    try:
        returns = [each for own in threads.map(play, range(len(players)), players) for each in own]
    finally:
        threads.shutdown(wait=False)  # After an error, closing the pool ends the others.
    return returns, time.perf_counter() - began


def _is_registered(name: str) -> bool:
    return any(name in (spec.id, spec.name) for spec in gymnasium.registry.values())
