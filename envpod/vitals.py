"""What a worker is doing, in memory that its supervisor can read even if it hangs or dies."""

import mmap
import os
from typing import Any

(
    BEAT,  # The monotonic time at which the worker last began an env call or a turn of its loop.
    ACTIVITY,
    CLIENT,
    SLOT,
    USED,
    CONNECTIONS,
    STEPS,  # The counters from here on outlive a worker.
    RESETS,
    CALLS,
    CALL_SECONDS,
    ERRORS,
) = _FIELDS = range(11)

IDLE, CALLING, MAKING = 0.0, 1.0, 2.0

Vitals = Any  # A memoryview of doubles, indexed by the names above: a store costs 30 ns.


def attach(fd: int = -1) -> Vitals:
    """Map the file, or private memory if there is none."""
    size = 8 * len(_FIELDS)
    if fd >= 0:
        os.ftruncate(fd, size)
    return memoryview(mmap.mmap(fd, size)).cast("d")
