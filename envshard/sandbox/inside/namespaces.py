"""Makes a sandbox's namespaces and mounts.

There are three user namespaces, each inside the one before:

1. The fork server's maps the range of ids and the shard's user.
2. The tests' maps only the range of ids.
3. The commands' maps the same ids. From it, the tests' processes cannot be traced, nor their mounts
   reached through /proc.
"""

import errno
import fcntl
import os
import signal
import socket
import struct
from contextlib import suppress
from typing import NamedTuple

from envshard import procfs, syscalls, user_ids
from envshard.sandbox.inside import files, linux, messages
from envshard.sandbox.inside.messages import DEVICES, FIXED_TIME, REWARDS, TESTS, Layout

_SET_FLAGS, _UP = 0x8914, 0x49
_HARMLESS = linux.NO_SET_ID | linux.NO_DEVICES | linux.NO_PROGRAMS
_OTHERS = {"net": linux.NEW_NETWORK, "ipc": linux.NEW_IPC, "uts": linux.NEW_NAME}


class Namespaces(NamedTuple):
    mounts: int  # The commands' mount namespace.
    tests: int  # The namespaces that a test and a command enter last.
    commands: int
    tops: dict[bytes, str]  # Where the first process finds the changed files, by their kind.
    root: str = ""  # Where the first process finds the commands' root.
    has_own_proc: bool = True
    has_range: bool = True


def build(layout: Layout) -> Namespaces:
    """Call as the first process of a PID namespace. That process's root is then the sandbox's."""
    tops = {
        name: f"/proc/self/fd/{os.open(path, linux.FOLDER)}"
        for name, path in changed_files(layout).items()
    }
    with suppress(OSError), open("/proc/self/oom_score_adj", "wb") as file:
        file.write(b"1000")
    tests = new_users()
    ours, theirs = socket.socketpair()
    with ours, theirs:
        if not (helper := os.fork()):
            try:
                messages.answer(theirs, _new_namespaces_in, tests)
            finally:
                os._exit(0)
        theirs.close()
        commands, *others = messages.result(ours).fds
    os.waitpid(helper, 0)
    for each in others:
        linux.enter(each)
        os.close(each)
    socket.sethostname("sandbox")
    with socket.socket(socket.AF_UNIX) as any_socket:
        fcntl.ioctl(any_socket, _SET_FLAGS, struct.pack("16sH22x", b"lo", _UP))

    mount_layers(layout, "upperdir=upper,workdir=work,volatile")
    mount_devices(layout, has_range := os.getuid() != 0)
    has_own_proc = _mount_proc()
    linux.make_root("root")
    mounts, tops[b"shm"] = os.open("/proc/self/ns/mnt", os.O_RDONLY), "/dev/shm"
    return Namespaces(mounts, tests, commands, tops, "", has_own_proc, has_range)


def changed_files(layout: Layout) -> dict[bytes, str]:
    return {b"root": f"{layout.folder}/upper", b"kept": f"{layout.folder}/kept"}


def mount_devices(layout: Layout, has_range: bool) -> None:
    """Mounts /dev and /sys under `root` in the working folder."""
    for name in DEVICES:
        linux.mount(f"/dev/{name}", f"root/dev/{name}", "", linux.BIND)
    terminals = "newinstance,ptmxmode=666,mode=620" + (",gid=5" if has_range else "")
    linux.mount("devpts", "root/dev/pts", "devpts", linux.NO_SET_ID, terminals)
    _mount_memory("root/dev/shm", 0o1777, min(layout.memory, layout.disk) + 2**21)
    with suppress(PermissionError):  # Where parts of /sys are masked.
        linux.mount("sysfs", "root/sys", "sysfs", _HARMLESS | linux.READ_ONLY)


def prepare(layout: Layout) -> None:
    for name in ("root", "upper", "work", "kept"):
        os.makedirs(f"{layout.folder}/{name}", 0o755)
    os.chown(upper := f"{layout.folder}/upper", 0, 0)
    os.utime(upper, ns=(FIXED_TIME, FIXED_TIME))


def enter_untouched(layout: Layout) -> None:
    """Enters a read-only view of the sandbox as it was before any command."""
    if linux.IS_GUEST:
        syscalls.call("unshare", linux.NEW_MOUNTS)
        linux.mount(image := layout.layers[0], image, "", linux.BIND)
        linux.make_root(image)
    else:
        mount_read_only(layout)
        linux.make_root("root")


