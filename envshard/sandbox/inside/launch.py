"""Turns a fork of the first process into a command."""

import errno
import os
import resource
import signal
from typing import NoReturn

from envshard import syscalls
from envshard.sandbox.inside import linux, users
from envshard.sandbox.inside.messages import SCRIPT, SHELLS, Order
from envshard.sandbox.inside.namespaces import Namespaces

_NICENESS = 10  # Commands give way to their shard.
_SPARE_PROCESSES = 16  # Beyond the limit, so that a poll can find the limit passed.
_LONGEST_ARGUMENT = 2**17 - 64
_OWN = 3  # The descriptor of a long command, or of the program to run.


def become(
    order: Order,
    namespaces: Namespaces,
    outputs: list[int],
    most_processes: int,
    of_tests: list[int],
    has_background: bool,
) -> NoReturn:
    """For tests, `of_tests` has descriptors: their mount namespace, and perhaps their shell."""
    code = 126
    try:
        os.setsid()
        for number, fd in enumerate([outputs[0], outputs[-1]], 1):
            os.dup2(fd, number)
        os.nice(_NICENESS)
        _lower(resource.RLIMIT_CORE, 0)
        _lower(resource.RLIMIT_NPROC, most_processes + _SPARE_PROCESSES)
        if of_tests:
            linux.enter(of_tests[0])
        if of_tests and has_background and linux.IS_GUEST:
            # In gVisor, any process could write to the script through the shell's descriptor in
            # /proc.
            linux.bind_read_only(SCRIPT, SCRIPT)
        if not (of_tests and linux.IS_GUEST):
            linux.enter(namespaces.tests if of_tests else namespaces.commands)
        # Close our descriptors before any path is followed, since a link could reach them in /proc.
        if of_tests[1:]:
            os.dup2(of_tests[1], _OWN, inheritable=False)
        syscalls.close_range(_OWN + len(of_tests[1:]), 2**31 - 1)
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        linux.confine(is_test=bool(of_tests))
        signal.pthread_sigmask(signal.SIG_SETMASK, [])
        _run(order, namespaces.has_own_proc, namespaces.has_range, bool(of_tests[1:]))
    except (OSError, OverflowError) as error:
        code = 127 if isinstance(error, FileNotFoundError) else code
        os.write(2, f"{error}\n".encode(errors="replace"))
    finally:
        os._exit(code)


def _run(order: Order, has_own_proc: bool, has_range: bool, has_program: bool) -> None:
    os.setresgid(0, 0, 0)
    os.setresuid(0, 0, 0)
    user = users.find(order.user)
    if linux.IS_GUEST:  # In gVisor, only its owner can open a pipe again, as /dev/stdout.
        for fd in (1, 2):
            os.fchown(fd, user.uid, user.gid)
    if has_range:
        os.setgroups(user.groups)
    os.setresgid(user.gid, user.gid, user.gid)
    os.setresuid(user.uid, user.uid, user.uid)
    try:
        os.chdir(order.workdir)
    except OSError as error:
        os.chdir("/")
        os.write(2, f"cd: {order.workdir}: {error.strerror}\n".encode(errors="replace"))
    variables = {"HOME": user.home, "HOSTNAME": "sandbox", **order.variables}
    if isinstance(command := order.command, list):
        if has_program:
            os.execve(_OWN, command, variables)
        _find_and_run(command, variables)
    if len(encoded := os.fsencode(command)) > _LONGEST_ARGUMENT:
        os.write(fd := syscalls.memfd_create("command", 0), encoded)
        command = f". /dev/fd/{fd}"
    elif not has_own_proc:  # Other sandboxes could read its arguments in the shared /proc.
        variables["ENVSHARD_COMMAND"] = command
        command = '__=$ENVSHARD_COMMAND; unset ENVSHARD_COMMAND; eval "$__"'
    shell = next((each for each in SHELLS if os.access(each, os.X_OK)), SHELLS[-1])
    os.execve(shell, [os.path.basename(shell), "-c", command], variables)


def _find_and_run(command: list[str], variables: dict[str, str]) -> NoReturn:
    """`os.execvpe` would import a module."""
    program = command[0]
    folders = [""] if "/" in program else variables.get("PATH", "").split(":")
    for path in (os.path.join(folder, program) for folder in folders):
        if os.path.isfile(path):
            os.execve(path, command, variables)
    raise OSError(errno.ENOENT, os.strerror(errno.ENOENT), program)


def _lower(kind: int, most: int) -> None:
    hard = resource.getrlimit(kind)[1]
    most = most if hard == resource.RLIM_INFINITY else min(most, hard)
    resource.setrlimit(kind, (most, most))
