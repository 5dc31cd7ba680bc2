"""The range of user ids that sandboxes get, and a user namespace with root's rights over them.

As a program, this file runs a command in that namespace, such as the `rm` for a killed shard's
sandboxes. So it imports nothing from EnvShard.
"""

import ctypes
import os
import pwd
import sys
from contextlib import suppress

WHOLE, NOBODY = 65536, 65534
NEW_USERS = 0x10000000

_OF_ROOT = (0x70000000, WHOLE), (32768, 32767)  # No distribution hands out the first range.
_FEWEST = 2000

Map = list[tuple[int, int, int]]
"""Each range is the first id inside the namespace, the first id outside, and the count of ids."""


def find() -> tuple[Map, Map] | None:
    """The maps of user ids and of group ids."""
    users, groups = _find("uid"), _find("gid")
    return (users, groups) if users and groups else None


def enter() -> str:
    """Enters a new user namespace. Returns "", or why the namespace has no range of ids. In that
    case its only user is this process's, mapped to root."""
    user, group, found = os.geteuid(), os.getegid(), find()
    problem = f"the user {user} has no range of ids in /etc/subuid and /etc/subgid"
    if not found:
        _unshare()
    else:
        ours = WHOLE if user == 0 and found[0][0][1] >= WHOLE else 1  # Root reads anyone's files.
        maps = [*found[0], (WHOLE, user, ours)], [*found[1], (WHOLE, group, 1)]
        problem = _unshare_with(*maps)
    if problem and user == 0 and found:
        raise OSError(problem)
    if problem:
        for name, text in (
            ("setgroups", "deny"),
            ("uid_map", f"0 {user} 1"),
            ("gid_map", f"0 {group} 1"),
        ):
            write("self", name, text)
    return problem


def write(process: str | int, name: str, text: str) -> None:
    with open(f"/proc/{process}/{name}", "wb", buffering=0) as file:
        file.write(text.encode())


def read_map(kind: str) -> Map:
    """The map of this process's own namespace."""
    with open(f"/proc/self/{kind}_map", "rb") as file:
        return [(int(a), int(b), int(c)) for a, b, c in map(bytes.split, file)]


def as_text(ids: Map) -> str:
    return "".join(f"{inside} {outside} {count}\n" for inside, outside, count in ids)


def _find(kind: str) -> Map:
    existing = read_map(kind)  # A pod with `hostUsers: false` has only 65,536.
    for first, count in _OF_ROOT if os.geteuid() == 0 else _granted(kind):
        count = min(count, WHOLE)
        if count >= _FEWEST and any(at <= first <= at + n - count for at, _, n in existing):
            if count == WHOLE:
                return [(0, first, count)]
            count = min(count - 1, NOBODY)
            return [(0, first, count), (NOBODY, first + count, 1)]
    return []


def _granted(kind: str) -> list[tuple[int, int]]:
    names = {str(os.geteuid())}
    with suppress(KeyError):
        names.add(pwd.getpwuid(os.geteuid()).pw_name)
    with suppress(OSError, ValueError), open(f"/etc/sub{kind}") as file:
        lines = (line.strip().split(":") for line in file)
        return [(int(line[1]), int(line[-1])) for line in lines if line[0] in names]
    return []


def _unshare() -> None:
    if ctypes.CDLL(None, use_errno=True).unshare(NEW_USERS):
        raise OSError(f"a user namespace was refused: {os.strerror(ctypes.get_errno())}")


def _unshare_with(users: Map, groups: Map) -> str:
    """Only a process outside the namespace can give it a range. Returns what went wrong."""
    (begun, begin), (heard, say) = os.pipe(), os.pipe()
    target = os.readlink("/proc/self")
    if not (helper := os.fork()):
        try:
            os.close(begin)
            os.dup2(say, 2)
            if os.read(begun, 1):
                _map(target, "gid", groups)
                _map(target, "uid", users)
        except OSError as error:
            os.write(2, str(error).encode())
        finally:
            os._exit(0)
    for each in (begun, say):
        os.close(each)
    with open(begin, "wb") as signal:
        _unshare()
        signal.write(b"!")
    os.waitpid(helper, 0)
    with open(heard, errors="replace") as said:
        return said.read().strip()


def _map(target: str, kind: str, ids: Map) -> None:
    if os.geteuid() == 0:
        return write(target, f"{kind}_map", as_text(ids))
    program = f"new{kind}map"
    helper = os.posix_spawnp(program, [program, target, *as_text(ids).split()], os.environ)
    if os.waitpid(helper, 0)[1]:
        raise OSError("")  # The helper has written the reason to stderr.


if __name__ == "__main__":
    enter()
    os.setresuid(0, 0, 0)  # Only root keeps its capabilities across `exec`.
    os.execvp(sys.argv[1], sys.argv[1:])
