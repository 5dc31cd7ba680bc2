"""The fork server: a process that forks for each job that needs power over the range of ids.

A holder has one fork server for each runtime. The native fork server is the first process of a PID
namespace that contains all its sandboxes, so they end with it. runsc must be in the PID namespace
of the /proc that it sees, so gVisor's fork server makes none, and runsc asks to be killed with its
parent.
"""

import gc
import os
import select
import signal
import socket
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NoReturn

from envshard import syscalls, user_ids
from envshard.sandbox.inside import files, layers, linux, messages, namespaces, runsc, users
from envshard.sandbox.inside.first import First
from envshard.sandbox.inside.messages import Layout, WithFds


def main(has_own_pids: bool) -> None:
    control, holder = socket.socket(fileno=os.dup(0)), syscalls.pidfd_open(os.getppid())
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    reset_signals()
    os.umask(0o022)
    if not messages.answer(control, _enter, has_own_pids):
        return
    os.environ.clear()
    sys.meta_path.clear()
    gc.freeze()
    own = os.open("/proc/self/ns/pid", os.O_RDONLY)
    events, folders = select.poll(), dict[int, tuple[int, str]]()
    for fd in (control.fileno(), holder):
        events.register(fd, select.POLLIN)
    with suppress(EOFError):
        while (fd := events.poll()[0][0]) != holder:
            if fd in folders:  # A job has ended.
                events.unregister(fd)
                os.close(fd)
                pid, folder = folders.pop(fd)
                os.waitpid(pid, 0)
                job: Any = ("remove", folder) if folder else None
                fds: list[int] = []
            else:
                job, fds = messages.receive(control)
            with suppress(OSError):  # With no room for a process, the asker sees its socket close.
                if job:
                    folder = job[1] if job[0] in ("first", "runsc") else ""
                    pid = _fork(job, fds, own if job[0] == "first" else None)
                    folders[ended := syscalls.pidfd_open(pid)] = pid, folder
                    events.register(ended, select.POLLIN)
            for each in fds:
                os.close(each)


def reset_signals() -> None:
    for number in signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}:
        signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])


def _enter(has_own_pids: bool) -> str:
    """Returns why there is no range of ids, if so."""
    problem = user_ids.enter()
    if has_own_pids:
        syscalls.call("unshare", linux.NEW_PIDS)
        if os.fork():
            syscalls.close_range(0, 2**31 - 1)
            os.wait()
            os._exit(0)
    linux.set_name(b"envshard-forker")
    return problem


def _fork(job: tuple[Any, ...], fds: list[int], own_pids: int | None) -> int:
    if own_pids is not None:
        syscalls.call("unshare", linux.NEW_PIDS)
    try:
        if not (pid := os.fork()):
            work(job, fds)
        return pid
    finally:
        if own_pids is not None:
            linux.enter(own_pids)


def work(job: tuple[Any, ...], fds: list[int], first: type[First] = First) -> NoReturn:
    """Does a job in a fork. The first descriptor is the socket for the answer."""
    try:
        for low, high in zip([2, *sorted(fds)], [*sorted(fds), 2**31 - 1], strict=True):
            syscalls.close_range(low + 1, high)
        name, *arguments = job
        if name == "first":
            linux.set_name(b"init")
            first(*(socket.socket(fileno=fd) for fd in fds)).serve()
        elif name == "runsc":
            sock = socket.socket(fileno=fds[0])
            messages.answer(sock, runsc.run, *arguments, sock, *fds[1:])
        elif fds:
            messages.answer(socket.socket(fileno=fds[0]), _JOBS[name], *arguments, *fds[1:])
        else:
            _JOBS[name](*arguments)
    except (EOFError, ConnectionError):
        pass
    except BaseException:
        sys.excepthook(*sys.exc_info())
    finally:
        os._exit(0)


def _go_in(mounts: int, tests: int) -> None:
    """Enters a sandbox but not its PID namespace, so no command can see or signal this process."""
    linux.enter(mounts)
    namespaces.become_root(tests)
    os.close(mounts)
    os.close(tests)


def _put(user: str, is_exact: bool, mounts: int, tests: int, pipe: int) -> None:
    _go_in(mounts, tests)
    with open(pipe, "rb") as file:
        files.put(messages.read_stream(file), users.find(user)[:2], is_exact)


def _write(user: str, mounts: int, tests: int, pipe: int) -> None:
    _go_in(mounts, tests)
    with open(pipe, "rb") as file:
        for item, contents in messages.read_stream(file):
            files.write(item.path, contents, users.find(user)[:2])


def _get(path: bytes, mounts: int, tests: int, pipe: int) -> None:
    _go_in(mounts, tests)
    with open(pipe, "wb") as file:
        messages.write_stream(file, files.get(path))


def _open(paths: list[bytes], mounts: int, tests: int) -> WithFds:
    """Opens the first of the paths that exists."""
    _go_in(mounts, tests)
    path = next(filter(os.path.exists, paths), paths[-1])
    return WithFds(path, [files.open_file(path)])


def _stat(paths: list[bytes], mounts: int, tests: int) -> list[tuple[int, ...] | None]:
    _go_in(mounts, tests)
    found: list[tuple[int, ...] | None] = []
    for path in paths:
        try:
            s = os.lstat(path)
            found.append((s.st_ctime_ns, s.st_mtime_ns, s.st_dev, s.st_ino, s.st_size))
        except OSError:
            found.append(None)
    return found


def _new_mounts(make: Callable[[], None]) -> WithFds:
    own = os.open("/proc/self/ns", linux.FOLDER & ~os.O_NOFOLLOW)
    make()
    return WithFds(None, [os.open("mnt", os.O_RDONLY, dir_fd=own)])


def _mounts_for_tests(size: int, mounts: int) -> WithFds:
    def make() -> None:
        linux.enter(mounts)
        namespaces.enter_for_tests(size)

    return _new_mounts(make)


def _after_tests(mounts: int) -> None:
    linux.enter(mounts)
    namespaces.leave_tests()


def _unpack(folder: str, is_flat: bool, pipe: int) -> None:
    with open(pipe, "rb") as file:
        layers.unpack(folder, messages.read_stream(file), is_flat)


_JOBS: dict[str, Callable[..., Any]] = {
    "put": _put,
    "write": _write,
    "get": _get,
    "open": _open,
    "stat": _stat,
    "untouched": lambda fields: _new_mounts(lambda: namespaces.enter_untouched(Layout(*fields))),
    "for tests": _mounts_for_tests,
    "after tests": _after_tests,
    "unpack": _unpack,
    "checkpoint": runsc.checkpoint,
    "remove": lambda folder: files.remove(os.fsencode(folder)),
}
