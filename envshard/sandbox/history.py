"""Keeps what a copy needs to start a sandbox's background processes again.

Those are the commands that such a process took part in, each with the files that it found. Any
other command need not be run again, and may print what it likes.
"""

import time
from collections.abc import Container

import msgspec
from xxhash import xxh3_128_digest

from envshard.errors import SandboxError
from envshard.formats import blobs
from envshard.sandbox.inside.messages import Finished
from envshard.sandbox.runtime import Background
from envshard.sandbox.spec import Command, Network, Processes, Turn
from envshard.sandbox.tree import Saved, Tree

_MOST_TURNS = 1000


class History:
    def __init__(self, tree: Tree) -> None:
        self._tree = tree
        self._turns: list[Turn] = []
        self._digests: set[bytes] = set()  # Of the turns' files.
        self._unsent: dict[bytes, bytes] = {}
        self._sent: set[bytes] = set()
        self._files: Saved | None = None  # As they are now, if that is known.
        self._gap: str | None = None
        self._ended_at = time.monotonic()

    def before(self) -> Saved | None:
        """Call before a command."""
        files, self._files = self._files, None
        try:
            room = blobs.MAX_FRESH_BYTES - sum(map(len, self._unsent.values()))
            return files or self._tree.save(self._sent.union(self._unsent), room)
        except SandboxError:
            return None

    def after(
        self,
        files: Saved | None,
        names: list[str],
        began: float,
        command: Command,
        network: Network,
        done: Finished,
    ) -> None:
        if not done.has_background:
            self.clear()
        elif not done.has_stirred or (command.is_probe and done.exit_code):
            return
        elif files is None or len(self._turns) >= _MOST_TURNS:
            self.spoil("too many files or commands have gone into it")
        elif not self._gap:
            pause = began - self._ended_at
            rest = command, network, done.pid, outcome(command, done)
            self._turns.append(Turn(files.root, names, pause, *rest))
            self._digests |= files.digests
            self._unsent |= files.fresh
        self._ended_at = time.monotonic()

    def will_change(self) -> None:
        self._files = None

    def clear(self) -> None:
        self._turns, self._digests, self._unsent, self._gap = [], set(), {}, None

    def spoil(self, why: str) -> None:
        """Until all its processes have ended."""
        self.clear()
        self._files, self._gap = None, why

    def adopt(self, turns: list[Turn], digests: set[bytes]) -> None:
        """Those of the sandbox that this one is a copy of."""
        self._turns, self._digests, self._sent = [*turns], digests if turns else set(), digests
        self._ended_at = time.monotonic()

    def save(
        self, running: Background, known: Container[bytes], most_bytes: int
    ) -> tuple[Processes | None, Saved]:
        if not running.names:
            self.clear()
        unsent = {digest: blob for digest, blob in self._unsent.items() if digest not in known}
        is_whole = self._turns and all(d in known or d in unsent for d in self._digests)
        if running.names and not is_whole:
            name = next(iter(running.tops.values()), running.names[0])
            why = self._gap or "a process cannot be saved"
            raise SandboxError(
                f"its sandbox runs {name!r} in the background, and {why}; end it first"
            )
        saved = self._tree.save(known, most_bytes - sum(map(len, unsent.values())))
        self._files, self._unsent = saved._replace(fresh={}), {}
        self._sent = saved.digests | self._digests if self._digests else saved.digests
        if not running.names:
            return None, saved
        root, blob = blobs.encode([*(turn.files for turn in self._turns), saved.root], b"")
        pause = time.monotonic() - self._ended_at
        whole = Saved(root, self._sent | {root}, unsent | saved.fresh | {root: blob})
        return Processes([*self._turns], *running, pause), whole


def outcome(command: Command, done: Finished) -> bytes:
    """What a replay must give again. Nobody has seen what an entrypoint or a probe printed."""
    is_seen = not (command.is_entrypoint or command.is_probe)
    said = (done.stdout, done.stderr) if is_seen else ()
    return xxh3_128_digest(msgspec.msgpack.encode([done.exit_code, done.exceeded, *said]))
