"""Puts a sandbox's image, runtime, proxy and files together, and saves and restores them."""

import os
import posixpath
import secrets
import threading
import time
from collections.abc import Container, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress

from msgspec.structs import replace

from envshard.env_settings import count_bytes
from envshard.errors import LoseEpisode, SandboxError, UsageError
from envshard.formats import blobs
from envshard.sandbox import git_index, history, site, tree
from envshard.sandbox.images import cache
from envshard.sandbox.images.config import Config, Health
from envshard.sandbox.inside.messages import IDLE, Finished, Layout, Order
from envshard.sandbox.network import proxy
from envshard.sandbox.runtime import Files, Runtime
from envshard.sandbox.runtimes import fork_server, root
from envshard.sandbox.runtimes.gvisor import Gvisor
from envshard.sandbox.runtimes.jail import Jail
from envshard.sandbox.spec import Command, Gap, Network, Processes, Spec

_ENTRYPOINT_SECONDS = 5  # After this the agent begins anyway. Harbor does not wait at all.
_PROBE_SECONDS = 0.25
_LONGEST_CATCH_UP = 10


class Machine:
    """Separate from `Sandbox`, so that a finalizer can close it once the `Sandbox` is collected."""

    def __init__(self, spec: Spec) -> None:
        self.spec, self.lock, self._pid = spec, threading.RLock(), os.getpid()
        self.config = Config(workdir=root.WORKSPACE)
        self.proxy: proxy.Proxy | None = None
        self._folder = site.current.folder / secrets.token_hex(8)
        self._opened = ExitStack()
        self._runtime: Runtime | None = None
        self._has_background = False

    @property
    def runtime(self) -> Runtime:
        if self.spec.is_closed or self._runtime is None:
            raise UsageError("the sandbox is closed")
        return self._runtime

    def start(self, top: bytes = b"", stored: Mapping[bytes, bytes] = {}) -> None:
        """For a copy, `top` is the digest of the root blob, and `stored` has all the blobs."""
        spec, layers, is_gvisor = self.spec, [], site.current.runtime == "gvisor"
        live, spec.live = spec.live, None
        if spec.background if is_gvisor else live:
            raise SandboxError(
                "its sandbox's running processes were saved with another sandbox_runtime than "
                f"this shard's, {site.current.runtime!r}"
            )
        if spec.image:
            if spec.has_owners and not is_gvisor:
                fork_server.require_range("an image")
            spec.digest = spec.digest or cache.pin(spec.image)
            image = cache.use(spec.image, spec.digest)
            self._opened.callback(image.release)
            layers, self.config = image.layers, image.config
        spec.workdir = posixpath.normpath(posixpath.join(self.config.workdir or "/", spec.workdir))
        layers.append(root.top_layer(bool(spec.image), bool(spec.network)))
        lower = [*map(str, layers)]
        shown = [] if spec.image else [*map(str, root.shown())]
        hidden = [] if spec.image else [*map(str, root.hidden())]
        sizes = count_bytes("memory", spec.memory), count_bytes("disk", spec.disk), spec.processes
        layout = Layout(str(self._folder), lower, shown, hidden, *sizes)
        if is_gvisor:
            owners = image.lacking_owners() if spec.image else {}
            self._runtime = Gvisor(layout, owners, (live, top, stored) if live else None)
        else:
            self._runtime = Jail(fork_server.current(), layout)
        self._opened.callback(self._runtime.close)
        self._tree = tree.Tree(self._runtime)
        self.history = history.History(self._tree)
        self.set_network(spec.network)
        if top and not live:
            self._load(top, stored)

    def run_entrypoint(self) -> None:
        if words := self.config.entrypoint:
            command = Command([*words, *IDLE], self.config.user, _ENTRYPOINT_SECONDS)
            done = self.run(replace(command, is_merged=True, is_entrypoint=True))
            if done.exit_code or done.exceeded:
                said = done.stdout.decode(errors="replace")[-500:]
                raise ValueError(f"the entrypoint {words} of {self.spec.image!r} failed: {said!r}")
        if self.config.health:
            self.await_health(self.config.health)

    def await_health(self, health: Health) -> None:
        """Waits as long as Docker would, but runs the check more often."""
        probe = Command(health.command, self.config.user, health.timeout, is_merged=True)
        probe.is_probe = True
        deadline = time.monotonic() + health.start_period + health.retries * health.interval
        while (done := self.run(probe)).exit_code:
            if time.monotonic() > deadline:
                said = done.stdout.decode(errors="replace")[-500:]
                raise SandboxError(f"the health check {health.command!r} never passed: {said!r}")
            self._rest()

    def set_network(self, network: Network) -> None:
        self.spec.network = network
        if network and not self.proxy:
            self.proxy = proxy.Proxy(self.runtime, site.current.hosts)
            self._opened.callback(self.proxy.close)
        if self.proxy:
            self.proxy.wanted = network

    def order(self, command: Command, pid: int = 0) -> Order:
        spec = self.spec
        variables = {"PATH": root.search_path(bool(spec.image))}
        variables |= self.config.variables if spec.image else {"LANG": "C.UTF-8"}
        variables |= (proxy.VARIABLES if spec.network else {}) | spec.env
        workdir = (self.config.workdir or "/") if command.is_entrypoint else spec.workdir
        rest = command.timeout, command.most_bytes, command.is_merged, command.is_entrypoint
        return Order(command.text, variables, workdir, command.user, *rest, pid)

    def run(self, command: Command) -> Finished:
        with self.lock:
            runtime = self.runtime
            is_noted = site.current.replays and not isinstance(runtime, Gvisor)
            if is_noted:
                found = self.history.before(
                    runtime.background().names if self._has_background else []
                )
            done = runtime.run(self.order(command))
            self._has_background = done.has_background
            if is_noted:
                self.history.after(*found, command, self.spec.network, done)
        check_disk(done.met_a_full_disk)
        return done

    @contextmanager
    def writing(self) -> Iterator[Files]:
        with self.lock:
            self.runtime.before_writing()
            self.history.will_change()
            try:
                yield self.runtime.files
            finally:
                exceeded, was_full = self.runtime.after_writing()
                check_disk(was_full and not exceeded)
            if exceeded:
                raise OSError(f"it passes the {exceeded} limit")

    def keep(self, data: bytes) -> None:
        """Stores data that goes with every copy, and counts towards no limit."""
        with self.writing():
            self.runtime.keep(tree.KEPT, data)

    def kept(self) -> bytes | None:
        with self.lock, suppress(FileNotFoundError), self.runtime.open_changed(tree.KEPT) as file:
            return file.read()
        return None

    def end_processes(self) -> None:
        with self.lock:
            self.runtime.end([])
            self.history.clear()

    def interrupt(self) -> None:
        if self._runtime and not self.spec.is_closed:
            self._runtime.interrupt()

    def save(self, known: Container[bytes], most_bytes: int) -> tuple[Spec, tree.Saved]:
        with self.lock:
            if self.spec.is_closed:
                return self.spec, tree.Saved(b"", set(), {})
            if isinstance(self.runtime, Gvisor):
                return self._save_on_gvisor(self.runtime, known, most_bytes)
            background, saved = self.history.save(self.runtime.background(), known, most_bytes)
            return replace(self.spec, background=background), saved

    def close(self) -> None:
        if os.getpid() != self._pid:
            return
        if not self.lock.acquire(blocking=False):
            self.interrupt()
            self.lock.acquire()
        try:
            self.spec.is_closed = True
            self._opened.close()
        finally:
            self.lock.release()

    def _save_on_gvisor(
        self, runtime: Gvisor, known: Container[bytes], most_bytes: int
    ) -> tuple[Spec, tree.Saved]:
        """Saves the files alone if nothing runs and they fit `most_bytes`, or else the memory."""
        with suppress(SandboxError):
            if not runtime.background().names:
                saved = self._tree.save(known, most_bytes)
                runtime.pages.learn(self._tree.chunks(), saved.fresh)
                return replace(self.spec), saved
        live, saved = runtime.save(known, most_bytes)
        return replace(self.spec, live=live), saved

    def _load(self, top: bytes, stored: Mapping[bytes, bytes]) -> None:
        background, self.spec.background = self.spec.background, None
        try:
            if background:
                top = blobs.decode(stored[top]).children[-1]
                self._start_again(background, stored)
            if kept := self._put_back(top, stored).get(tree.KEPT):
                self.keep(tree.contents_of(kept, stored))
        except OSError as error:
            raise SandboxError(f"its sandbox's files cannot be put back: {error}") from None
        if isinstance(self.runtime, Gvisor):
            entries = tree.read_entries(top, stored).values()
            self.runtime.pages.learn(tree.chunks_of(entries), stored)
        turns = background.turns if background else []
        roots = [turn.files for turn in turns] or [top]
        self.history.adopt(background, _reached_from(roots, stored))

    def _put_back(self, top: bytes, stored: Mapping[bytes, bytes]) -> tree.Entries:
        self._tree.make_equal(entries := tree.read_entries(top, stored), stored)
        git_index.mend(self.runtime.files, entries, stored)
        return entries

    def _start_again(self, background: Processes, stored: Mapping[bytes, bytes]) -> None:
        runtime, network = self.runtime, self.spec.network
        for turn in background.turns:
            self._catch_up(turn.gap)
            self._put_back(turn.files, stored)
            self.set_network(turn.network)
            command, deadline = turn.command, time.monotonic() + 60 + turn.gap.seconds
            order = self.order(command, turn.pid)
            while history.outcome(command, done := runtime.run(order)) != turn.outcome:
                if not command.is_probe or time.monotonic() > deadline:
                    raise SandboxError(
                        f"to start its sandbox's background processes, {command.text!r:.200} was "
                        f"run again, and gave another result: {done.stdout + done.stderr!r:.300}"
                    )
                self._rest()
        self.set_network(network)
        self._catch_up(background.gap)
        if missing := background.tops.keys() - runtime.background().tops.keys():
            name = background.tops[missing.pop()]
            raise SandboxError(f"its sandbox's {name!r} did not start as before")
        runtime.end([*background.tops])
        self._has_background = True

    def _catch_up(self, gap: Gap) -> None:
        """Waits for the background processes to get as far as they had in the original.

        Their files may never reach the same sizes, so the wait also ends after the original's time.
        """
        deadline, paths = time.monotonic() + gap.seconds, [*gap.sizes]
        while paths and time.monotonic() < deadline:
            sizes = (each.size if each else 0 for each in self.runtime.files.stat(paths))
            if all(size >= gap.sizes[path] for path, size in zip(paths, sizes, strict=True)):
                break
            self._rest(0.02)
        self.runtime.catch_up(gap.names, min(1 + gap.seconds, _LONGEST_CATCH_UP))

    def _rest(self, seconds: float = _PROBE_SECONDS) -> None:
        site.current.extend_deadline()
        time.sleep(seconds)


def check_disk(has_failed_a_write: bool) -> None:
    if has_failed_a_write:
        raise LoseEpisode(
            "its shard's disk was full, so a write of its sandbox may have failed", "shard"
        )


def _reached_from(roots: list[bytes], stored: Mapping[bytes, bytes]) -> set[bytes]:
    lists = {each for top in roots for each in blobs.decode(stored[top]).children}
    return {*roots, *lists, *(each for top in lists for each in blobs.decode(stored[top]).children)}
