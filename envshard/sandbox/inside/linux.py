"""The system calls that Python 3.11 lacks."""

import ctypes
import errno
import os
import signal
import stat
import struct
import sys

from envshard import procfs, syscalls
from envshard.user_ids import NEW_USERS

IS_GUEST = sys.argv[1:] == ["guest"]  # The kernel is gVisor's.

NEW_MOUNTS, NEW_NAME, NEW_IPC, NEW_PIDS, NEW_NETWORK = 1 << 17, 1 << 26, 1 << 27, 1 << 29, 1 << 30
READ_ONLY, NO_SET_ID, NO_DEVICES, NO_PROGRAMS, REMOUNT, BIND = 1, 2, 4, 8, 32, 1 << 12
RECURSIVE, PRIVATE = 1 << 14, 1 << 18
FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW

# Docker's: CHOWN, DAC_OVERRIDE, FOWNER, FSETID, KILL, SETGID, SETUID, SETPCAP, NET_BIND_SERVICE,
# NET_RAW, SYS_CHROOT, MKNOD, AUDIT_WRITE and SETFCAP.
_CAPABILITIES = 0, 1, 3, 4, 5, 6, 7, 8, 10, 13, 18, 27, 29, 31
_SHARED_MEMORY, _DETACH, _NO_LINK = 0x100, 2, 8
_LEASE, _CAPABILITY_VERSION, _END_WITH_PARENT = 28, 0x20080522, 1
_SET_DUMPABLE, _SET_NAME, _SET_SECCOMP, _HAS_CAPABILITY, _DROP_CAPABILITY = 4, 15, 22, 23, 24

# By the architecture of the call: the number of clone, and then those of unshare, setns, add_key,
# request_key, keyctl, bpf, perf_event_open and userfaultfd.
_CALLS = {
    0xC000003E: (56, 272, 308, 248, 249, 250, 321, 298, 323),  # x86-64
    0x40000003: (120, 310, 346, 286, 287, 288, 357, 336, 374),  # x86
    0xC00000B7: (220, 97, 268, 217, 218, 219, 280, 241, 282),  # ARM64
    0x40000028: (120, 337, 375, 309, 310, 311, 386, 364, 388),  # ARM
}
# gVisor does not protect a namespace's first process, and lets root make devices. The numbers of
# kill, tkill, tgkill, rt_sigqueueinfo and rt_tgsigqueueinfo, and of prlimit64, fcntl and mknodat.
_OF_GVISOR = {
    0xC000003E: (62, 200, 234, 129, 297, 302, 72, 259),
    0xC00000B7: (129, 130, 131, 138, 240, 261, 25, 33),
}
_MKNOD, _SET_SIGNAL = {0xC000003E: 133}, 10
_IO_URING, _CLONE3, _X32 = 425, 435, 0x40000000
_PIVOT_ROOT = {"x86_64": 155, "aarch64": 41}.get(os.uname().machine, -1)

_libc = syscalls.libc()
_stack = ctypes.create_string_buffer(2**14)


def mount(source: str, target: str, kind: str = "", flags: int = 0, options: str = "") -> None:
    texts = map(os.fsencode, (source, target, kind))
    try:
        syscalls.call("mount", *texts, ctypes.c_ulong(flags), options.encode())
    except OSError as error:
        raise OSError(error.errno, f"mounting {kind or source}: {error.strerror}", target) from None


def bind_read_only(source: str, target: str) -> None:
    mount(source, target, "", BIND | RECURSIVE)
    locked = os.statvfs(target).f_flag & (NO_DEVICES | NO_PROGRAMS)
    mount("", target, "", REMOUNT | BIND | READ_ONLY | NO_SET_ID | locked)


def make_root(folder: str) -> None:
    os.chdir(folder)
    syscalls.call("syscall", _PIVOT_ROOT, b".", b".")
    unmount(".")
    os.chdir("/")


def unmount(target: str) -> None:
    syscalls.call("umount2", target.encode(), _DETACH | _NO_LINK)


def enter(namespace: int) -> None:
    syscalls.call("setns", namespace, 0)


def clone(function: str, flags: int = 0) -> int:
    """Starts a child that only calls this libc function. It shares our memory, so it is cheap."""
    top = ctypes.c_void_p(ctypes.addressof(_stack) + len(_stack))
    return syscalls.call(
        "clone", getattr(_libc, function), top, flags | _SHARED_MEMORY | signal.SIGCHLD, 0
    )


def open_to_its_user() -> None:
    """Lets the process's user read its files in /proc again, which a change of user forbids."""
    _prctl(_SET_DUMPABLE, 1)


