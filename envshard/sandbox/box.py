"""`Sandbox`: checks what is asked of it, and puts its files, image, jail and proxy together."""

import math
import os
import posixpath
import re
import secrets
import shlex
import threading
import weakref
from collections.abc import Container, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self, final

import msgspec

from envshard import processes
from envshard.env_settings import count_bytes
from envshard.errors import SandboxError, UsageError
from envshard.sandbox import archives, mounts, site, tree
from envshard.sandbox.commands import Commands, Exceeded, Finished, Limits
from envshard.sandbox.images import cache, names
from envshard.sandbox.jail import Jail, NoShell
from envshard.sandbox.network import proxy
from envshard.sandbox.writing import Writer

MAX_PROCESSES = 4096
MAX_TRANSFER_BYTES = 128 * 2**20

_TRANSFER_SECONDS = 60
_MISSING = 44  # The exit code by which a transfer says that its path does not exist.


@dataclass(frozen=True)
class Result:
    exit_code: int
    stdout: str
    stderr: str
    truncated: bool = False
    exceeded: Exceeded | None = None


class Spec(msgspec.Struct):
    """All that a copy needs beside the files. Snapshots store it, so it only gains fields."""

    image: str | None
    digest: str | None
    workdir: str
    env: dict[str, str]
    network: bool
    memory: str
    disk: str
    processes: int
    is_closed: bool = False


@final
class Sandbox:
    """Files, processes and a network of its own. It pickles to the files that it has changed."""

    def __init__(
        self,
        files: archives.Files | Path | None = None,
        *,
        image: str | None = None,
        workdir: str | None = None,
        env: Mapping[str, str] | None = None,
        network: bool = False,
        memory: str | None = None,
        disk: str | None = None,
        processes: int = 256,
    ) -> None:
        memory, disk = memory or site.current.memory, disk or site.current.disk
        asked = Spec(image, None, workdir or "", env or {}, network, memory, disk, processes)  # type: ignore[arg-type]
        self._inner = inner = _Inner(_checked(asked))
        self._adopt()
        try:
            inner.begin()
            self.add(archives.read_folder(files) if isinstance(files, Path) else files or {})
        except BaseException:
            self.close()
            raise

    @property
    def workdir(self) -> str:
        return self._inner.spec.workdir

    def run(self, command: str, timeout: float | None = 60, *, max_output: int = 2**15) -> Result:
        """In bash, or else sh. Each command starts in `workdir`, with no input."""
        if not isinstance(command, str) or "\0" in command:
            raise ValueError(f"a command must be text without a NUL, not {command!r:.80}")
        check_seconds("timeout", timeout)
        done = self._inner.run(command, timeout, b"", max_output)
        stdout, stderr = (each.decode(errors="replace") for each in (done.stdout, done.stderr))
        return Result(done.exit_code, stdout, stderr, done.truncated, done.exceeded)

    def read(self, path: str | os.PathLike[str]) -> bytes:
        quoted = self._quoted(path)
        command = f"test -e {quoted} || exit {_MISSING}; test -f {quoted} && exec cat {quoted}"
        return self._transfer(f"{command}; echo it is no file >&2; exit 1", b"", f"read {path}")

    def write(self, path: str | os.PathLike[str], contents: str | bytes) -> None:
        """It makes the folders on the way."""
        data = contents.encode() if isinstance(contents, str) else bytes(memoryview(contents))
        parent = self._quoted(posixpath.dirname(path))
        command = f"{{ test -d {parent} || mkdir -p {parent}; }} && exec cat >{self._quoted(path)}"
        self._transfer(command, data, f"write {path}")

    def add(self, files: archives.Files, folder: str = "") -> None:
        """Writes many files at once, as the constructor does."""
        folder = posixpath.join(self.workdir, folder)
        packed, quoted = archives.pack(files, folder), self._quoted(folder)
        command = f"{{ test -d {quoted} || mkdir -p {quoted}; }}"
        if files:
            self._transfer(f"{command} && exec tar -xpf - -C /", packed, "add files")
        elif folder.rstrip("/") != mounts.WORKSPACE or self._inner.spec.image:
            self._transfer(command, b"", f"make {folder}")

    def pack(self, folder: str) -> bytes:
        """What is in the folder, as a tar file."""
        quoted = self._quoted(folder)
        command = f"test -e {quoted} || exit {_MISSING}; exec tar -cf - -C {quoted} ."
        return self._transfer(command, b"", f"read {folder}")

    def end_processes(self) -> None:
        """Ends all that run in the background."""
        with self._inner.lock:
            if self._inner.session.running():
                self._inner.session.end()

    def interrupt(self) -> None:
        """From another thread: ends the running command, and all others."""
        self._inner.session.interrupt()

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

    def _adopt(self) -> None:
        self._finalizer = weakref.finalize(self, self._inner.close)
        site.current.adopt(self)

    def _quoted(self, path: str | os.PathLike[str]) -> str:
        if "\0" in (whole := posixpath.join(self.workdir, path)):
            raise ValueError(f"the path {path!r} has a NUL in it")
        return shlex.quote(whole)

    def _transfer(self, command: str, data: bytes, what: str) -> bytes:
        """A command does it, so it reaches only what commands can."""
        done = self._inner.run(command, _TRANSFER_SECONDS, data, MAX_TRANSFER_BYTES)
        if done.exit_code == _MISSING:
            raise FileNotFoundError(f"cannot {what} in the sandbox: it does not exist")
        if done.exceeded or done.truncated or done.exit_code:
            why = done.stderr.decode(errors="replace").strip()[-500:]
            why = f"it passes the {done.exceeded} limit" if done.exceeded else why
            why = f"it is over {MAX_TRANSFER_BYTES >> 20} MiB" if done.truncated else why
            raise OSError(f"cannot {what} in the sandbox: {why}")
        return done.stdout


