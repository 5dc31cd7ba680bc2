"""How busy a worker has been in the last five seconds."""

from collections import deque

_WINDOW_SECONDS = 5.0


class Meter:
    """The rate at which a total of seconds grows, from 0 to 1."""

    def __init__(self) -> None:
        self._samples: deque[tuple[float, float]] = deque()

    def add(self, now: float, total: float) -> None:
        self._samples.append((now, total))
        while len(self._samples) > 2 and self._samples[1][0] <= now - _WINDOW_SECONDS:
            self._samples.popleft()

    @property
    def ratio(self) -> float:
        if len(self._samples) < 2:
            return 0.0
        (began, before), (now, after) = self._samples[0], self._samples[-1]
        return min(1.0, max(0.0, (after - before) / (now - began)))
