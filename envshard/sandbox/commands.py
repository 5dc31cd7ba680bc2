"""Runs commands in a sandbox's jail, and holds them to its limits.

A pod has no cgroups to give, so the limits are polled: by the caller during a command, and by a
thread while processes run between commands.
"""

import os
import select
import shlex
import signal
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

from envshard import processes
from envshard.errors import LoseEpisode
from envshard.processes import Process
from envshard.sandbox import mounts, site
from envshard.sandbox.jail import Jail
from envshard.sandbox.outputs import Output
from envshard.sandbox.tree import Tree

Exceeded = Literal["timeout", "memory", "disk", "processes"]

KILLED = 128 + 9

_LOOK_SECONDS = 0.02
_REST = 10  # Between two looks, this many times as long as the last took.
_PARTING_SECONDS = 0.05  # For a helper that ends just after its command, as `tee` in `>(tee)` does.
_MAX_LINGERING = 64
_DISK_SLACK = 2**29
_LONGEST_VARIABLE = 2**16  # Linux allows twice as much.
# The command is in a variable, since in a pod every process's arguments can be read.
_RUN = """'eval "unset ENVSHARD_COMMAND; $ENVSHARD_COMMAND"'"""


@dataclass(frozen=True)
class Limits:
    memory: int
    disk: int
    processes: int


class Finished(NamedTuple):
    exit_code: int
    stdout: bytes
    stderr: bytes
    truncated: bool
    exceeded: Exceeded | None


