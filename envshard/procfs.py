"""Reads /proc. A sandbox's first process uses this module too, so it imports little."""

import mmap
import os
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

# Measures of memory, as fields of smaps_rollup.
PRIVATE = b"Private_Clean:", b"Private_Dirty:"  # Pages that no other process maps.
SHARE = b"Pss_Anon:", b"Pss_Shmem:"  # Pages that several processes map count once in the sum.


class Process(NamedTuple):
    pid: int
    threads: int
    resident_bytes: int
    name: str


def read(path: str) -> bytes:
    """Returns b"" if the file's process has just ended."""
    try:
        with open(f"/proc/{path}", "rb", buffering=0) as file:
            return file.readall()
    except OSError:
        return b""


def names(folder: str) -> list[str]:
    with suppress(OSError):
        return os.listdir(f"/proc/{folder}")
    return []


def children(pid: int) -> list[int]:
    lists = (read(f"{pid}/task/{thread}/children") for thread in names(f"{pid}/task"))
    return [int(each) for listed in lists for each in listed.split()]


def running(pids: Iterable[int]) -> list[Process]:
    """The processes among `pids` that have not ended."""
    found = []
    for pid in pids:
        head, _, rest = read(f"{pid}/stat").rpartition(b")")
        if (fields := rest.split()) and (fields[0] not in b"ZX" or int(fields[17]) > 1):
            name = head.partition(b"(")[2].decode(errors="replace")
            found.append(Process(pid, int(fields[17]), int(fields[21]) * mmap.PAGESIZE, name))
    return found


def hold_more_than(processes: list[Process], limit: int, measure: tuple[bytes, ...]) -> bool:
    # An upper bound that is quick to read.
    if sum(each.resident_bytes for each in processes) <= limit:
        return False
    total = 0
    for each in processes:
        lines = (line.split() for line in read(f"{each.pid}/smaps_rollup").splitlines())
        own = [int(words[1]) for words in lines if words[0] in measure]
        total += 1024 * sum(own) if own else each.resident_bytes
    return total > limit
