"""With as many local workers as CPUs, Linux often wakes two on one CPU, where they run in turn."""

import os
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")


def on_own_cpu(wait: Callable[[float], T], index: int) -> Callable[[float], T]:
    """Bound to the CPU only while it waits, so that envs, their threads and children use any."""
    allowed = sorted(os.sched_getaffinity(0))
    own = [allowed[index % len(allowed)]]

    def bound(timeout: float) -> T:
        if not timeout:
            return wait(0)
        try:
            os.sched_setaffinity(0, own)
        except OSError:  # It is not permitted, or that CPU has been taken away.
            return wait(timeout)
        ready = wait(timeout)
        os.sched_setaffinity(0, allowed)
        return ready

    return bound
