"""Whether a request is what keeps ending workers.

A supervisor names the slot whose call ended its worker. When a whole shard dies nobody can, so each
request that was in flight becomes a suspect: the next shard says when it begins to run it.
"""

from dataclasses import dataclass

_MAX_STRIKES = 2
_MAX_UNEXPLAINED = 8


@dataclass
class Suspicion:
    strikes: int = 0
    unexplained: int = 0

    @property
    def is_proven(self) -> bool:
        return self.strikes >= _MAX_STRIKES or self.unexplained >= _MAX_UNEXPLAINED


def after_death(before: Suspicion | None, slot: int, culprit: int | None) -> Suspicion | None:
    """For a request of `slot` that was in flight. `culprit` is None if nobody knows it."""
    if culprit not in (None, slot):
        return before
    before = before or Suspicion()
    return Suspicion(before.strikes + (culprit == slot), before.unexplained + (culprit is None))
