"""Episodes while they are being recorded: which are one group, and which keep their steps."""

from collections.abc import Hashable
from typing import Any

import msgspec

from envshard.formats import recordings as stored

_LARGEST_GROUP = 256  # Of those that are only recognised by their seed.


class Take(msgspec.Struct, eq=False):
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
    kin: "Family | None" = None
    is_over: bool = False
    was_stopped: bool = False  # Abandoned by its trainer, which scores it as far as it went.

    def add(self, entry: stored.EpisodeEntry) -> None:
        if self.has_steps:
            self.entries = self.entries or []
            self.entries.append(entry)


class Family(msgspec.Struct, eq=False):
    members: list[Take]

    def is_playing(self, now: float) -> bool:
        return any(not each.is_over or each.started + each.seconds > now for each in self.members)


class Takes:
    """All of a pool's, from all its holders."""

    def __init__(self, every: int) -> None:
        self.changed: dict[int, Take] = {}  # Since the last write, by their keys.
        self.shared: dict[int, bytes] = {}
        self._every, self._count = every, 0
        self._families: dict[Hashable, Family] = {}

    def begin(self, key: int, now: float, place: tuple[str, str]) -> Take:
        """For an episode that is in no group."""
        has_steps = int(self._count % self._every == 0)
        self._count += 1
        take = self.changed[key] = Take(key, stored.RUNNING, now, 0, 0, 0.0, *place, 0, has_steps)
        return take

    def begin_alike(self, key: int, now: float, place: tuple[str, str], mark: Hashable) -> Take:
        """Episodes with one `mark` that overlap in time are a group."""
        family = self._families.get(mark)
        has_room = family and (type(mark) is int or len(family.members) < _LARGEST_GROUP)
        if family and has_room and family.is_playing(now):
            return self.begin_beside(key, now, place, family.members[0])
        take = self.begin(key, now, place)
        take.kin = self._families[mark] = Family([take])
        return take

    def begin_beside(self, key: int, now: float, place: tuple[str, str], other: Take) -> Take:
        if not other.family:
            other.family, self.changed[other.key] = other.key, other
        take = Take(key, stored.RUNNING, now, 0, 0, 0.0, *place, other.family, other.has_steps)
        if other.kin:
            other.kin.members.append(take)
        self.changed[key] = take
        return take

    def share(self, data: bytes) -> int:
        """A task's options may be large, and all of its episodes have the same."""
        self.shared[digest := stored.digest_of(data)] = data
        return digest

    def hand_over(self) -> tuple[list[Take], dict[int, Any]]:
        taken, shared, self.changed, self.shared = [*self.changed.values()], self.shared, {}, {}
        self._families = {
            mark: family
            for mark, family in self._families.items()
            if not all(each.is_over for each in family.members)
        }
        return taken, shared
