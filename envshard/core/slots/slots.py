"""Takes each slot from a request to its next step, whatever state the slot is in.

`replies.py` handles the shards' replies, `losses.py` an instance that is gone, and `arrivals.py` a
slot's move into a new instance. Each ends by calling `proceed` here.

Invariants:
- A request is answered once. It is sent only to an instance that has replayed the whole journal.
- The journal holds exactly the requests that were answered.
- A live instance is given up only after its successor has passed its check, or between episodes.
"""

import logging
from collections import Counter, deque
from collections.abc import Callable, Iterable, Sequence

from envshard.core.history.rebuild import Reason, Rebuild
from envshard.core.info import Stats
from envshard.core.shards.link import Link
from envshard.core.slots import moves, outcomes
from envshard.core.slots.blame import CrashHistory
from envshard.core.slots.instances import RemoteInstances, enter
from envshard.core.slots.placement import Placement
from envshard.core.slots.state import Claim, Nowhere, Placing, RemoteInstance, Saving, Slot
from envshard.core.steps import notes
from envshard.core.steps.blocks import Advance, Request
from envshard.core.steps.flights import Flights
from envshard.errors import Cause, EpisodeLost, as_text
from envshard.protocol import messages as m

log = logging.getLogger("envshard")

_MAX_WARNINGS = 1024


