"""One run of bubblewrap. Its first process is a shell that starts each command it is sent.

No command can kill that shell, and killing it from outside ends all of them at once. The files
outlive it, so a sandbox that must be cleared just gets another jail.
"""

import os
import re
import secrets
import select
import signal
import subprocess
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from pathlib import Path

from envshard import processes
from envshard.errors import SandboxError
from envshard.sandbox import mounts

_START_SECONDS = 60
_SPARE_PROCESSES = 16  # Beyond the limit, so that a look finds it passed.
_NICENESS = 10
_HINTS = {
    "Unknown option": "install bubblewrap 0.11 or later",
    "overlay": "it needs Linux 5.11, and a TMPDIR that is not itself on an overlay or on NFS",
    "": "allow user namespaces and mounts, as docs/sandboxes.md says for Ubuntu, Docker and pods",
}

_has_own_proc = True  # Until that has been refused.


class NoShell(SandboxError):
    """The image has none, or a command has removed it."""


class JailProcess(subprocess.Popen[bytes]):
    """No snapshot needs to hold it, unlike another child of an env."""


class Jail:
    def __init__(
        self, folder: Path, layers: Sequence[Path], most_processes: int, largest_file: int
    ) -> None:
        global _has_own_proc
        self._mark, self._heard = secrets.token_hex(8), b""
        count = most_processes + _SPARE_PROCESSES
        # dash and bash name the limit on processes differently.
        setup = (
            f"ulimit -c 0; ulimit -f {largest_file // 512}; ulimit -u {count} || ulimit -p {count}"
        )
        setup = f"exec 2>/dev/null; umask 022; {setup}"
        while True:
            had_own_proc = _has_own_proc
            self._start(mounts.command(folder, layers, had_own_proc))
            self.send(setup)
            if self._await_start():
                break
            complaint = self._heard.decode(errors="replace").strip()
            self.end()
            self._heard = b""
            if not (had_own_proc and re.search("proc|max_user_namespaces", complaint)):
                raise _explain(complaint)
            _has_own_proc = False
        self.pid = processes.running(processes.descendants(self._process.pid))[-1].pid
        with suppress(OSError):  # Commands give way to their shard, for the CPU and for memory.
            os.setpriority(os.PRIO_PROCESS, self.pid, _NICENESS)
            Path(f"/proc/{self.pid}/oom_score_adj").write_text("1000")

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    def send(self, script: str) -> None:
        """`status` tells when it has run."""
        with suppress(BrokenPipeError):
            self._input.write(os.fsencode(f"{script}\necho {self._mark} $?\n"))
            self._input.flush()

    def status(self) -> int | None:
        """Call when `fileno` is ready. Raises EOFError if the jail has ended."""
        if not (more := os.read(self.fileno, 4096)):
            raise EOFError
        self._heard = self._heard[-4096:] + more
        if not (found := re.search(rf"{self._mark} (\d+)\n".encode(), self._heard)):
            return None
        self._heard = b""
        return int(found[1])

    def kill(self) -> None:
        """Safe from any thread."""
        if self.is_alive:
            with suppress(ProcessLookupError):
                os.kill(self.pid, signal.SIGKILL)

    def end(self) -> None:
        """Returns once all its processes are gone."""
        self.kill()
        with suppress(BrokenPipeError), self._process:
            pass

    def _start(self, command: list[str]) -> None:
        def start() -> JailProcess:
            pipe = subprocess.PIPE
            return JailProcess(
                command,
                stdin=pipe,
                stdout=pipe,
                stderr=subprocess.STDOUT,
                env={},
                cwd="/",
                start_new_session=True,
            )

        self._process = _parent_thread(os.getpid()).submit(start).result()
        assert self._process.stdin is not None and self._process.stdout is not None
        self._input, self.fileno = self._process.stdin, self._process.stdout.fileno()
        self.pid = self._process.pid

    def _await_start(self) -> bool:
        events = select.poll()
        events.register(self.fileno, select.POLLIN)
        with suppress(EOFError):
            while events.poll(1000 * _START_SECONDS):
                if self.status() is not None:
                    return True
        return False


@cache
def _parent_thread(pid: int) -> ThreadPoolExecutor:
    """A jail dies with the thread that started it, so that must last as long as the process."""
    return ThreadPoolExecutor(1, f"envshard-sandboxes-{pid}")


def _explain(complaint: str) -> SandboxError:
    if "execvp" in complaint or "/bin/sh: error while loading" in complaint:
        return NoShell("/bin/sh: not found")
    hint = next(hint for sign, hint in _HINTS.items() if sign in complaint)
    return SandboxError(f"this machine cannot make a sandbox ({complaint[-400:]}); {hint}")
