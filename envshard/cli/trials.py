"""What `envshard check` tries with an env, on a local shard."""

import time
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import psutil

import envshard
from envshard.cli.actions import check_has_row
from envshard.cli.player import Inputs, Player
from envshard.errors import NotSaved
from envshard.formats import checkpoints
from envshard.net.http import Route
from envshard.net.metrics import read_metrics

_EPISODES = 6
_INSTANCES = 4
_FORKED_AT = 0, 1, 25, 3  # Steps into an episode. At the last fork, the worker is killed too.
_COPIES = 32  # Of an env that is not deterministic, to tell chance from a bad snapshot.


@dataclass(frozen=True)
class Problem:
    """Why replay alone cannot rebuild the env."""

    cause: str
    is_deterministic: bool = True
    replays_if_seeded: bool = False


class Findings(NamedTuple):
    info: envshard.EnvInfo
    costs: dict[str, float]
    problem: Problem | None


def examine(pool: envshard.Pool, inputs: Inputs) -> Findings:
    """Measures the env, tests its replay, and closes the pool."""
    with pool:
        check_has_row(pool.env_info, inputs.options or {})
        player = Player(pool, inputs)
        costs = _measure_costs(pool, player, inputs)
        return Findings(pool.env_info, costs, _find_problem(pool, player, inputs))


def _measure_costs(pool: envshard.Pool, player: Player, inputs: Inputs) -> dict[str, float]:
    steps, seconds, cpu_seconds, queued_seconds = 0, 0.0, 0.0, 0.0
    queued = partial(_queued_seconds, _worker().pid)
    for episode in range(_EPISODES):
        player.reset(None if episode else 0)
        cpu_before, queued_before, began = _cpu_seconds(), queued(), time.perf_counter()
        steps += len(player.go_on()[0])
        seconds += time.perf_counter() - began
        queued_seconds += queued() - queued_before
        cpu_seconds += _cpu_seconds() - cpu_before
    before, began = _shard_mib(), time.perf_counter()
    with ExitStack() as stack:
        more = [stack.enter_context(closing(Player(pool, inputs))) for _ in range(_INSTANCES)]
        making = time.perf_counter() - began
        for each in more:
            each.reset(None)
        grown = max(0.0, _shard_mib() - before)
    return {
        "step_ms": 1000 * seconds / steps,
        "step_cpu_ms": 1000 * cpu_seconds / steps,
        "step_queued_ms": 1000 * queued_seconds / steps,
        "instance_ms": 1000 * making / _INSTANCES,
        "instance_mib": grown / _INSTANCES,
        "shard_mib": before,
    }


def _find_problem(pool: envshard.Pool, used: Player, inputs: Inputs) -> Problem | None:
    """Plays several episodes, since state such as a reward normaliser's shows in only a few."""
    lasting = None
    with (
        closing(used),
        closing(Player(pool, inputs)) as first,
        closing(Player(pool, inputs)) as second,
    ):
        for seed in range(1, _EPISODES):
            start, (actions, results) = first.reset(seed), first.go_on()
            results = [start, *results, first.score()]
            if _play_again(second, seed, actions, beside=used) != results:
                return Problem(
                    "two fresh instances gave other results for the same seed and actions, so the "
                    "env draws from something that its seed does not set",
                    is_deterministic=False,
                )
            if _play_again(used, seed, actions) != results:
                lasting = Problem(
                    "a used instance gave other results than a fresh one for the same seed and "
                    "actions, so the env keeps state across resets"
                )
    if lasting or not try_copies(pool, inputs):
        return lasting
    if failure := try_copies(pool, inputs, is_seeded=True):
        return Problem(failure)
    cause = "an unseeded episode did not replay, so the env has a generator other than np_random"
    return Problem(cause, replays_if_seeded=True)


def try_copies(
    pool: envshard.Pool, inputs: Inputs, is_deterministic: bool = True, is_seeded: bool = False
) -> str | None:
    """Forks an env and kills its worker. Returns what went wrong, if anything."""
    with closing(Player(pool, inputs)) as living:
        try:
            for seed, steps in enumerate(_FORKED_AT):
                living.reset(seed if is_seeded or not seed else None)
                living.go_on(steps)
                if living.has_ended:
                    living.reset(seed if is_seeded else None)
                if not _is_copied_exactly(living, is_deterministic, kills=steps == _FORKED_AT[-1]):
                    return "a restored env went on otherwise, so its copy lacks some of its state"
        except envshard.EpisodeLost as error:
            return error.reason if isinstance(error, NotSaved) else str(error)
    return None


def has_sandbox(pool: envshard.Pool, inputs: Inputs) -> bool:
    """The pool must take snapshots: a sandbox shows only by the files in a checkpoint."""
    with closing(Player(pool, inputs)) as player:
        player.reset(0)
        player.go_on(3)
        return bool(checkpoints.decode(player.env.save()).blobs)


def measure_snapshots(pool: envshard.Pool) -> dict[str, float]:
    metrics = read_metrics(Route(pool.shards[0].url))
    count = metrics["snapshot_seconds_count"]
    return {
        "snapshot_ms": 1000 * metrics["snapshot_seconds_sum"] / count,
        "snapshot_kib": metrics["snapshot_bytes_sum"] / count / 1024,
    }


def _is_copied_exactly(living: Player, is_deterministic: bool, kills: bool) -> bool:
    """The fork moves first, so that whatever the two share shows in the original."""
    copy = living.save()
    with closing(copy()) as fork:
        actions, results = fork.go_on()
        results.append(fork.score())
    if kills:
        _worker().kill()
    if [*living.follow(actions), living.score()] == results:
        return True
    # Copies that all agree with each other, and not with their original, do not differ by chance.
    again = (_follow_and_close(copy, actions) for _ in range(_COPIES))
    return not is_deterministic and any(each != results for each in again)


def _follow_and_close(copy: Callable[[], Player], actions: list[Any]) -> list[bytes]:
    with closing(copy()) as player:
        return [*player.follow(actions), player.score()]


def _play_again(
    player: Player, seed: int, actions: list[Any], beside: Player | None = None
) -> list[bytes]:
    """Meanwhile, `beside` begins another episode, which must not affect `player`."""
    start = player.reset(seed)
    if beside:
        beside.reset(seed + _EPISODES)
        beside.go_on(2)
    return [start, *player.follow(actions), player.score()]


def _worker() -> psutil.Process:
    children = psutil.Process().children(recursive=True)
    return next(child for child in children if "envpod.worker" in child.cmdline())


def _cpu_seconds() -> float:
    """The CPU time of the worker and of its children, for which a step may be waiting."""
    worker = _worker()
    return sum(sum(each.cpu_times()[:4]) for each in (worker, *worker.children(recursive=True)))


def _queued_seconds(worker: int) -> float:
    """Time spent waiting for a CPU. On a busy machine, it would pass for an env's own waiting."""
    paths = (Path(f"/proc/{pid}/schedstat") for pid in ("self", worker))
    return sum(int(path.read_text().split()[1]) / 1e9 for path in paths if path.exists())


def _shard_mib() -> float:
    """An isolated instance shares most pages with the worker, so only its own ones count."""
    isolated = _worker().children(recursive=True)
    others = {*psutil.Process().children(recursive=True)} - {*isolated}
    own = 0
    for each in isolated:
        with suppress(psutil.Error):  # The process has ended, or runs as a sandbox's user.
            own += each.memory_full_info().uss
    return (own + sum(each.memory_info().rss for each in others)) / 2**20
