"""Runs a task's tests, and decides whose fault it is if they give no reward.

Apart from the tests, no step here runs a program that the agent could have replaced.
"""

import json
import math
import os
import posixpath
import stat
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from fnmatch import fnmatch
from typing import IO

import msgspec
from msgspec.structs import replace

from envshard.env_settings import count_bytes
from envshard.errors import Cause, LoseEpisode
from envshard.sandbox import archives, box, task
from envshard.sandbox.box import Sandbox
from envshard.sandbox.inside.messages import (
    REWARDS,
    SCRIPT,
    SHELLS,
    TESTS,
    Contents,
    Finished,
    Item,
    Order,
    Stream,
)
from envshard.sandbox.machine import Machine, check_disk
from envshard.sandbox.network.proxy import Notes
from envshard.sandbox.runtime import Files, Tests
from envshard.sandbox.spec import Command, as_user
from envshard.sandbox.task import Artifact, Task

_SHELL_NAMES = "sh", "bash", "dash", "ash"


@dataclass
class Run:
    reward: float = 0.0
    output: str = ""
    logs: bytes = b""  # /logs/verifier as a tar file, if that was asked for.
    problem: LoseEpisode | None = None  # Why the tests gave no reward.
    was_killed: bool = False
    requests: Notes = field(default_factory=Notes)


def score(sandbox: Sandbox, given: Task, with_logs: bool = False) -> Run:
    """If the tests go wrong, a run on the untouched task shows whether the agent is the cause."""
    run = _run(sandbox, given, with_logs)
    if not (run.problem or run.was_killed or (run.requests.failed and run.reward != 1)):
        return run
    control = _run_untouched(sandbox, given)
    missed = control.requests.failed.keys()
    # Run again only if a host that the untouched task's tests reach has failed. Otherwise the agent
    # could earn a second run by making any request fail.
    if run.requests.failed.keys() & (control.requests.reached - missed):
        run = _run(sandbox, given, with_logs)
    if unreachable := run.requests.failed.keys() & missed:
        address = min(unreachable)
        why = run.requests.failed[address]
        raise LoseEpisode(f"its tests could not reach {address}: {why}", "shard")
    if run.problem and control.problem:
        raise run.problem
    if run.problem or (run.was_killed and not control.was_killed):
        what = run.problem or "its tests were killed"
        said = f"{run.output}\n[{what}, unlike those of the untouched task]\n"
        return Run(min(0.0, control.reward), said)
    return run


def _run_untouched(sandbox: Sandbox, given: Task) -> Run:
    kept = box.machine_of(sandbox).kept()
    place = replace(given, files=msgspec.msgpack.decode(kept) if kept else {})
    with task.start(place, given.healthcheck) as untouched:
        return _run(untouched, given, False)


def _run(sandbox: Sandbox, given: Task, with_logs: bool) -> Run:
    with ExitStack() as opened:
        try:
            for hook in given.collect:
                user = _or_usual(hook.user, sandbox, given)
                box.run(sandbox, hook.command, hook.timeout, user=user)
            if given.verifier:
                agents, sandbox = sandbox, opened.enter_context(task.start(given.verifier))
                _hand_over(agents, sandbox, given.artifacts)
            elif not given.keep_processes:
                sandbox.end_processes()
            return _run_in(sandbox, given, with_logs)
        except OSError as error:
            return Run(problem=LoseEpisode(f"its tests could not be run: {error}"))


def _run_in(sandbox: Sandbox, given: Task, with_logs: bool) -> Run:
    machine, run = box.machine_of(sandbox), Run()
    user = as_user(_or_usual(given.test_user, sandbox, given))
    with machine.lock, machine.runtime.for_tests() as tests:
        machine.history.spoil("its tests have run beside that")
        network, place = machine.spec.network, given.verifier or given
        machine.set_network(place.network if given.test_network is None else given.test_network)
        try:
            if machine.proxy:
                machine.proxy.notes = run.requests
            command = Command([SCRIPT], user, given.test_timeout, 2**20 if with_logs else 2**15)
            order = machine.order(replace(command, is_merged=True))
            done = _run_script(machine, tests, given, order)
        finally:
            machine.set_network(network)
            if machine.proxy:
                machine.proxy.notes = None
        check_disk(done.met_a_full_disk)
        run.output, run.was_killed = box.as_result(done).stdout, done.exit_code < 0
        try:
            _check_limits(done, given.test_timeout)
            run.reward = _read_reward(tests, run.output, is_needed=not with_logs)
        except LoseEpisode as problem:
            run.problem = problem
        run.logs = archives.as_tar(tests.get(REWARDS.encode())) if with_logs else b""
    return run


def _or_usual(user: str | int | None, sandbox: Sandbox, given: Task) -> str | int:
    """The default is the image's user or root, as in Harbor, and never the agent's user."""
    if user is not None:
        return user
    return box.machine_of(sandbox).config.user if given.entrypoint else ""


def _run_script(machine: Machine, tests: Tests, given: Task, order: Order) -> Finished:
    with ExitStack() as opened:
        with machine.runtime.untouched() as image:
            with suppress(FileNotFoundError):
                tests.put(_executable(_under(TESTS, image.get(TESTS.encode()))), is_exact=True)
            tests.put(_executable(archives.stream(given.tests, TESTS)), order.user)
            with tests.open(SCRIPT.encode())[1] as script:
                words, shell = _find_shell(script.readline(256), image, order)
        if shell:
            opened.enter_context(shell)
        variables = order.variables | given.test_env
        return tests.run(order._replace(command=[*words, SCRIPT], variables=variables), shell)


