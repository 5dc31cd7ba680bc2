"""What a worker is doing, in memory that its supervisor can read even if it hangs or dies."""

import mmap
import os
from typing import Any, get_args

import msgspec

from envshard.protocol.messages import Cause, Usage

(
    BEAT,  # The monotonic time at which the worker last began an env call or a turn of its loop.
    ACTIVITY,
    EXTENDED,  # When the running call last waited for something with a deadline of its own.
    CLIENT,
    SLOT,
    USED,
    WANTED,  # Slots that clients wait for.
    CONNECTIONS,
    CONCURRENCY,
    RUNNING,  # This and the next two are only for a host whose calls overlap.
    OLDEST_CALL,  # When the oldest running call began.
    STUCK,  # Threads that were abandoned in a call.
    STEPS,  # The counters from here on outlive a worker.
    RESETS,
    CALLS,
    CALL_SECONDS,
    OCCUPIED_SECONDS,  # As `CALL_SECONDS`, but it grows while calls run. Only where calls overlap.
    ERRORS,
    TOOL_ERRORS,
    SNAPSHOTS,
    SNAPSHOT_SECONDS,
    SNAPSHOT_BYTES,
    INSTANCE_CPU_SECONDS,  # Of isolated instances.
    ABANDONED_BY_GATEWAYS,  # Slots.
    EPISODES,  # Those that have ended. The next three are sums over these episodes.
    EPISODE_STEPS,
    POSITIVE_RETURNS,  # Split by sign, since a counter of Prometheus must not fall.
    NEGATIVE_RETURNS,
) = _FIELDS = range(28)
LOST = {cause: len(_FIELDS) + at for at, cause in enumerate(get_args(Cause))}

_SIZE = 8 * (len(_FIELDS) + len(LOST))

IDLE, CALLING, MAKING = 0.0, 1.0, 2.0
UNKNOWN = -1.0  # As `CLIENT`: calls are running, and none can be singled out.

Vitals = Any  # A memoryview of doubles, indexed by the names above: a store costs 30 ns.


def attach(fd: int = -1) -> Vitals:
    """Map the file, or private memory if there is none."""
    if fd >= 0:
        os.ftruncate(fd, _SIZE)
    return memoryview(mmap.mmap(fd, _SIZE)).cast("d")


def write_usages(fd: int, usages: list[Usage]) -> None:
    """Writes one line of JSON, after the vitals' numbers."""
    os.pwrite(fd, msgspec.json.encode(usages) + b"\n", _SIZE)


def read_usages(fd: int) -> list[Usage]:
    try:
        return msgspec.json.decode(os.pread(fd, 2**19, _SIZE).partition(b"\n")[0], type=list[Usage])
    except (msgspec.DecodeError, UnicodeDecodeError):  # The line is not written yet, or only half.
        return []
