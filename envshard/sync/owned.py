"""Slots that a vector or a single env owns, and what the two do alike."""

import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from gymnasium.spaces import Space
from gymnasium.spaces.utils import is_space_dtype_shape_equiv

from envshard.client.steps import check
from envshard.core.slots.state import Slot
from envshard.core.steps.blocks import Answers, Owner
from envshard.errors import UsageError
from envshard.formats import spaces, values
from envshard.formats.entries import Call
from envshard.protocol import messages as m
from envshard.sync.session import BlockingSession


class OwnedSlots:
    def __init__(
        self,
        session: BlockingSession,
        owner: Owner,
        open_slots: Callable[[], list[Slot]],
        pool: Any,
        observations_differ: bool = False,
    ) -> None:
        self.pool = pool  # Keeps the pool alive, since a pool closes when it is dropped.
        self.session, self.owner = session, owner
        core, answers = session.core, Answers()
        self._finalizer = weakref.finalize(
            self, session.driver.post, lambda: core.slots.release([*owner.slots.values()])
        )
        try:
            with session:
                for slot in open_slots():
                    core.ask(slot, m.Describe(0, 0, False), answers)
                session.wait(lambda: len(answers) == len(owner.slots) or _any_failed(answers))
            described = [check(answers[index]) for index in sorted(answers)]
            kinds = {each.spaces for each in described}
            built = {each: [*map(spaces.build, values.decode(each))] for each in kinds}
            for index, each in enumerate(described):
                if each.spaces != (first := described[0].spaces):
                    _check_alike(index, built[each.spaces], built[first], observations_differ)
            session.driver.show_warnings()
        except BaseException:
            self.close(wait=False)
            raise
        self.details: dict[str, Any] = values.decode(described[0].details)
        self.observation_spaces: list[Space[Any]] = [built[each.spaces][0] for each in described]
        self.observation_space, self.action_space = built[described[0].spaces]

    def check_open(self) -> None:
        if not self.owner.slots:
            raise UsageError("the env is closed")

    def settle(self, indices: Sequence[int]) -> None:
        """Inside the session: wait for earlier requests, whose outcomes go where they were sent."""
        waiting = [self.owner.slots[index] for index in indices]

        def settled() -> bool:
            while waiting and not waiting[-1].is_busy:
                waiting.pop()
            return not waiting

        if not settled():
            self.session.wait(settled, is_last=False)
            self.check_open()
        if self.owner.is_unsettled:
            self.owner.is_unsettled = any(slot.is_busy for slot in self.owner.slots.values())

    def call(self, indices: Sequence[int], request: Callable[[int], Call]) -> list[Any]:
        self.check_open()
        calls = {index: request(index) for index in indices}
        with self.session:
            self.settle(indices)
            answers = self._ask(calls)
        self.session.driver.show_warnings()
        return [answers[index] for index in indices]

    def _ask(self, asked: Mapping[int, Call | m.Save]) -> Answers:
        """Each call has its own `Answers`, so an interrupted call's outcome reaches nobody."""
        answers = Answers()
        for index, item in asked.items():
            self.session.core.ask(self.owner.slots[index], item, answers)
        before, self.owner.is_unsettled = self.owner.is_unsettled, True
        self.session.wait(lambda: len(answers) == len(asked) or not self.owner.slots)
        self.check_open()  # A signal handler may have closed the env.
        self.owner.is_unsettled = before
        return answers

    def save(self, describe: Callable[[], Any]) -> bytes:
        """`describe` gives what the vector or the env itself holds, once nothing is in flight."""
        self.check_open()
        with self.session:
            self.settle([*self.owner.slots])
            core, slots = self.session.core, [*self.owner.slots.values()]
            self._ask({s.index: m.Save(0, 0, False) for s in slots if core.lacks_fresh_snapshot(s)})
            data = core.save(slots, describe())
        self.session.driver.show_warnings()
        return data

    def close(self, wait: bool = True) -> None:
        """Returns once the envs that were in no call have been closed."""
        session, slots = self.session, [*self.owner.slots.values()]
        if session.is_interrupted:  # A `__del__` is closing; the slots are released later.
            self._finalizer()
        # If the finalizer has run, its posted release needs the slots.
        if not self._finalizer.detach():
            return
        if session.driver.is_ours and not session.driver.closed:
            with session:
                instances = session.core.slots.release_and_confirm(slots)
                if instances and wait:
                    session.wait(lambda: not any(h.number in h.link.closing for h in instances))
        self.owner.slots.clear()


def _check_alike(index: int, own: list[Any], first: list[Any], observations_differ: bool) -> None:
    fits = False
    with suppress(NotImplementedError, TypeError):  # For a space that Gymnasium cannot compare.
        fits = own[1] == first[1] and is_space_dtype_shape_equiv(own[0], first[0])
    if not (fits and observations_differ):
        hint = ', or pass observation_mode="different"' if fits else ""
        raise ValueError(f"env {index} has other spaces than env 0; check its kwargs{hint}")


def _any_failed(answers: Answers) -> bool:
    return any(issubclass(kind, Exception) for kind in set(map(type, answers.values())))
