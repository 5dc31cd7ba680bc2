"""Episodes while they are being recorded: which are one group, and which keep their steps."""

from collections.abc import Hashable
from typing import Any

import msgspec

from envshard.formats import recordings as stored

_LARGEST_GROUP = 256  # Only for a group that is recognised by its seed.


class OpenEpisode(msgspec.Struct, eq=False):
    """One episode. Its first fields are the columns of `episodes`."""

    key: int
    ending: int
    started: float
    seconds: float
    length: int
    total_reward: float
    shard: str
    code: str
    family: int
    has_steps: int
    details: stored.Details | None = None
    entries: list[stored.EpisodeEntry] | None = None  # Not yet written.
    parts: int = 0
    group: "Group | None" = None
    is_over: bool = False

    def add(self, entry: stored.EpisodeEntry) -> None:
        if self.has_steps:
            self.entries = self.entries or []
            self.entries.append(entry)


class Group(msgspec.Struct, eq=False):
    members: list[OpenEpisode]

    def is_playing(self, now: float) -> bool:
        return any(not each.is_over or each.started + each.seconds > now for each in self.members)


class OpenEpisodes:
    """All of a pool's open episodes, from its vectors and single envs alike."""

    def __init__(self, every: int) -> None:
        self.changed: dict[int, OpenEpisode] = {}  # Since the last write, by their keys.
        self.shared: dict[int, bytes] = {}
        self._every, self._count = every, 0
        self._groups: dict[Hashable, Group] = {}

    def begin(self, key: int, now: float, place: tuple[str, str]) -> OpenEpisode:
        """Begins an episode that is in no group."""
        has_steps = int(self._count % self._every == 0)
        self._count += 1
        episode = self.changed[key] = OpenEpisode(
            key, stored.RUNNING, now, 0, 0, 0.0, *place, 0, has_steps
        )
        return episode

    def begin_alike(
        self, key: int, now: float, place: tuple[str, str], mark: Hashable
    ) -> OpenEpisode:
        """Episodes with one `mark` that overlap in time are a group."""
        group = self._groups.get(mark)
        has_room = group and (type(mark) is int or len(group.members) < _LARGEST_GROUP)
        if group and has_room and group.is_playing(now):
            return self.begin_beside(key, now, place, group.members[0])
        episode = self.begin(key, now, place)
        episode.group = self._groups[mark] = Group([episode])
        return episode

    def begin_beside(
        self, key: int, now: float, place: tuple[str, str], other: OpenEpisode
    ) -> OpenEpisode:
        if not other.family:
            other.family, self.changed[other.key] = other.key, other
        episode = OpenEpisode(
            key, stored.RUNNING, now, 0, 0, 0.0, *place, other.family, other.has_steps
        )
        if other.group:
            other.group.members.append(episode)
        self.changed[key] = episode
        return episode

    def share(self, data: bytes) -> int:
        """Stores the data once, under its digest: a task's episodes have the same large options."""
        self.shared[digest := stored.digest_of(data)] = data
        return digest

    def hand_over(self) -> tuple[list[OpenEpisode], dict[int, Any]]:
        taken, shared, self.changed, self.shared = [*self.changed.values()], self.shared, {}, {}
        self._groups = {
            mark: group
            for mark, group in self._groups.items()
            if not all(each.is_over for each in group.members)
        }
        return taken, shared
