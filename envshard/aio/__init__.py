"""The asyncio client: many independent episodes, each at its own pace."""

from envshard.aio.episode import Episode, Group
from envshard.aio.opening import Opening
from envshard.aio.pool import Pool, connect, local

__all__ = ["Episode", "Group", "Opening", "Pool", "connect", "local"]