class Commands:
    def __init__(self, folder: Path, tree: Tree, limits: Limits, start: Callable[[], Jail]) -> None:
        self._exchange, self._tree, self._limits = folder / "exchange", tree, limits
        self._start = start
        self._jail: Jail | None = None
        self._lingering: list[Output] = []  # A server would die if its output were closed.
        self._watcher: threading.Thread | None = None
        self._stop_watching = threading.Event()
        self._disk_allowed = limits.disk  # More after an overshoot, so that it can be cleaned up.
        self._notice = b""

    def start(self) -> Jail:
        if not (self._jail and self._jail.is_alive):
            self.end()
            self._jail = self._start()
        return self._jail

    def running(self) -> list[Process]:
        jail = self._jail
        return processes.running(processes.children(jail.pid)) if jail and jail.is_alive else []

    def run(
        self,
        command: str,
        variables: Mapping[str, str],
        workdir: str,
        timeout: float | None,
        stdin: bytes,
        most_bytes: int,
    ) -> Finished:
        self._unwatch()
        self._tree.will_change()
        jail = self.start()
        earlier = {each.pid for each in self.running()}
        outputs = [Output(self._exchange / name, most_bytes) for name in ("out", "err")]
        try:
            if stdin:
                (self._exchange / "in").write_bytes(stdin)
                site.hand_over(self._exchange / "in")
            if len(encoded := os.fsencode(command)) > _LONGEST_VARIABLE:
                (self._exchange / "command").write_bytes(encoded)
                site.hand_over(self._exchange / "command")
                command = f". {mounts.EXCHANGE}/command"
            jail.send(_script(command, variables, workdir, bool(stdin)))
            code, exceeded = self._follow(jail, outputs, timeout, earlier)
            exceeded = exceeded or self._look_afterwards(earlier)
        except BaseException:
            self.end()
            raise
        finally:
            self._put_away(outputs)
        if exceeded:
            self._allow_for_overshoot()
        truncated = any(output.left_out for output in outputs)
        notice, self._notice = self._notice, b""
        stdout, stderr = (output.take() for output in outputs)
        self._watch()
        return Finished(code, stdout, notice + stderr, truncated, exceeded)

    def interrupt(self) -> None:
        """Safe from any thread."""
        if jail := self._jail:
            jail.kill()

    def end(self) -> None:
        self._unwatch()
        jail, self._jail = self._jail, None
        if jail:
            jail.end()
        while self._lingering:
            self._lingering.pop().close()

    def _follow(
        self, jail: Jail, outputs: list[Output], timeout: float | None, earlier: set[int]
    ) -> tuple[int, Exceeded | None]:
        readers = {each.fileno: each for each in (*outputs, *self._lingering)}
        events = select.poll()
        for fileno in (jail.fileno, *readers):
            events.register(fileno, select.POLLIN)
        now = time.monotonic()
        deadline = float("inf") if timeout is None else now + timeout
        look_at = now + _LOOK_SECONDS
        exceeded: Exceeded | None = None
        while True:
            for fileno, _ in events.poll(1000 * max(0, min(look_at, deadline) - now)):
                if fileno in readers and not readers[fileno].read():
                    events.unregister(fileno)
                elif fileno == jail.fileno:
                    try:
                        if (code := jail.status()) is not None:
                            return code, exceeded
                    except EOFError:
                        self.end()
                        return KILLED, exceeded
            if (now := time.monotonic()) >= deadline:
                if exceeded or not earlier:
                    jail.kill()
                else:
                    _kill_all_but(jail, earlier)
                exceeded, deadline = exceeded or "timeout", now + 1
            elif now >= look_at:
                if timeout is not None:
                    site.current.extend_deadline()
                if not exceeded and (exceeded := self._find_excess()):
                    jail.kill()
                look_at = _next_look(now)

    def _look_afterwards(self, earlier: set[int]) -> Exceeded | None:
        until = time.monotonic() + _PARTING_SECONDS
        while {each.pid for each in self.running()} - earlier and time.monotonic() < until:
            time.sleep(0.002)
        if exceeded := self._find_excess(may_be_still=True):
            self.end()
        return exceeded

    def _find_excess(self, may_be_still: bool = False) -> Exceeded | None:
        jail = self._jail
        running = processes.running(
            processes.descendants(jail.pid) if jail and jail.is_alive else ()
        )
        if sum(each.threads for each in running) > self._limits.processes:
            return "processes"
        if processes.hold_more_than(running, self._limits.memory, processes.SHARE):
            return "memory"
        used = self._tree.measure(is_still=may_be_still and not running)
        if used > self._disk_allowed:
            return "disk"
        self._disk_allowed = max(self._limits.disk, min(used + 2**20, self._disk_allowed))
        return None

    def _allow_for_overshoot(self) -> None:
        """Each command may overshoot the disk limit, and that must not add up for ever."""
        self._tree.will_change()
        used = self._tree.measure(is_still=not self.running())
        if used > 2 * self._limits.disk + _DISK_SLACK:
            raise LoseEpisode(f"its sandbox has grown to {used >> 20} MiB, far over its disk limit")
        self._disk_allowed = used + 2**20 if used > self._limits.disk else self._limits.disk

    def _put_away(self, outputs: list[Output]) -> None:
        for name in ("in", "out", "err", "command"):
            (self._exchange / name).unlink(missing_ok=True)
        both, self._lingering = [*self._lingering, *outputs], []
        for output in both:
            if output.read_the_rest() and len(self._lingering) < _MAX_LINGERING:
                self._lingering.append(output)
            else:
                output.close()

    def _watch(self) -> None:
        if self.running():
            self._stop_watching.clear()
            self._watcher = threading.Thread(target=self._keep_looking, daemon=True)
            self._watcher.start()

    def _unwatch(self) -> None:
        watcher, self._watcher = self._watcher, None
        if watcher:
            self._stop_watching.set()
            if watcher is not threading.current_thread():  # A finalizer may run on any thread.
                watcher.join()

    def _keep_looking(self) -> None:
        pause = _LOOK_SECONDS
        while not self._stop_watching.wait(pause) and self.running():
            began = time.monotonic()
            for output in self._lingering:
                output.read()
            if exceeded := self._find_excess():
                self.interrupt()
                self._notice = f"[the background processes passed the {exceeded} limit]\n".encode()
                with suppress(LoseEpisode):  # The next command finds it too.
                    self._allow_for_overshoot()
            pause = 2 * (_next_look(began) - time.monotonic())


def _next_look(began: float) -> float:
    now = time.monotonic()
    return now + min(1.0, max(_LOOK_SECONDS, _REST * (now - began)))


def _kill_all_but(jail: Jail, spared: set[int]) -> None:
    """They are stopped first, so that none can fork meanwhile."""
    stopped: set[int] = set()
    while True:
        tops = {*processes.children(jail.pid)} - spared
        tree = tops.union(*map(processes.descendants, tops))
        if (found := {each.pid for each in processes.running(tree)}) <= stopped:
            break
        processes.send(found, signal.SIGSTOP)
        stopped |= found
    processes.kill(*stopped)


def _script(command: str, variables: Mapping[str, str], workdir: str, has_input: bool) -> str:
    every = {**variables, "ENVSHARD_COMMAND": command}
    exports = " ".join(shlex.quote(f"{name}={value}") for name, value in every.items())
    shell = "if command -v bash >/dev/null; then set -- bash; else set -- sh; fi"
    place, exchange = shlex.quote(workdir), mounts.EXCHANGE
    run = f'export {exports}; {shell}; cd -- {place} || cd /; unset OLDPWD; exec "$1" -c {_RUN}'
    source = f"{exchange}/in" if has_input else "/dev/null"
    return f"({run}) <{source} >{exchange}/out 2>{exchange}/err"
