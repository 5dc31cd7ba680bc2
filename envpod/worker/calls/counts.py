"""Counts a shard's steps, resets, errors and episodes, and adds them to the vitals."""

import math
from typing import Any

from envpod import vitals as v

# Compiled, these names cost less than a module's attributes.
_STEPS, _RESETS, _ERRORS = v.STEPS, v.RESETS, v.ERRORS
_EPISODES, _EPISODE_STEPS, _INFINITY = v.EPISODES, v.EPISODE_STEPS, math.inf
_POSITIVE, _NEGATIVE = v.POSITIVE_RETURNS, v.NEGATIVE_RETURNS


class Counts:
    """What all of a shard's runners have done, and the vitals do not show yet."""

    def __init__(self, vitals: v.Vitals) -> None:
        self.steps = self.resets = self.errors = self.tool_errors = 0
        self.snapshots: list[tuple[float, int]] = []  # Seconds and bytes.
        self.endings: list[tuple[int, float]] = []  # Lengths and returns.
        self._vitals = vitals

    def take(self) -> tuple[Any, ...]:
        """Empties an isolated instance's counts, and returns them for the worker's `add`."""
        taken = self.steps, self.resets, self.errors, self.tool_errors, self.snapshots, self.endings
        self.steps = self.resets = self.errors = self.tool_errors = 0
        self.snapshots, self.endings = [], []
        return taken

    def add(self, taken: tuple[Any, ...], cpu_seconds: float) -> None:
        steps, resets, errors, tool_errors, snapshots, endings = taken
        self.steps += steps
        self.resets += resets
        self.errors += errors
        self.tool_errors += tool_errors
        self.snapshots.extend(snapshots)
        self.endings.extend(endings)
        self._vitals[v.INSTANCE_CPU_SECONDS] += cpu_seconds

    def flush(self) -> None:
        steps, resets, errors = self.steps, self.resets, self.errors
        self._vitals[_STEPS] += steps
        self._vitals[_RESETS] += resets
        self._vitals[_ERRORS] += errors
        self.steps -= steps  # Another thread may have counted more meanwhile.
        self.resets -= resets
        self.errors -= errors
        if tool_errors := self.tool_errors:
            self._vitals[v.TOOL_ERRORS] += tool_errors
            self.tool_errors -= tool_errors
        while self.endings:
            length, total = self.endings.pop()
            self._vitals[_EPISODES] += 1
            self._vitals[_EPISODE_STEPS] += length
            if 0 < abs(total) < _INFINITY:
                self._vitals[_POSITIVE if total > 0 else _NEGATIVE] += abs(total)
        while self.snapshots:
            seconds, size = self.snapshots.pop()
            self._vitals[v.SNAPSHOTS] += 1
            self._vitals[v.SNAPSHOT_SECONDS] += seconds
            self._vitals[v.SNAPSHOT_BYTES] += size