class Slots:
    def __init__(
        self, placement: Placement, flights: Flights, clock: Callable[[], float], timeout: float
    ) -> None:
        self.stats, self.instances = Stats(), RemoteInstances(placement, flights)
        self.warnings: deque[str] = deque(maxlen=_MAX_WARNINGS)  # Not yet shown to the caller.
        self.replayable = True
        self.untold_losses: Counter[Cause] = Counter()  # Not yet sent to a shard's metrics.
        self.usable: list[Link] = []
        self.arrived: list[Slot] = []  # Slots that have their first instance and an unsent request.
        self.placement = placement
        self._clock, self._timeout = clock, timeout

    def claim(self, claim: Claim, reason: Reason | None = None) -> None:
        """With a reason, each slot is then rebuilt from its journal."""
        for slot in claim.slots:
            enter(slot, Placing(claim, reason and Rebuild(reason, slot.journal)))
        self.placement.add(claim)

    def place(self, slot: Slot, reason: Reason | None = None) -> None:
        claim = Claim([slot], self._clock(), self._timeout, urgent=True)
        self.claim(claim, reason or recovery_of(slot))

    def place_again(
        self, slot: Slot, rebuild: Rebuild, former: RemoteInstance | None, link: Link
    ) -> None:
        """For another try of a rebuild that has failed on `link`."""
        claim = Claim([slot], self._clock(), self._timeout, not former, optional=bool(former))
        enter(slot, Placing(claim, rebuild, former))
        if not former:
            self.placement.add(claim)
        elif not self.placement.open(claim, [link]):
            enter(slot, former)
            self.proceed(slot)

    def ask(self, slot: Slot, request: Request) -> None:
        """For a request of this slot alone, which may have to wait."""
        slot.request = request
        self.proceed(slot)

    def proceed(self, slot: Slot, is_saved: bool = False) -> None:
        """Do the next thing that the slot's state allows. Safe to call at any time."""
        outcomes.report_loss(slot)
        state, request = slot.state, slot.request
        if state is Nowhere.UNPLACED:
            if request or slot.journal.runs:
                self.place(slot)
        elif isinstance(state, RemoteInstance) and not state.flight:
            state.link.leaving.discard(state.number)
            self.instances.next_waves.pop(state, None)
            if state.link.draining and self._leave(state, is_saved):
                return
            if request:
                if state.link.draining and isinstance(request.item, Advance):
                    request.item.then_reset = False  # The next episode belongs on another shard.
                self.instances.send(request, state)

    def release_and_confirm(self, slots: Sequence[Slot]) -> list[RemoteInstance]:
        """Returns the instances that stay in their link's `closing` until their env is closed."""
        idle = [s.state for s in slots if isinstance(s.state, RemoteInstance) and not s.is_busy]
        instances = [instance for instance in idle if instance.link.expect_closing(instance.number)]
        self.release(slots)
        return instances

    def release(self, slots: Iterable[Slot]) -> None:
        broken: dict[Claim, list[Slot]] = {}
        for slot in slots:
            if slot.state is Nowhere.CLOSED:
                continue
            if isinstance(slot.state, Placing) and slot.state.claim not in broken:
                broken[slot.state.claim] = self.placement.cancel(slot.state.claim)
            self.instances.vacate(slot, Nowhere.CLOSED)
            slot.request = slot.loss = None
            if slot.owner.capture:
                slot.owner.capture.note(slot.index, notes.Closed())
            del slot.owner.slots[slot.index]
            slot.owner.log.forget(slot.index)
        for claim, members in broken.items():
            if others := [slot for slot in members if slot.state is not Nowhere.CLOSED]:
                self.claim(Claim(others, claim.since, claim.timeout, claim.urgent))

    def give_up(self, claim: Claim, error: Exception) -> None:
        for slot in self.placement.cancel(claim):
            enter(slot, Nowhere.UNPLACED)
            outcomes.answer(slot, error)

    def lose(self, slot: Slot, why: str, cause: Cause | None = None) -> None:
        crashes = slot.crashes or CrashHistory()
        if crashes.offence not in why and not cause:
            why = f"in its own call, {crashes.offence}; then {why}"
        cause = cause or crashes.cause
        slot.loss = EpisodeLost(f"{slot} is lost: {why}", cause=cause, **outcomes.evidence(slot))
        log.warning("%s", slot.loss)
        self.count_loss(cause)
        if slot.owner.capture:
            outcomes.note_failure(slot, slot.request, slot.loss)
        slot.journal.forget_episodes()
        slot.pinned, slot.stays, slot.crashes = False, False, None
        if outcomes.what_is_asked(slot) == "call" and not self.replayable:
            outcomes.answer(slot, slot.loss)  # The call may have run already.

    def count_loss(self, cause: Cause) -> None:
        self.stats.lost += 1
        self.untold_losses[cause] += 1
        self.placement.is_due = True

    def tell_losses(self) -> None:
        for link in self.usable:
            if self.untold_losses and link.usable:
                link.outbox += [m.Lost(*each) for each in self.untold_losses.items()]
                self.untold_losses.clear()

    def warn(self, message: str | None) -> None:
        if message := as_text(message or "", one_line=True):
            log.warning("%s", message)
            self.warnings.append(message)

    # Moving by choice.

    def leave_draining(self, links: Iterable[Link]) -> None:
        for link in links:
            instances = self.instances.on(link) if link.draining else []
            for instance in instances:
                instance.slot.owner.blocks = None
            for instance in instances:
                if not any(each.room > 0 for each in self.usable):
                    break
                if instance not in self.instances.next_waves:
                    self.proceed(instance.slot)

    def even_out(self, slot: Slot, is_saved: bool = False) -> None:
        instance = slot.state
        if not isinstance(instance, RemoteInstance) or not self.replayable or slot.stays:
            return
        instance.link.leaving.discard(instance.number)
        target = moves.lighter_shard(instance, self.usable)
        if target and moves.can_move(instance, replayable=True):
            instance.link.leaving.add(instance.number)
            self._move(instance, [target], is_saved)

    def _leave(self, instance: RemoteInstance, is_saved: bool) -> bool:
        """Start to take the slot off a draining shard, if that can be done now."""
        slot = instance.slot
        if not (targets := moves.destinations(instance, self.usable)):
            return False
        if moves.can_move(instance, self.replayable) or not slot.journal.has_begun:
            self._move(instance, targets, is_saved)
        elif outcomes.what_is_asked(slot) == "reset":
            slot.journal.forget_episodes()
            self.warn(
                f"{slot} gets a fresh env, because {instance.link.name} is draining and its own "
                "cannot be rebuilt; state that outlives a reset "
                + ("is as it was last noted" if slot.journal.lasting else "starts again")
            )
            slot.pinned = False
            self.instances.evict(slot)
            self.place(slot)
        else:
            return False
        return True

    def _move(self, instance: RemoteInstance, targets: list[Link], is_saved: bool) -> None:
        slot = instance.slot
        if instance.link.snapshots != "never" and slot.journal.has_begun and not is_saved:
            enter(slot, Saving(instance))
            self.instances.send(Request(m.Save(0, 0, False)), instance)
            return
        claim = Claim([slot], self._clock(), self._timeout, optional=True)
        rebuild = Rebuild(Reason.MOVE, slot.journal, may_restart=instance.link.draining)
        if rebuild.plan.restarts and not instance.link.draining:
            slot.stays = True
            return
        enter(slot, Placing(claim, rebuild, instance))
        self.placement.open(claim, targets)


def recovery_of(slot: Slot) -> Reason:
    return Reason.RECOVERY if slot.journal.runs else Reason.FRESH
