"""Notes the temporary folders, the processes and the sandboxes that each instance makes."""

import multiprocessing.process
import os
import subprocess
import sys
import tempfile
import traceback
from collections.abc import Callable
from contextlib import suppress
from functools import wraps
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import psutil

from envpod.worker.patches import global_random, rebinding
from envshard.sandbox import Sandbox
from envshard.sandbox.runtimes.fork_server import ForkServerProcess

_PRUNED_EVERY, _MAX_NAMED = 256, 16


class OwnedResources:
    def __init__(self) -> None:
        self.sandboxes: WeakSet[Sandbox] = WeakSet()
        self._folders: list[str] = []
        self._named: list[str] = []
        self._children: list[psutil.Process] = []

    def add_folder(self, path: Any) -> None:
        self._folders.append(os.fsdecode(path))
        if not len(self._folders) % _PRUNED_EVERY:
            self._forget_removed_folders()

    def add_named_folder(self, path: Any) -> None:
        """Notes a folder whose name the env chose: only the first few, and none of a sandbox's."""
        if len(self._named) < _MAX_NAMED and not _is_ours():
            self._named.append(os.fsdecode(path))

    def add_child(self, pid: int) -> None:
        with suppress(psutil.Error):
            if pid:  # A fork gives the child itself 0.
                self._children.append(psutil.Process(pid))
        if not len(self._children) % _PRUNED_EVERY:
            self.children()

    def has_child(self, pid: int) -> bool:
        return any(child.pid == pid for child in self._children)

    def folders(self, pickled: bytes) -> list[str]:
        """The folders that still exist, and that the pickle names."""
        self._forget_removed_folders()
        found = [path for path in self._folders if os.fsencode(os.path.basename(path)) in pickled]
        for path in self._named:  # A `Path` is pickled in parts.
            is_named = all(part in pickled for part in os.fsencode(path).split(b"/"))
            if is_named and os.path.isdir(path):
                found.append(path)
        return found

    def children(self) -> list[str]:
        """The children that are running, each as its name and its pid."""
        self._children = [child for child in self._children if child.is_running()]
        running = []
        for child in self._children:
            with suppress(psutil.Error):
                if child.status() != psutil.STATUS_ZOMBIE:
                    running.append(f"{child.name()} (pid {child.pid})")
        return running

    def _forget_removed_folders(self) -> None:
        self._folders = [*filter(os.path.isdir, self._folders)]


_all: WeakKeyDictionary[global_random.Streams, OwnedResources] = WeakKeyDictionary()


def of_running_instance() -> OwnedResources:
    return _all.setdefault(global_random.running(), OwnedResources())


def has_any() -> bool:
    """Whether the running instance has ever made something."""
    return bool(_all) and global_random.running() in _all


def sandboxes_of(streams: global_random.Streams) -> list[Sandbox]:
    return [*_all[streams].sandboxes] if streams in _all else []


def install(with_any_folder: bool) -> None:
    """Call before the env is imported. An audit hook would miss a spawned process, and its pid."""
    own = of_running_instance
    _after(tempfile, "mkdtemp", lambda path, *_: own().add_folder(path))
    if with_any_folder:  # Only then can a replay give each copy a folder of its own.
        _after(os, "mkdir", lambda _, path="", *__: own().add_named_folder(path))
    _after(subprocess.Popen, "__init__", _note_child)
    _after(
        multiprocessing.process.BaseProcess, "start", lambda _, child: own().add_child(child.pid)
    )
    _after(os, "forkpty", lambda made: own().add_child(made[0]))
    for name in ("fork", "posix_spawn", "posix_spawnp"):
        _after(os, name, lambda pid, *_: own().add_child(pid))


def keep_scratch_folders_in(folder: str) -> None:
    """Puts each `TemporaryDirectory` in `folder`, which goes even if the worker is killed."""
    make, usual = tempfile.TemporaryDirectory.__init__, tempfile.gettempdir()

    @wraps(make)
    def make_there(
        self: Any, suffix: Any = None, prefix: Any = None, dir: Any = None, *args: Any, **rest: Any
    ) -> None:
        is_text = not (isinstance(suffix, bytes) or isinstance(prefix, bytes))
        if dir is None and is_text and rest.get("delete", True) and tempfile.gettempdir() == usual:
            os.makedirs(dir := folder, 0o700, exist_ok=True)
        make(self, suffix, prefix, dir, *args, **rest)

    tempfile.TemporaryDirectory.__init__ = make_there  # type: ignore[method-assign]


def _is_ours() -> bool:
    """Whether a sandbox or `tempfile` is making the folder."""
    modules = (
        frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(sys._getframe())
    )
    return any(name.startswith(("envshard.sandbox", "tempfile")) for name in modules)


def _note_child(_: None, child: "subprocess.Popen[Any]", *__: Any) -> None:
    if not isinstance(child, ForkServerProcess):
        of_running_instance().add_child(child.pid)


def _after(owner: Any, name: str, note: Callable[..., None]) -> None:
    """`note` gets the function's result, and then its arguments."""
    function = getattr(owner, name)

    @wraps(function)
    def noting(*args: Any, **kwargs: Any) -> Any:
        note(result := function(*args, **kwargs), *args)
        return result

    rebinding.replace(owner, name, noting)
