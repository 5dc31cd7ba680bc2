"""Finds a user in the sandbox's own /etc/passwd, as Docker does.

It does not ask libc, which would load the sandbox's libraries.
"""

import errno
from typing import NamedTuple

from envshard.sandbox.inside import files


class User(NamedTuple):
    uid: int
    gid: int
    groups: list[int]
    home: str


def find(given: str) -> User:
    """`given` is a name or a number, and may be followed by a colon and a group."""
    user, _, group = given.partition(":")
    accounts = [each for each in _table("/etc/passwd", 6) if each[3].isdecimal()]
    if (account := _entry(accounts, user or "0")) is None:
        uid = _number(user, "user")
        account = (
            ["root", "", "0", "0", "", "/root"] if not uid else ["", "", str(uid), "0", "", "/"]
        )
    groups = _table("/etc/group", 4)
    if group:
        gid = int(entry[2]) if (entry := _entry(groups, group)) else _number(group, "group")
        return User(int(account[2]), gid, [gid], account[5])
    others = [int(each[2]) for each in groups if account[0] and account[0] in each[3].split(",")]
    return User(int(account[2]), int(account[3]), [int(account[3]), *others], account[5])


def _table(path: str, width: int) -> list[list[str]]:
    rows = (line.split(":") for line in files.read_lines(path))
    return [row for row in rows if len(row) >= width and row[2].isdecimal()]


def _entry(table: list[list[str]], key: str) -> list[str] | None:
    return next((row for row in table if key == row[2 if key.isdecimal() else 0]), None)


def _number(name: str, kind: str) -> int:
    if name in ("", "root"):
        return 0
    if not name.isdecimal():
        raise OSError(errno.ESRCH, f"the sandbox has no {kind} {name!r}")
    return int(name)
