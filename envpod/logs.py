"""The log of a shard or a gateway. Clients cause most of its lines, so their rate is bounded."""

import logging
import os
import sys
from time import monotonic

_LINES, _SECONDS = 10, 60.0


class Throttle(logging.Filter):
    """Passes ten warnings of each kind a minute, and later says how many were left out."""

    def __init__(self) -> None:
        super().__init__()
        self._windows: dict[tuple[str, int], tuple[float, int]] = {}  # By where it was logged.

    def filter(self, record: logging.LogRecord) -> bool:
        if record.levelno < logging.WARNING:
            return True
        kind, now = (record.pathname, record.lineno), monotonic()
        began, count = self._windows.get(kind, (now, 0))
        if now >= began + _SECONDS:
            if count > _LINES:
                record.msg = f"{record.msg} ({count - _LINES} more of this kind were left out)"
            began, count = now, 0
        self._windows[kind] = began, count + 1
        return count < _LINES


def configure(*loggers: str) -> None:
    """Leaves the root logger alone, since in a worker that logger is the env's."""
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
    handler.addFilter(Throttle())
    level = os.environ.get("ENVSHARD_LOG_LEVEL", "info").upper()
    for name in loggers:
        logger = logging.getLogger(name)
        logger.handlers, logger.propagate = [handler], False
        logger.setLevel(level if name.startswith("env") else logging.WARNING)
