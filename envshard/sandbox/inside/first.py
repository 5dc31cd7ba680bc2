"""A sandbox's first process. It runs the commands, and no command can end it or look into it."""

import os
import select
import signal
import socket
import time
from collections.abc import Callable
from typing import Any

from envshard import procfs
from envshard.sandbox.inside import files, launch, messages, namespaces, process_tree
from envshard.sandbox.inside.limits import Disk, Limits
from envshard.sandbox.inside.listing import Listing
from envshard.sandbox.inside.messages import IDLE, Exceeded, Finished, Layout, Order, WithFds
from envshard.sandbox.inside.outputs import Output

_LOOK_SECONDS = 0.02
_REST = 20  # The pause between two polls of the limits, as a multiple of the last poll's time.
_PARTING_SECONDS = 0.05  # For a helper that ends just after its command, as `tee` in `>(tee)` does.
_MAX_LINGERING, _GAP = 64, 100
_IDLE_LINES = "\0".join([*IDLE, ""]).encode(), b"sleep\0infinity\0"


class First:
    """Requests come on `main`, or on `aside` if they must be answered while a command runs."""

    def __init__(self, main: socket.socket, aside: socket.socket) -> None:
        self._main, self._aside = main, aside
        self._outputs: dict[int, Output] = {}  # A server would die if its output were closed.
        self._look_at, self._notice, self._has_work = 0.0, b"", False
        self._exceeded: Exceeded | None = None
        self._woken, waker = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.set_wakeup_fd(waker, warn_on_full_buffer=False)

    def serve(self) -> None:
        while True:
            if self._wait(float("inf"), is_idle=True):
                self._answer(self._main)
            if self._exceeded:
                said = f"[the background processes passed the {self._exceeded} limit]\n"
                self._notice, self._exceeded = said.encode(), None

    def start(self, fields: tuple[Any, ...]) -> WithFds:
        """Returns the mount namespace and the tests' user namespace, which file jobs enter."""
        self._layout = layout = Layout(*fields)
        self._namespaces, self._processes, disk = self._build(layout)
        self._listing = Listing(tops := self._namespaces.tops)
        self._limits = Limits(layout, self._listing, self._processes, tops[b"shm"], disk)
        return WithFds(None, [os.dup(self._namespaces.mounts), os.dup(self._namespaces.tests)])

    def run(self, fields: tuple[Any, ...], *of_tests: int) -> tuple[Any, ...]:
        order, limits, processes = Order(*fields), self._limits, self._processes
        if limits.is_spent:
            return tuple(Finished(-signal.SIGKILL.value, exceeded="disk"))
        earlier, activity = set(processes.tops()), processes.activity()
        limits.begin()
        outputs = [Output(order.most_bytes) for _ in range(1 if order.is_merged else 2)]
        self._outputs |= {each.fileno: each for each in outputs}
        ends = [each.other_end for each in outputs]
        try:
            if not (pid := processes.fork(order.pid, _GAP if earlier else 1)):
                most = self._layout.processes
                launch.become(order, self._namespaces, ends, most, [*of_tests], bool(earlier))
        finally:
            for fd in ends:
                os.close(fd)
        self._has_work, self._look_at = True, time.monotonic() + _LOOK_SECONDS
        code, is_late = self._follow(order, pid)
        if is_late or of_tests:
            self.end([*earlier])
        self._until(lambda: processes.tops().keys() <= earlier, _PARTING_SECONDS)
        exceeded = self._exceeded or limits.enforce() or ("timeout" if is_late else None)
        said = self._take(outputs)
        self._has_work = has_background = processes.reap()
        background_ran = has_background and (activity is None or activity != processes.activity())
        disk_was_full = exceeded != "disk" and limits.met_a_full_disk() and self._wrote(code, said)
        said[-1], self._notice, self._exceeded = self._notice + said[-1], b"", None
        stdout, stderr = [*said, b""][:2]
        truncated = any(each.left_out for each in outputs)
        rest = exceeded, pid, has_background, background_ran, disk_was_full
        return code, stdout, stderr, truncated, *rest

    def before_writing(self) -> None:
        self._limits.begin()

    def after_writing(self, is_own: bool) -> tuple[Exceeded | None, bool]:
        """`is_own` marks the writes of a restore, which are allowed whatever their size."""
        if is_own:
            self._listing.refresh(is_still=not self._processes.reap())
            self._limits.allow_what_is_there()
        return self._limits.enforce(), self._limits.met_a_full_disk()

    def changes(self) -> list[tuple[Any, ...]]:
        if self._listing.is_stale:
            self._exceeded = self._limits.enforce()
        # A file that is mapped shared and writable can change without a change to its times.
        return self._listing.take_changes(
            process_tree.mapped_files(self._processes.running(), b" rw-s ")
        )

    def keep(self, path: bytes, data: bytes) -> None:
        top, _, name = path.partition(b"/")
        with open(f"{self._namespaces.tops[top]}/{os.fsdecode(name)}", "wb") as file:
            file.write(data)

    def background(self) -> tuple[dict[int, str], list[str]]:
        """The names of this process's children by pid, and the names of all processes."""
        names = {each.pid: each.name for each in self._processes.running()}
        tops = {inner: names[pid] for inner, pid in self._processes.tops().items() if pid in names}
        return tops, sorted(names.values())

    def catch_up(self, names: list[str], seconds: float) -> None:
        """In a replay: waits until the processes have got as far as they once had."""

        def is_there() -> bool:
            return self.background()[1] == names and self._processes.activity() is not None

        self._until(is_there, seconds)

    def open(self, path: bytes) -> WithFds:
        return WithFds(None, [self._listing.open(path)])

    def end(self, spared: list[int]) -> None:
        if spared:
            self._processes.kill_all_but(set(spared))
            self._until(lambda: self._processes.tops().keys() <= set(spared), 10)
        else:
            self._processes.kill_all()

    def close(self) -> None:
        self._processes.kill_all()
        raise EOFError

    def listen(self, port: int) -> WithFds:
        listener = socket.socket()
        listener.bind(("127.0.0.1", port))
        listener.listen(128)
        return WithFds(None, [listener.detach()])

    def address_of(self, host: str) -> str:
        """The host's address in the sandbox's /etc/hosts, or else the host itself."""
        lines = files.read_lines(f"{self._namespaces.root}/etc/hosts")
        rows = (line.partition("#")[0].lower().split() for line in lines)
        return next((row[0] for row in rows if host in row[1:]), host)

    def new_socket(self, address: str) -> WithFds:
        kind = socket.AF_INET6 if ":" in address else socket.AF_INET
        return WithFds(None, [socket.socket(kind).detach()])

    def _build(
        self, layout: Layout
    ) -> tuple[namespaces.Namespaces, process_tree.ProcessTree, Disk | None]:
        namespaces.prepare(layout)
        disk = Disk(layout.folder)
        return namespaces.build(layout), process_tree.ProcessTree(), disk

    def _answer(self, sock: socket.socket) -> None:
        (name, *arguments), fds = messages.receive(sock)
        messages.answer(sock, getattr(self, name), *arguments, *fds)
        for fd in fds:
            os.close(fd)

    def _wrote(self, code: int, said: list[bytes]) -> bool:
        """Whether the command wrote, or may have failed to."""
        return bool(code) or self._listing.has_changed() or b"No space left" in b"".join(said)

    def _follow(self, order: Order, pid: int) -> tuple[int, bool]:
        """Waits for the command. Returns its exit code, and whether its time ran out."""
        deadline = time.monotonic() + (order.timeout or float("inf"))
        while (code := self._processes.codes[pid]) is None:
            if order.is_entrypoint and (self._has_gone_idle(pid) or time.monotonic() >= deadline):
                return 0, False
            if time.monotonic() >= deadline:
                return -signal.SIGKILL.value, True
            self._wait(deadline)
        return code, False

    def _has_gone_idle(self, pid: int) -> bool:
        """Whether the entrypoint has reached the `IDLE` command.

        If the entrypoint's own process has become `IDLE`, it is killed, so a snapshot needs only
        files.
        """
        running = self._processes.running()
        lines = {each.pid: procfs.read(f"{each.pid}/cmdline") for each in running}
        idle = {number for number, line in lines.items() if line in _IDLE_LINES}
        if _IDLE_LINES[-1] not in lines.values():
            return False
        if self._processes.tops().get(pid) in idle:
            self._processes.send(idle, signal.SIGKILL)
        return True

    def _until(self, is_done: Callable[[], bool], seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while not is_done() and (now := time.monotonic()) < deadline:
            self._wait(min(deadline, now + 0.005))

    def _wait(self, until: float, is_idle: bool = False) -> bool:
        """Waits for events and handles them. Returns whether a request is ready on `main`."""
        events = select.poll()
        for fd in (self._woken, self._aside.fileno(), *self._outputs):
            events.register(fd, select.POLLIN)
        events.register(self._main, select.POLLIN if is_idle else 0)
        left = min(until, self._look_at if self._has_work else until) - time.monotonic()
        ready = dict(events.poll(None if left == float("inf") else 1000 * min(max(0, left), 60)))
        if self._main.fileno() in ready and not is_idle:
            raise EOFError
        if self._woken in ready:
            os.read(self._woken, 4096)
            self._processes.reap()
        if self._aside.fileno() in ready:
            self._answer(self._aside)
        for fd in ready.keys() & self._outputs.keys():
            if not self._outputs[fd].read():
                self._outputs.pop(fd).close()
        if self._has_work and (began := time.monotonic()) >= self._look_at:
            self._exceeded = self._exceeded or self._limits.enforce()
            self._has_work, now = self._processes.reap(), time.monotonic()
            pause = min(1.0, max(_LOOK_SECONDS, _REST * (now - began)))
            self._look_at = now + pause * (3 if is_idle else 1)
        return self._main.fileno() in ready

    def _take(self, outputs: list[Output]) -> list[bytes]:
        for each in outputs:
            is_open = self._outputs.get(each.fileno) is each
            if is_open and not (each.read_the_rest() and len(self._outputs) <= _MAX_LINGERING):
                self._outputs.pop(each.fileno).close()
        return [each.take() for each in outputs]
