"""The `Runtime` that has a kernel of its own, and so can be saved with its processes."""

import json
import os
import signal
import sys
from collections.abc import Container, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from envshard import syscalls
from envshard.errors import SandboxError
from envshard.sandbox.inside.messages import GUEST_CODE, GUEST_FOLDER, GUEST_IMAGE, Layout, Owners
from envshard.sandbox.runtime import Listener
from envshard.sandbox.runtimes import fork_server, platform, root
from envshard.sandbox.runtimes.jail import Jail
from envshard.sandbox.runtimes.line import Line
from envshard.sandbox.runtimes.pages import Pages
from envshard.sandbox.runtimes.platform import Live
from envshard.sandbox.tree import Saved

# The capabilities of the guest's own processes. Commands get only a container's.
_CAPABILITIES = """CHOWN DAC_OVERRIDE FOWNER FSETID KILL SETGID SETUID SETPCAP NET_BIND_SERVICE
SYS_CHROOT MKNOD AUDIT_WRITE SETFCAP LEASE SYS_ADMIN SYS_PTRACE"""
_LISTENER = 4  # The index of the proxy's listener in `Jail.fds`.


class Gvisor(Jail):
    def __init__(
        self,
        layout: Layout,
        owners: Owners,
        copied: tuple[Live, bytes, Mapping[bytes, bytes]] | None,
    ) -> None:
        """`owners` are those that the image's files lack. `copied` is what `save` gave a copy."""
        self._runsc, self._folder = platform.find_runsc(), Path(layout.folder)
        self.pages, self._opened = Pages(), ExitStack()
        self._saved, self._is_frozen = self._folder / "saved", False
        inner = layout._replace(folder=GUEST_FOLDER, layers=[GUEST_IMAGE], hidden=[])
        if copied:
            platform.check(copied[0])
        try:
            self._make_bundle()
            if copied:
                self.pages.write(self._saved, *copied[1:])
            self._line = self._boot(layout, is_restored=bool(copied))
            self._greet(fds := copied[0].fds if copied else [])
            if owners and not copied:
                self._line.call("give_owners", owners)
            super().__init__(self._line, inner, fds)
            if copied:
                self._ask("thaw")
                self._ask("count_all_as_changed")
        except BaseException:
            self.close()
            raise

    def save(self, known: Container[bytes], most_bytes: int) -> tuple[Live, Saved]:
        """Saves the sandbox's memory, which includes its files."""
        try:
            # Hold the lock, so that a copy cannot get the answer to a request of this proxy.
            with self._aside_lock, self._frozen() as mapped, self._line.held():
                self._checkpoint()
            saved = self.pages.save(self._saved, known, most_bytes)
        except OSError as error:
            raise SandboxError(f"gVisor cannot save its sandbox's processes: {error}") from None
        finally:
            self._remove_saved()
        return platform.describe(mapped, [*self.fds]), saved

    def listen(self, port: int) -> Listener:
        """A copy reuses the listener that was saved with it."""
        if len(self.fds) == _LISTENER:
            self.fds += self._ask("listen", port).fds
        return self._line.listener(self.fds[_LISTENER])

    def interrupt(self) -> None:
        """Does nothing during a checkpoint, which is quick. The first process could not answer."""
        if not self._is_frozen:
            super().interrupt()

    def close(self) -> None:
        self._opened.close()

    def _make_bundle(self) -> None:
        fork_server.make_own(self._folder.parent)
        for name in ("saved", *(f"points{at}" for at in (GUEST_CODE, GUEST_FOLDER, GUEST_IMAGE))):
            (self._folder / name).mkdir(parents=True)
        program = f"{GUEST_CODE}/sandbox/runtimes/start.py"
        powers = [f"CAP_{name}" for name in _CAPABILITIES.split()]
        process = {
            "user": {"uid": 0, "gid": 0},
            "cwd": "/",
            "args": [os.path.realpath(sys.executable), "-I", "-S", program, "guest"],
            "env": [f"LD_LIBRARY_PATH={sys.base_prefix}/lib"],
            "capabilities": dict.fromkeys(["bounding", "effective", "permitted"], powers),
        }
        kinds = "pid", "network", "ipc", "uts", "mount"
        config = {
            "ociVersion": "1.0.0",
            "hostname": "sandbox",
            "root": {"path": "guest/root", "readonly": True},
            "process": process,
            "linux": {"namespaces": [{"type": kind} for kind in kinds]},
        }
        (self._folder / "config.json").write_text(json.dumps(config))

    def _boot(self, layout: Layout, is_restored: bool) -> Line:
        for path in (self._folder, *self._folder.rglob("*")):  # For runsc, which is another user.
            path.chmod(0o777 if path == self._saved else 0o755)
        layers = root.top_layer(has_image=False, has_network=False), self._folder / "points"
        paths = [*map(str, layers)], [*map(str, root.shown())]
        own = Layout(f"{layout.folder}/guest", *paths, [], 0, 0, 0)
        layouts = [tuple(own), tuple(layout._replace(folder=f"{layout.folder}/image"))]
        (stdin, requests), (answers, stdout) = os.pipe(), os.pipe()
        line, self._fork_server = Line(requests, answers), fork_server.current("gvisor")
        try:
            job = "runsc", layout.folder, self._runsc, layouts, is_restored
            *self._namespaces, process = fds = self._fork_server.do(job, [stdin, stdout]).fds
        except OSError as error:
            raise fork_server.explain(error) from None
        finally:
            os.close(stdin)
            os.close(stdout)
        for fd in fds:
            self._opened.callback(os.close, fd)
        self._opened.callback(line.await_end)
        self._opened.callback(_kill, process)
        return line

    def _greet(self, kept: list[int]) -> None:
        with open(self._folder / "log", errors="replace") as log:
            try:
                self._line.call("keep_only", kept)
            except SandboxError:
                said = log.read(500).strip()
                raise SandboxError(f"gVisor cannot start its sandbox: {said}") from None
        self._remove_saved()

    @contextmanager
    def _frozen(self) -> Iterator[set[bytes]]:
        """Yields the files that its processes have mapped."""
        self._is_frozen = True
        try:
            yield self._ask("freeze").value
        finally:
            self._ask("thaw")
            self._is_frozen = False

    def _checkpoint(self) -> None:
        answers = self._fork_server.start(("checkpoint", self._runsc), self._namespaces)
        try:
            self._fork_server.result(answers)
        except KeyboardInterrupt:  # The next checkpoint must not overlap this one.
            with suppress(OSError, SandboxError):
                self._fork_server.result(answers)
            raise
        finally:
            os.close(answers)

    def _remove_saved(self) -> None:
        for path in self._saved.glob("*"):
            path.unlink()


def _kill(process: int) -> None:
    with suppress(ProcessLookupError):
        syscalls.pidfd_send_signal(process, signal.SIGKILL)
