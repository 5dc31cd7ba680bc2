"""Keeps what a copy needs to start a sandbox's background processes again.

A *turn* is a command during which a background process started or ran, with the files as they were
before the command. A copy runs only the turns again, so other commands need not be repeatable.
"""

import time
from collections.abc import Container

import msgspec
from xxhash import xxh3_128_digest

from envshard.errors import SandboxError
from envshard.formats import blobs
from envshard.sandbox.inside.messages import Finished
from envshard.sandbox.runtime import Background
from envshard.sandbox.spec import Command, Gap, Network, Processes, Turn
from envshard.sandbox.tree import Saved, Tree

_MOST_TURNS = 1000


class History:
    def __init__(self, tree: Tree) -> None:
        self._tree = tree
        self._turns: list[Turn] = []
        self._digests: set[bytes] = set()  # The blobs of the turns' files.
        self._unsent: dict[bytes, bytes] = {}
        self._sent: set[bytes] = set()
        # The files as of the last save. None once a command or an upload may have changed them.
        self._files: Saved | None = None
        self._why_not: str | None = None
        self._sizes: dict[bytes, int] = {}
        self._ended_at = time.monotonic()

    def before(self, names: list[str]) -> tuple[Saved | None, Gap]:
        """Call before a command, with the names of the processes that run."""
        files = self._files
        try:
            if names or files is None:
                room = blobs.MAX_FRESH_BYTES - sum(map(len, self._unsent.values()))
                files = self._save_files(self._sent.union(self._unsent), room)
        except SandboxError:
            files = None
        self._files = None
        return files, self._gap(names)

    def after(
        self, files: Saved | None, gap: Gap, command: Command, network: Network, done: Finished
    ) -> None:
        if not done.has_background:
            self.clear()
        elif not done.background_ran or (command.is_probe and done.exit_code):
            return
        elif files is None or len(self._turns) >= _MOST_TURNS:
            self.spoil("too many files or commands have gone into it")
        elif not self._why_not:
            turn = Turn(files.root, gap, command, network, done.pid, outcome(command, done))
            self._turns.append(turn)
            self._digests |= files.digests
            self._unsent |= files.fresh
        self._ended_at, self._sizes = time.monotonic(), {}

    def will_change(self) -> None:
        self._files = None

    def clear(self) -> None:
        self._turns, self._digests, self._unsent, self._why_not = [], set(), {}, None

    def spoil(self, why: str) -> None:
        """Refuses saves, for this reason, until all background processes have ended."""
        self.clear()
        self._files, self._why_not = None, why

    def adopt(self, processes: Processes | None, digests: set[bytes]) -> None:
        """Takes over the history of the sandbox that this one is a copy of."""
        turns, gap = (processes.turns, processes.gap) if processes else ([], Gap(0, [], {}))
        self._turns, self._digests, self._sent = [*turns], digests if turns else set(), digests
        self._ended_at, self._sizes = time.monotonic() - gap.seconds, gap.sizes

    def save(
        self, running: Background, known: Container[bytes], most_bytes: int
    ) -> tuple[Processes | None, Saved]:
        if not running.names:
            self.clear()
        unsent = {digest: blob for digest, blob in self._unsent.items() if digest not in known}
        is_whole = self._turns and all(d in known or d in unsent for d in self._digests)
        if running.names and not is_whole:
            name = next(iter(running.tops.values()), running.names[0])
            why = self._why_not or "a process cannot be saved"
            raise SandboxError(
                f"its sandbox runs {name!r} in the background, and {why}; end it first"
            )
        saved = self._save_files(known, most_bytes - sum(map(len, unsent.values())))
        self._files, self._unsent = saved._replace(fresh={}), {}
        self._sent = saved.digests | self._digests if self._digests else saved.digests
        if not running.names:
            return None, saved
        root, blob = blobs.encode([*(turn.files for turn in self._turns), saved.root], b"")
        whole = Saved(root, self._sent | {root}, unsent | saved.fresh | {root: blob})
        return Processes([*self._turns], running.tops, self._gap(running.names)), whole

    def _save_files(self, known: Container[bytes], most_bytes: int) -> Saved:
        saved = self._tree.save(known, most_bytes)
        if self._files and self._turns:  # No command has run since the last save.
            self._sizes = self._sizes | self._tree.written
        return saved

    def _gap(self, names: list[str]) -> Gap:
        return Gap(time.monotonic() - self._ended_at, names, self._sizes)


def outcome(command: Command, done: Finished) -> bytes:
    """A hash that a replay must match. Entrypoints' and probes' output is unseen, so left out."""
    is_seen = not (command.is_entrypoint or command.is_probe)
    said = (done.stdout, done.stderr) if is_seen else ()
    return xxh3_128_digest(msgspec.msgpack.encode([done.exit_code, done.exceeded, *said]))
