"""Finds the request that keeps crashing or hanging workers, so that only its episode is lost.

A supervisor names the slot whose call ended its worker, if it knows. When it does not, or a whole
shard dies, each request that was in flight becomes a suspect, and the next shard announces each
suspect before running it. Where one call runs at a time, that names the culprit of the next death.

Where calls overlap, the announcements only narrow the group. So suspects are then retried in waves,
each a sixteenth of those that were running, until one is left. The last suspect is run alone before
it is blamed: 500 calls come down to one after four deaths, and the fifth death is the proof.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import TypeVar

from envshard.errors import Cause

T = TypeVar("T")

_MAX_STRIKES = 2
_MAX_UNEXPLAINED = 8
_WAVES = 16


@dataclass(frozen=True)
class CrashHistory:
    strikes: int = 0
    unexplained: int = 0
    wave: int | None = None  # How many such suspects may be in flight on a shard at once.
    alone: bool = False  # The request must run with no other call beside it.
    # How the request surely ended an env, if it did. `offence` says so in words.
    cause: Cause = "shard"
    offence: str = ""

    @property
    def is_proven(self) -> bool:
        return self.strikes >= _MAX_STRIKES or self.unexplained >= _MAX_UNEXPLAINED


def after_death(
    in_flight: Mapping[int, CrashHistory | None],
    running: list[int],
    culprit: int | None,
    overlaps: bool,
) -> dict[int, CrashHistory]:
    """Returns the histories that this death changes, by slot number.

    `running` are the slots that the shard had announced. `culprit` is None if the shard named none.
    """
    before = {number: each or CrashHistory() for number, each in in_flight.items()}
    if culprit is None:
        culprit = next((each for each in running if before[each].alone or not overlaps), None)
    if culprit is not None:
        found = before.get(culprit)
        return {culprit: replace(found, strikes=found.strikes + 1)} if found else {}
    after = {n: replace(each, unexplained=each.unexplained + 1) for n, each in before.items()}
    # The culprit was running at every death, so it is among the slots with the highest count.
    most = max((after[number].unexplained for number in running), default=0)
    prime = [number for number in running if after[number].unexplained == most]
    for number in prime:
        after[number] = replace(after[number], wave=max(1, len(prime) // _WAVES))
        if len(prime) == 1:
            after[number] = replace(after[number], strikes=after[number].strikes + 1, alone=True)
    return after


def next_wave(
    waiting: Iterable[tuple[T, CrashHistory]], in_flight: Iterable[CrashHistory]
) -> Iterator[T]:
    """Yields the suspects that may be sent now, among those that wait for one shard."""
    counts = Counter(each.unexplained for each in in_flight)
    for suspect, crashes in waiting:
        if counts[crashes.unexplained] < (crashes.wave or 1):
            counts[crashes.unexplained] += 1
            yield suspect
