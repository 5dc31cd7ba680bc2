"""`Sandbox`: the public class, which checks arguments and leaves the work to a `Machine`."""

import math
import os
import posixpath
import stat
import time
import weakref
from collections.abc import Container, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self, final

from envshard.sandbox import archives, site, tree
from envshard.sandbox.inside.messages import FIXED_TIME, Exceeded, Finished, Item
from envshard.sandbox.machine import Machine
from envshard.sandbox.runtimes import fork_server, root
from envshard.sandbox.spec import Command, as_user, checked
from envshard.sandbox.spec import Spec as Spec  # Pickles of 0.4.0 name `box.Spec`.


@dataclass(frozen=True)
class Result:
    exit_code: int
    stdout: str
    stderr: str
    truncated: bool = False
    exceeded: Exceeded | None = None


@final
class Sandbox:
    """Isolated files, processes and network. A pickle of it holds the files that have changed."""

    def __init__(
        self,
        files: archives.Files | Path | None = None,
        *,
        image: str | None = None,
        workdir: str | None = None,
        env: Mapping[str, str] | None = None,
        network: bool | Sequence[str] = False,
        memory: str | None = None,
        disk: str | None = None,
        processes: int = 256,
        user: str | int | None = None,
        entrypoint: bool = False,
    ) -> None:
        memory, disk = memory or site.current.memory, disk or site.current.disk
        asked = Spec(image, None, workdir or "", env or {}, network, memory, disk, processes)  # type: ignore[arg-type]
        asked.user, asked.has_owners = "" if user is None else as_user(user), True
        given = archives.read_folder(files) if isinstance(files, Path) else files or {}
        with self._starting(asked) as machine:
            if entrypoint and user is None:
                machine.spec.user = machine.config.user
            _check_user(machine.spec.user)
            if given or image or machine.spec.user or self.workdir != root.WORKSPACE:
                self._add(given, "", FIXED_TIME)  # So that all episodes of a task start alike.
            if entrypoint:
                machine.run_entrypoint()

    @property
    def workdir(self) -> str:
        return self._machine.spec.workdir

    def run(
        self,
        command: str,
        timeout: float | None = 60,
        *,
        max_output: int = 2**15,
        user: str | int | None = None,
    ) -> Result:
        """Runs in bash, or else sh. Each command starts in `workdir`, with no input."""
        return run(self, command, timeout, max_output, user)

    def read(self, path: str | os.PathLike[str]) -> bytes:
        with self._machine.lock, _failing_to(f"read {path}"):
            with self._machine.runtime.files.open(self._whole(path))[1] as file:
                data = file.read(archives.MAX_TRANSFER_BYTES + 1)
            archives.check_size(len(data))
        return data

    def write(self, path: str | os.PathLike[str], contents: str | bytes) -> None:
        """Makes any parent folders that are missing."""
        data = contents.encode() if isinstance(contents, str) else bytes(memoryview(contents))
        with _failing_to(f"write {path}"), self._machine.writing() as files:
            files.write(self._whole(path), data, self._machine.spec.user)

    def add(self, files: archives.Files, folder: str = "") -> None:
        """Writes many files at once, as the constructor does."""
        self._add(files, folder, time.time_ns())

    def pack(self, folder: str) -> bytes:
        """What is in the folder, as a tar file."""
        with self._machine.lock, _failing_to(f"read {folder}"):
            return archives.as_tar(self._machine.runtime.files.get(self._whole(folder)))

    def end_processes(self) -> None:
        """Ends all background processes."""
        self._machine.end_processes()

    def interrupt(self) -> None:
        """Call from another thread. Ends the running command and all background processes."""
        self._machine.interrupt()

    def close(self) -> None:
        self._finalizer()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __init_subclass__(cls) -> None:
        raise TypeError("a snapshot would lack a subclass's attributes; hold a Sandbox instead")

    def __reduce__(self) -> tuple[Any, ...]:
        spec, saved = save(self, (), 2**62)
        return restore, (spec, saved.root, saved.fresh)

    @contextmanager
    def _starting(self, spec: Spec, *saved: Any) -> Iterator[Machine]:
        self._machine = machine = Machine(checked(spec))
        self._finalizer = weakref.finalize(self, machine.close)
        site.current.adopt(self)
        try:
            if not spec.is_closed:
                machine.start(*saved)
            yield machine
        except BaseException:
            self.close()
            raise

    def _add(self, files: archives.Files, folder: str, mtime_ns: int) -> None:
        top = os.path.normpath(self._whole(folder))
        items = archives.stream(files, os.fsdecode(top))
        items.insert(0, (Item(top, stat.S_IFDIR | 0o755, keeps_contents=True), ()))
        with _failing_to("add files"), self._machine.writing() as place:
            dated = ((item._replace(mtime_ns=mtime_ns), contents) for item, contents in items)
            place.put(dated, self._machine.spec.user)

    def _whole(self, path: str | os.PathLike[str]) -> bytes:
        if "\0" in (whole := posixpath.join(self.workdir, path)):
            raise ValueError(f"the path {path!r} has a NUL in it")
        return os.fsencode(whole)


def machine_of(sandbox: Sandbox) -> Machine:
    return sandbox._machine


def run(
    sandbox: Sandbox,
    command: str,
    timeout: float | None,
    most_bytes: int = 2**15,
    user: str | int | None = None,
    is_merged: bool = False,
) -> Result:
    if not isinstance(command, str) or "\0" in command:
        raise ValueError(f"a command must be text without a NUL, not {command!r:.80}")
    check_seconds("timeout", timeout)
    machine = sandbox._machine
    _check_user(name := machine.spec.user if user is None else as_user(user))
    seconds = None if timeout is None else float(timeout)
    return as_result(machine.run(Command(str(command), name, seconds, int(most_bytes), is_merged)))


def as_result(done: Finished) -> Result:
    stdout, stderr = (each.decode(errors="replace") for each in (done.stdout, done.stderr))
    code = done.exit_code if done.exit_code >= 0 else 128 - done.exit_code
    return Result(code, stdout, stderr, done.truncated, done.exceeded)


def save(sandbox: Sandbox, known: Container[bytes], most_bytes: int) -> tuple[Spec, tree.Saved]:
    return sandbox._machine.save(known, most_bytes)


def restore(spec: Spec, root: bytes, stored: Mapping[bytes, bytes]) -> Sandbox:
    sandbox = object.__new__(Sandbox)
    with sandbox._starting(spec, root, stored):
        return sandbox


def check_seconds(name: str, value: Any) -> None:
    is_number = isinstance(value, int | float) and not isinstance(value, bool)
    if value is not None and not (is_number and 0 < value < math.inf):
        raise ValueError(f"{name} must be a positive number of seconds, not {value!r}")


def _check_user(user: str) -> None:
    if site.current.runtime == "native" and not {*user.split(":")} <= {"", "0", "root"}:
        fork_server.require_range(f"the user {user!r}")


@contextmanager
def _failing_to(what: str) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        raise FileNotFoundError(f"cannot {what} in the sandbox: it does not exist") from None
    except ProcessLookupError as error:
        raise ValueError(error.strerror) from None
    except OSError as error:
        where = f"{error.filename}: " if error.filename else ""
        raise OSError(f"cannot {what} in the sandbox: {where}{error.strerror or error}") from None