def mount_read_only(layout: Layout) -> None:
    # An overlay with no upper folder needs two lower ones.
    mount_layers(layout._replace(layers=["root", *layout.layers]), "ro")


def enter_for_tests(size: int) -> None:
    """Call in the commands' mount namespace. The tests get a copy, with two folders of their own.

    The folders first become mount points for the commands too. Otherwise a command could remove or
    rename one, and the tests would find the command's folder in its place.
    """
    for folder in (TESTS, os.path.dirname(REWARDS), REWARDS):
        files.make_folder(folder.encode())
        linux.mount(folder, folder, "", linux.BIND | linux.RECURSIVE)
        if not _is_held(folder):
            raise OSError(f"a process keeps replacing {folder}")
    syscalls.call("unshare", linux.NEW_MOUNTS)
    for folder in (TESTS, REWARDS):
        _mount_memory(folder, 0o777, size)


def leave_tests() -> None:
    for folder in (TESTS, REWARDS, os.path.dirname(REWARDS)):
        with suppress(OSError):
            linux.unmount(folder)


def _is_held(folder: str) -> bool:
    try:
        os.rename(folder, f"{folder}-{os.urandom(8).hex()}")
    except OSError as error:
        return error.errno == errno.EBUSY
    return False


def _new_namespaces(others: dict[str, int]) -> list[int]:
    """A user namespace with the range of ids, and others that belong to it."""
    own = linux.clone("pause", sum(others.values(), user_ids.NEW_USERS))
    try:
        (pid,) = procfs.children(int(os.readlink("/proc/self")))
        for kind in ("uid", "gid"):
            ids = [(at, at, n) for at, _, n in user_ids.read_map(kind) if at < user_ids.WHOLE]
            user_ids.write(pid, f"{kind}_map", user_ids.as_text(ids))
        return [os.open(f"/proc/{pid}/ns/{name}", os.O_RDONLY) for name in ("user", *others)]
    finally:
        os.kill(own, signal.SIGKILL)
        os.waitpid(own, 0)


def _new_namespaces_in(tests: int) -> messages.WithFds:
    """Makes them as root of the tests' namespace, who may then inspect the commands' processes."""
    become_root(tests)
    linux.open_to_its_user()
    return messages.WithFds(None, _new_namespaces(_OTHERS))


def new_users() -> int:
    return _new_namespaces({})[0]


def become_root(users: int) -> None:
    """gVisor cannot enter a user namespace, so there root only drops to a container's powers."""
    if linux.IS_GUEST:
        return linux.keep_only_a_containers_capabilities()
    linux.enter(users)
    with suppress(PermissionError):  # It is refused if there is no range of ids.
        os.setgroups([])
    os.setresgid(0, 0, 0)
    os.setresuid(0, 0, 0)


def mount_layers(layout: Layout, options: str) -> None:
    """Mounts the overlay at `root` in the sandbox's folder, which becomes the working folder."""
    syscalls.call("unshare", linux.NEW_MOUNTS)
    linux.mount("", "/", "", linux.RECURSIVE | linux.PRIVATE)
    os.chdir(layout.folder)
    # The options must fit one page, however many layers there are.
    fds = [os.open(layer, linux.FOLDER) for layer in reversed(layout.layers)]
    lower = ":".join(f"/proc/self/fd/{fd}" for fd in fds)
    linux.mount("overlay", "root", "overlay", 0, f"userxattr,lowerdir={lower},{options}")
    for fd in fds:
        os.close(fd)
    for path in layout.shown:
        linux.bind_read_only(path, f"root{path}")
    for path in layout.hidden:
        if os.path.isdir(path):
            linux.mount("tmpfs", f"root{path}", "tmpfs", linux.READ_ONLY, "mode=755")
        else:
            linux.bind_read_only(os.devnull, f"root{path}")


def _mount_memory(target: str, mode: int, size: int) -> None:
    options = f"mode={mode:o},size={size},uid=0,gid=0"
    linux.mount("tmpfs", target, "tmpfs", linux.NO_DEVICES, options)
    os.utime(target, ns=(FIXED_TIME, FIXED_TIME))


def _mount_proc() -> bool:
    """Where parts of /proc are masked, as in a pod, Linux refuses another."""
    try:
        linux.mount("proc", "root/proc", "proc", _HARMLESS)
    except PermissionError:
        linux.bind_read_only("/proc", "root/proc")
        return False
    linux.bind_read_only("root/proc/sys", "root/proc/sys")
    return True
