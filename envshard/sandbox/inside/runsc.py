"""The fork server's jobs that run gVisor's runsc."""

import os
import socket
from typing import Any, NoReturn

from envshard import syscalls
from envshard.sandbox.inside import linux, messages, namespaces
from envshard.sandbox.inside.messages import GUEST_CODE, GUEST_IMAGE, Layout

_NICENESS = 10  # Sandboxes give way to their shard.
_NAME = "sandbox"
_BUNDLE = "/tmp"  # The sandbox's folder, which root cannot reach by its own path.
_RUNSC = f"runsc --root={_BUNDLE}/state --ignore-cgroups --network=none --overlay2=none".split()
_SAVED = f"--image-path={_BUNDLE}/saved"
_PACKAGE = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))


def run(
    folder: str,
    program: str,
    layouts: list[tuple[Any, ...]],
    is_restored: bool,
    answers: socket.socket,
    stdin: int,
    stdout: int,
) -> NoReturn:
    """Answers, and then execs runsc. `layouts` describe the guest's root and the sandbox's."""
    runsc, (own, image) = os.open(program, os.O_RDONLY), (Layout(*each) for each in layouts)
    log = os.open(f"{folder}/log", os.O_WRONLY | os.O_CREAT, 0o644)
    os.mkdir(f"{folder}/state")
    os.chown(f"{folder}/state", 0, 0)
    for each in (own, image):
        os.makedirs(f"{each.folder}/root")
        namespaces.mount_read_only(each)
    root = f"{own.folder}/root"
    linux.mount(f"{image.folder}/root", root + GUEST_IMAGE, "", linux.BIND | linux.RECURSIVE)
    linux.mount(_PACKAGE, root + GUEST_CODE, "", linux.BIND)
    linux.mount(folder, _BUNDLE, "", linux.BIND | linux.RECURSIVE)
    fds = [
        os.open("/proc/self/ns/mnt", os.O_RDONLY),
        namespaces.new_users(),
        syscalls.pidfd_open(os.getpid()),
    ]
    with open("/proc/self/oom_score_adj", "wb") as file:
        file.write(b"1000")
    os.nice(_NICENESS)
    namespaces.become_root(fds[1])
    linux.end_with_parent()
    messages.send(answers, (None, None), fds)
    for number, fd in enumerate((stdin, stdout, log)):
        os.dup2(fd, number)
    verb = ["restore", _SAVED] if is_restored else ["run"]
    os.execve(runsc, [*_RUNSC, *verb, f"--bundle={_BUNDLE}", _NAME], {})


def checkpoint(program: str, mounts: int, users: int) -> None:
    runsc, (heard, said) = os.open(program, os.O_RDONLY), os.pipe()
    linux.enter(mounts)
    namespaces.become_root(users)
    words = "checkpoint", "--leave-running", "--compression=none", _SAVED, _NAME
    outputs = [(os.POSIX_SPAWN_DUP2, said, 2)]
    pid = os.posix_spawn(f"/proc/self/fd/{runsc}", [*_RUNSC, *words], {}, file_actions=outputs)
    os.close(said)
    with open(heard, "rb") as file:
        text = file.read().decode(errors="replace")
    if os.waitpid(pid, 0)[1]:
        raise OSError(text.strip()[-500:])