def set_name(name: bytes) -> None:
    """Sets the name that `ps` shows, so that a command's `pgrep python` does not find us."""
    syscalls.call("prctl", _SET_NAME, name)
    start = ctypes.c_void_p.in_dll(_libc, "program_invocation_name")
    size = len(procfs.read("self/cmdline"))
    ctypes.memmove(start, name.ljust(size, b"\0"), size)


def end_with_parent() -> None:
    _prctl(_END_WITH_PARENT, signal.SIGKILL)


def confine(is_test: bool) -> None:
    """Limits the next program to a container's capabilities and system calls."""
    _prctl(_SET_SECCOMP, 2, ctypes.addressof(_filter))
    # In gVisor, a process that lacks one of another's capabilities cannot trace it.
    spared = [_LEASE] if IS_GUEST and is_test else []
    for capability in {*_DROPPED}.difference(spared):
        _prctl(_DROP_CAPABILITY, capability)
    if IS_GUEST:
        keep_only_a_containers_capabilities(*spared)


def keep_only_a_containers_capabilities(*spared: int) -> None:
    kept = sum(1 << each for each in (*_CAPABILITIES, *spared))
    syscalls.call(
        "capset", struct.pack("Ii", _CAPABILITY_VERSION, 0), struct.pack("2I16x", kept, kept)
    )


def _prctl(option: int, first: int, second: int = 0) -> None:
    syscalls.call("prctl", option, ctypes.c_ulong(first), ctypes.c_ulong(second), None, None)


_Line = tuple[int, int, int, int]
_LOAD, _IF_EQUAL, _IF_AT_LEAST, _IF_ANY, _GIVE = 0x20, 0x15, 0x35, 0x45, 0x06
_ALLOW, _IGNORE = 0x7FFF0000, 0x50000
_REFUSE, _LACK = _IGNORE | errno.EPERM, _IGNORE | errno.ENOSYS


def _seccomp_program() -> bytes:
    """With a user namespace of its own, a command would have every capability again."""
    lines: list[_Line] = []
    for architecture, (clone, *refused) in _CALLS.items():
        own = [(_LOAD, 0, 0, 0), (_IF_AT_LEAST, 0, 1, _X32), (_GIVE, 0, 0, _LACK)]
        verdicts = dict.fromkeys(refused, _REFUSE) | {_IO_URING: _LACK, _CLONE3: _LACK}
        for number, verdict in verdicts.items():
            own += (_IF_EQUAL, 0, 1, number), (_GIVE, 0, 0, verdict)
        own += _by_argument(clone, 0, _IF_ANY, NEW_USERS, _REFUSE)
        if IS_GUEST and architecture in _OF_GVISOR:
            own += _gvisors_rules(architecture)
        own.append((_GIVE, 0, 0, _ALLOW))
        lines += (_LOAD, 0, 0, 4), (_IF_EQUAL, 0, len(own), architecture), *own
    return b"".join(struct.pack("HBBI", *line) for line in [*lines, (_GIVE, 0, 0, _LACK)])


def _gvisors_rules(architecture: int) -> list[_Line]:
    *signalling, limit, control, make_at = _OF_GVISOR[architecture]
    lines = _by_argument(limit, 0, _IF_EQUAL, 1, _REFUSE)
    lines += _by_argument(control, 1, _IF_EQUAL, _SET_SIGNAL, _REFUSE)
    lines += _by_argument(make_at, 2, _IF_ANY, stat.S_IFCHR, _REFUSE)
    if architecture in _MKNOD:
        lines += _by_argument(_MKNOD[architecture], 1, _IF_ANY, stat.S_IFCHR, _REFUSE)
    for number in signalling:
        lines += _by_argument(number, 0, _IF_EQUAL, 1, _IGNORE)
    return lines


def _by_argument(number: int, argument: int, test: int, value: int, verdict: int) -> list[_Line]:
    """The call `number` gets the verdict if its argument passes the test, and is else allowed."""
    return [
        (_IF_EQUAL, 0, 4, number),
        (_LOAD, 0, 0, 16 + 8 * argument),
        (test, 0, 1, value),
        (_GIVE, 0, 0, verdict),
        (_GIVE, 0, 0, _ALLOW),
    ]


_program = ctypes.create_string_buffer(_seccomp_program())
_filter = ctypes.create_string_buffer(
    struct.pack("HP", len(_program) // 8, ctypes.addressof(_program))
)
_KNOWN = (n for n in range(64) if _libc.prctl(_HAS_CAPABILITY, ctypes.c_ulong(n)) >= 0)
_DROPPED = [n for n in _KNOWN if n not in _CAPABILITIES]
for _name in ("mount", "umount2", "syscall", "setns", "unshare", "clone", "pause", "_exit"):
    getattr(_libc, _name)  # Looked up once, and not in every fork.
