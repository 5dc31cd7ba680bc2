"""Slots that a vector or a single env holds, and what the two do alike."""

import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from gymnasium.spaces import Space

from envshard.core.slot import Inbox, Kind, Slot
from envshard.errors import ProtocolError, UsageError
from envshard.sync.session import Session
from envshard.wire import messages as m
from envshard.wire import spaces, values


class Held:
    def __init__(self, session: Session, kwargs: Sequence[Any], pool: object) -> None:
        self._pool = pool  # A pool closes when it is dropped, which it must not while in use.
        self.session = session
        core, inbox = session.core, Inbox()
        encoded = dict(enumerate(map(core.encode_kwargs, kwargs)))
        requests = [m.Describe(0, 0, False) for _ in kwargs]
        self.slots: list[Slot] = []
        self.interrupted = False  # Whether a call may have been left in flight.
        release = partial(_release, session, self.slots)
        self._finalizer = weakref.finalize(self, session.driver.post, release)
        try:
            with session:
                self.slots += core.open(
                    Kind.VECTOR, encoded, requests, inbox, session.driver.timeout
                )
                session.wait(lambda: len(inbox) == len(kwargs) or _any_failed(inbox))
            described = [check(inbox[index]) for index in sorted(inbox)]
            for index, each in enumerate(described):
                if each.spaces != described[0].spaces:
                    raise ValueError(f"env {index} has other spaces than env 0; check its kwargs")
        except BaseException:
            self.close()
            raise
        self.observation_space: Space[Any]
        self.action_space: Space[Any]
        self.observation_space, self.action_space = map(
            spaces.build, values.decode(described[0].spaces)
        )
        self.details: dict[str, Any] = values.decode(described[0].details)

    def check_open(self) -> None:
        if not self._finalizer.alive:
            raise UsageError("the env is closed")

    def settle(self, slots: Sequence[Slot]) -> None:
        """Inside the session: wait for earlier requests, whose outcomes go where they were sent."""
        waiting = [slot for slot in slots if slot.request is not None]

        def settled() -> bool:
            while waiting and waiting[-1].request is None:
                waiting.pop()
            return not waiting

        self.session.wait(settled)

    def run(self, indices: Sequence[int], request: Callable[[int], m.SlotRequest]) -> list[Any]:
        """Each has an inbox of its own, so an interrupted call's outcome reaches nobody."""
        self.check_open()
        slots, inbox = [self.slots[index] for index in indices], Inbox()
        requests = [request(index) for index in indices]
        with self.session:
            self.settle(slots)
            for slot, each in zip(slots, requests, strict=True):
                self.session.core.submit(slot, each, inbox)
            before, self.interrupted = self.interrupted, True
            self.session.wait(lambda: len(inbox) == len(slots))
            self.interrupted = before
        self.session.driver.show_warnings()
        return [inbox[index] for index in indices]

    def close(self) -> None:
        driver = self.session.driver
        if self._finalizer.detach() and driver.is_ours and not driver.closed:
            with self.session:
                _release(self.session, self.slots)


def check(outcome: Any) -> Any:
    if isinstance(outcome, Exception):
        raise outcome
    return outcome


def returned(outcome: Any) -> Any:
    if not isinstance(check(outcome), m.Returned):
        raise ProtocolError(f"the shard answered a call with {type(outcome).__name__}")
    return values.decode(outcome.value)


def _any_failed(inbox: Inbox) -> bool:
    return any(issubclass(kind, Exception) for kind in set(map(type, inbox.values())))


def _release(session: Session, slots: list[Slot]) -> None:
    if slots and slots[0].claim and not slots[0].rebuild:
        session.core.slots.give_up(slots[0].claim, UsageError("the env is closed"))
    for slot in slots:
        session.core.slots.release(slot)