def _find_shell(line: bytes, image: Files, order: Order) -> tuple[list[str], IO[bytes] | None]:
    """Finds the script's shell in the untouched image, since the agent may have replaced it."""
    if line.startswith(b"\x7fELF"):
        return [], None
    words = os.fsdecode(line[2:]).strip().split(None, 1) if line.startswith(b"#!") else []
    paths = words[:1] or [*SHELLS]
    if words[1:] and posixpath.basename(words[0]) == "env" and words[1] in _SHELL_NAMES:
        words = words[1:]
        paths = [f"{folder}/{words[0]}" for folder in order.variables["PATH"].split(":")]
    if posixpath.basename(paths[0]) in _SHELL_NAMES:
        with suppress(FileNotFoundError):  # The task may be to install that shell.
            path, shell = image.open(*map(os.fsencode, paths))
            return [os.fsdecode(path), *words[1:]], shell
    return [], None


def _check_limits(done: Finished, seconds: float) -> None:
    """Tests that were ended at a limit give no reward, even if they had written one."""
    if done.exceeded == "timeout":
        raise LoseEpisode(f"its tests took over {seconds:g} s", "timeout")
    if done.exceeded:
        cause: Cause = "memory" if done.exceeded == "memory" else "crash"
        raise LoseEpisode(f"its tests passed the {done.exceeded} limit", cause)


def _read_reward(tests: Files, output: str, is_needed: bool) -> float:
    """As Harbor does: reward.json, with numbers by name, or else reward.txt."""
    path = f"{REWARDS}/reward.txt".encode()
    try:
        path, file = tests.open(f"{REWARDS}/reward.json".encode(), path)
        with file:
            text = file.read(2**20).decode()
        found = json.loads(text) if path.endswith(b".json") else {"reward": float(text)}
        if not is_needed and "reward" not in found and len(found) > 1:
            return 0.0  # Harbor reads all the named rewards from the logs.
        (reward,) = [found["reward"]] if "reward" in found else found.values()
        if not math.isfinite(reward):
            raise ValueError(f"it is {reward}")
    except (OSError, ValueError, TypeError, AttributeError, OverflowError, RecursionError) as error:
        raise LoseEpisode(
            f"its tests left no single reward in {os.fsdecode(path)} ({error}); they printed: "
            f"{output[-500:]!r}"
        ) from None
    return float(reward)


def _hand_over(agents: Sandbox, verifiers: Sandbox, artifacts: list[str | Artifact]) -> None:
    source, sink = box.machine_of(agents), box.machine_of(verifiers)
    room = count_bytes("disk", sink.spec.disk)
    for each in ("/logs/artifacts", *artifacts):
        artifact = Artifact(each) if isinstance(each, str) else each
        path = posixpath.normpath(posixpath.join(agents.workdir, artifact.source))
        found = _harmless(source.runtime.files.get(os.fsencode(path)), artifact.exclude)
        with source.lock, suppress(FileNotFoundError, NotADirectoryError), sink.writing() as files:
            files.put(_placed(path, found, room), sink.spec.user)


def _placed(path: str, stream: Stream, room: int) -> Iterator[tuple[Item, Contents]]:
    """Holes and hard links are written out, so they count in full."""
    for item, contents in _under(path, stream):
        if (room := room - item.size - 512) < 0:
            raise OSError(f"{path} is over the verifier's disk limit")
        if item.path == os.fsencode(path) and not stat.S_ISDIR(item.mode):  # As in Harbor.
            yield Item(os.path.dirname(item.path), stat.S_IFDIR | 0o777), ()
        yield item, contents


def _harmless(stream: Stream, excluded: list[str]) -> Iterator[tuple[Item, Contents]]:
    """As Harbor does, drops owners, set-id bits, and links that lead out (say, to the answers)."""
    for item, contents in stream:
        parts = os.fsdecode(item.path).split("/")
        spans = ("/".join(parts[a:b]) for b in range(2, len(parts) + 1) for a in range(1, b))
        if excluded and any(fnmatch(s, p.removeprefix("./")) for s in spans for p in excluded):
            continue
        if stat.S_ISDIR(item.mode):
            yield Item(item.path, stat.S_IFDIR | 0o777, only=[]), ()
        elif stat.S_ISREG(item.mode):
            yield (
                Item(item.path, item.mode & ~0o7022 | 0o644, item.mtime_ns, size=item.size),
                contents,
            )
        elif stat.S_ISLNK(item.mode) and _stays_inside(item.target, len(parts) - 2):
            yield Item(item.path, item.mode, target=item.target), ()


def _stays_inside(target: bytes, depth: int) -> bool:
    """`..` is allowed only at the start, since a name before it could be another link."""
    parts = target.split(b"/")
    climbs = parts.count(b"..")
    return bool(parts[0]) and climbs <= depth and parts[:climbs] == [b".."] * climbs


def _under(folder: str, stream: Stream) -> Iterator[tuple[Item, Contents]]:
    return ((item._replace(path=os.fsencode(folder) + item.path), rest) for item, rest in stream)


def _executable(stream: Stream) -> Iterator[tuple[Item, Contents]]:
    for item, contents in stream:
        is_script = item.path == SCRIPT.encode()
        yield item._replace(mode=item.mode | 0o555) if is_script else item, contents