def save(sandbox: Sandbox, known: Container[bytes], most_bytes: int) -> tuple[Spec, tree.Saved]:
    inner = sandbox._inner
    with inner.lock:
        if inner.spec.is_closed:
            return inner.spec, tree.Saved(b"", set(), {})
        if running := inner.session.running():
            raise SandboxError(
                f"its sandbox runs {running[0].name!r} in the background, and a process cannot be "
                "saved; end it first"
            )
        return inner.spec, inner.tree.save(known, most_bytes)


def restore(spec: Spec, root: bytes, stored: Mapping[bytes, bytes]) -> Sandbox:
    """The image is not pulled until the first command."""
    sandbox = object.__new__(Sandbox)
    sandbox._inner = inner = _Inner(_checked(spec))
    sandbox._adopt()
    if not spec.is_closed:
        inner.make_folder(root, stored)
    return sandbox


def check_seconds(name: str, value: Any) -> None:
    is_number = isinstance(value, int | float) and not isinstance(value, bool)
    if value is not None and not (is_number and 0 < value < math.inf):
        raise ValueError(f"{name} must be a positive number of seconds, not {value!r}")


class _Inner:
    """Apart from its `Sandbox`, so that it can be closed once that is gone."""

    def __init__(self, spec: Spec) -> None:
        self.spec, self.lock, self._pid = spec, threading.RLock(), os.getpid()
        self._folder = site.current.folder / secrets.token_hex(8)
        self._image: cache.Image | None = None
        self._proxy: proxy.Proxy | None = None
        sizes = count_bytes("memory", spec.memory), count_bytes("disk", spec.disk)
        self._limits = Limits(*sizes, spec.processes)
        self.tree = tree.Tree(self._folder / "tree")
        self.session = Commands(self._folder, self.tree, self._limits, self._start_jail)

    def begin(self) -> None:
        spec, start = self.spec, mounts.WORKSPACE
        if spec.image:
            spec.digest = cache.pin(spec.image)
            start = self._use_image().workdir
        spec.workdir = posixpath.normpath(posixpath.join(start, spec.workdir))
        self.make_folder(None, {})
        self.session.start()

    def make_folder(self, root: bytes | None, stored: Mapping[bytes, bytes]) -> None:
        writer = Writer(self._folder)
        for name in (b"work", b"exchange", *([] if root else [b"tree/root"])):
            writer.folder(name)
        if root:
            tree.restore(self._folder / "tree", root, stored)
        else:
            writer.folder(b"tree/shm", 0o1777)
        writer.folder(b"", 0o700)
        writer.finish()

    def run(self, command: str, timeout: float | None, stdin: bytes, most_bytes: int) -> Finished:
        with self.lock:
            if self.spec.is_closed:
                raise UsageError("the sandbox is closed")
            variables, workdir = self._variables(), self.spec.workdir
            try:
                return self.session.run(command, variables, workdir, timeout, stdin, most_bytes)
            except NoShell as error:
                return Finished(127, b"", f"{error}\n".encode(), False, None)

    def close(self) -> None:
        if os.getpid() != self._pid:
            return
        self.session.interrupt()
        with self.lock:
            self.spec.is_closed = True
            self.session.end()
            if self._proxy:
                self._proxy.close()
            if self._image:
                self._image.release()
            processes.remove(self._folder)

    def _use_image(self) -> cache.Image:
        assert self.spec.image and self.spec.digest
        self._image = self._image or cache.use(self.spec.image, self.spec.digest)
        return self._image

    def _variables(self) -> dict[str, str]:
        spec = self.spec
        found = {"HOME": "/root", "PATH": mounts.search_path(bool(spec.image))}
        found |= self._use_image().variables if spec.image else {"LANG": "C.UTF-8"}
        found |= (proxy.VARIABLES if spec.network else {}) | spec.env
        return {name: value for name, value in found.items() if _is_variable(name)}

    def _start_jail(self) -> Jail:
        if self._proxy:
            self._proxy.close()
        layers = self._use_image().layers if self.spec.image else []
        jail = Jail(self._folder, layers, self.spec.processes, self._limits.disk + 2**21)
        try:
            self._proxy = proxy.Proxy(jail.pid, site.current.hosts) if self.spec.network else None
        except BaseException:
            jail.end()
            raise
        return jail


def _checked(asked: Spec) -> Spec:
    try:
        spec, allowed = msgspec.convert(msgspec.structs.asdict(asked), Spec), site.current
    except msgspec.ValidationError as error:
        raise TypeError(f"an argument of the sandbox is wrong: {error}") from None
    if spec.image is not None:
        names.check_allowed(spec.image, allowed.images, allowed.has_image_folders)
    for name, size in (("memory", spec.memory), ("disk", spec.disk)):
        most = getattr(allowed, name)
        if count_bytes(name, size) > count_bytes(name, most) and allowed.limits_are_ceilings:
            raise ValueError(
                f"{name} {size} is above the shard's limit of {most}; raise sandbox_{name} "
                f"(--sandbox-{name}, spec.sandbox.{name})"
            )
    if not 0 < spec.processes <= MAX_PROCESSES:
        raise ValueError(f"processes must be from 1 to {MAX_PROCESSES}, not {spec.processes}")
    for name, value in spec.env.items():
        if not _is_variable(name) or "\0" in value:
            raise ValueError(f"{name!r} in env is no name of a variable, or its value has a NUL")
    return spec


def _is_variable(name: str) -> bool:
    return bool(re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name))
