"""A vector's steps and resets, from when they are sent until the caller has their outcomes.

All of it runs inside the session.
"""

from collections.abc import Sequence
from operator import attrgetter

from msgspec.structs import replace

from envshard.core.convoy import Columns, Convoy
from envshard.core.slot import Inbox
from envshard.errors import EpisodeLost
from envshard.sync.held import Held
from envshard.wire import messages as m
from envshard.wire import values

_ONLY_RESULTS = {m.Result}
_row = attrgetter("observation", "reward", "terminated", "truncated", "info", "restart")


class Flight:
    def __init__(self, held: Held, same_step: bool, raises_on_loss: bool) -> None:
        self.owed: set[int] = set()  # Sent, and not yet handed to the caller.
        self.ready = Inbox()  # Of those, the whole outcomes, in the order in which they came.
        self.lost: dict[int, EpisodeLost] = {}  # Of those, the ones that a loss came into.
        self.observations = [b""] * len(held.slots)  # The last that the caller has.
        self._held, self._session, self._core = held, held.session, held.session.core
        self._same_step, self._raises_on_loss = same_step, raises_on_loss
        self._inbox = Inbox()
        self._resetting: dict[int, m.Reset] = {}
        self._finals: dict[int, m.Result] = {}  # Last steps that wait for their same-step reset.
        self._reset_failed = False
        self._convoy: Convoy | None = None
        self._in_lockstep = True  # Whether the last wait was for all, which a convoy needs.

    def step(self, envs: Sequence[int], actions: list[bytes]) -> None:
        slots, whole = self._held.slots, type(envs) is range
        if not whole:
            slots = [slots[index] for index in envs]
        if self._held.interrupted:
            self._held.settle(slots)
        self.owed.update(envs)
        if whole and not (self._convoy and self._convoy.active):
            self._convoy = self._core.convoy(slots, self._inbox) if self._in_lockstep else None
        if whole and self._convoy:
            self._convoy.send(actions, self._same_step)
        else:
            self._core.step(slots, actions, self._inbox, self._same_step)

    def reset(self, resets: dict[int, m.Reset]) -> None:
        self._held.settle([self._held.slots[index] for index in resets])
        self.owed.update(resets)
        self._reset_failed = False
        for index, request in resets.items():
            self._start_reset(index, request)

    def wait_for_all(self) -> None:
        self._in_lockstep = True
        self._session.wait(self._has_all)

    def wait(self, count: int, timeout: float | None = None) -> None:
        """As `wait_for_all`, but the outcomes are sure to be in `ready`."""
        self._in_lockstep = False
        self._held.slots[0].leave_convoy()
        self._session.wait(lambda: self._sort() >= count, timeout)

    def wait_for_resets(self) -> None:
        """Stops at the first failure, since each of the others may cost two workers as well."""
        self._session.wait(lambda: self._sort() == len(self.owed) or self._reset_failed)

    def wait_for(self, envs: Sequence[int]) -> None:
        if wanted := self.owed.intersection(envs):
            self._held.slots[0].leave_convoy()
            self._session.wait(lambda: self._sort() > 0 and wanted <= self.ready.keys())

    def columns(self, envs: Sequence[int]) -> Columns | None:
        """These envs' results, field by field, or None if one of them failed."""
        if self._convoy and self._convoy.in_flight:
            return self._convoy.columns()
        outcomes = [self.ready[index] for index in envs]
        if set(map(type, outcomes)) != _ONLY_RESULTS:
            return None
        return list(zip(*map(_row, outcomes), strict=True))

    def hand_over(self, envs: Sequence[int]) -> None:
        if self._convoy and self._convoy.in_flight:
            self._convoy.end_round()
        if len(envs) == len(self.owed):
            self.owed.clear()
            self._inbox.clear()  # A signal handler may have disbanded the convoy meanwhile.
            self.ready.clear()
            self.lost.clear()
            return
        for index in envs:
            self.owed.remove(index)
            del self.ready[index]
            self.lost.pop(index, None)

    def _has_all(self) -> bool:
        if self._convoy and self._convoy.in_flight:
            return not self._convoy.missing
        return self._sort() == len(self.owed)

    def _sort(self) -> int:
        """Take in what has arrived. Returns how many outcomes are ready."""
        inbox = self._inbox
        while inbox:
            usual = not (self._same_step or self._resetting)
            if usual and set(map(type, inbox.values())) == _ONLY_RESULTS:
                self.ready.update(inbox)
                inbox.clear()
                break
            arrived = list(inbox.items())
            inbox.clear()
            for index, outcome in arrived:
                if index in self._resetting:
                    self._on_reset(index, outcome)
                else:
                    self._on_step(index, outcome)
            self._session.driver.flush()
        return len(self.ready)

    def _on_step(self, index: int, outcome: m.Result | Exception) -> None:
        if isinstance(outcome, EpisodeLost) and not self._raises_on_loss:
            self.lost[index] = outcome
            last = self.observations[index]
            outcome = m.Result(0, 0, last, 0.0, False, True, values.EMPTY_DICT, 0)
        if isinstance(outcome, Exception) or outcome.restart or not self._same_step:
            self.ready[index] = outcome
        elif outcome.terminated or outcome.truncated:  # Its shard is gone or leaving.
            self._finals[index] = outcome
            self._start_reset(index, m.plain_reset())
        else:
            self.ready[index] = outcome

    def _on_reset(self, index: int, outcome: m.Result | Exception) -> None:
        request = self._resetting.pop(index)
        if isinstance(outcome, EpisodeLost) and not self._raises_on_loss:
            self.lost[index] = outcome
            self._start_reset(index, request)
            return
        final = self._finals.pop(index, None)
        if isinstance(outcome, Exception):
            self._reset_failed = True
        elif final:
            outcome = replace(final, restart=outcome)
        self.ready[index] = outcome

    def _start_reset(self, index: int, request: m.Reset) -> None:
        self._resetting[index] = request
        self._core.submit(self._held.slots[index], request, self._inbox)
