"""Takes each slot from a request to its next step, whatever state the slot is in.

`replies.py` takes what shards say of slots, `losses.py` what happens when a home is gone, and
`arrivals.py` a slot's way into a new home. Each ends by calling `proceed` here.

Invariants:
- A request is answered once. It is sent only to a home that has replayed the whole journal.
- The journal holds exactly the requests that were answered.
- A live home is given up only after its successor has checked, or between episodes.
"""

import logging
from collections import Counter, deque
from collections.abc import Callable, Iterable, Sequence

from envshard.core.history.rebuild import Reason, Rebuild
from envshard.core.info import Stats
from envshard.core.shards.link import Link
from envshard.core.slots import moves, outcomes
from envshard.core.slots.blame import Suspicion
from envshard.core.slots.instances import Homes, enter
from envshard.core.slots.placement import Placement
from envshard.core.slots.state import Claim, Home, Nowhere, Placing, Saving, Slot
from envshard.core.steps import notes
from envshard.core.steps.blocks import Advance, Request
from envshard.core.steps.flights import Flights
from envshard.errors import Cause, EpisodeLost
from envshard.protocol import messages as m

log = logging.getLogger("envshard")

_MAX_WARNINGS = 1024


class Slots:
    def __init__(
        self, placement: Placement, flights: Flights, clock: Callable[[], float], timeout: float
    ) -> None:
        self.stats, self.homes = Stats(), Homes(placement, flights)
        self.warnings: deque[str] = deque(maxlen=_MAX_WARNINGS)  # Not yet shown to the caller.
        self.replayable = True
        self.untold_losses: Counter[Cause] = Counter()  # No shard's metrics have them yet.
        self.usable: list[Link] = []
        self.arrived: list[Slot] = []  # In their first homes, and not yet sent their requests.
        self.placement = placement
        self._clock, self._timeout = clock, timeout

    def claim(self, claim: Claim, reason: Reason | None = None) -> None:
        """With a reason, each slot is then rebuilt from its journal."""
        for slot in claim.slots:
            enter(slot, Placing(claim, reason and Rebuild(reason, slot.journal.replay())))
        self.placement.add(claim)

    def find_home(self, slot: Slot, reason: Reason | None = None) -> None:
        claim = Claim([slot], self._clock(), self._timeout, urgent=True)
        self.claim(claim, reason or recovery_of(slot))

    def ask(self, slot: Slot, request: Request) -> None:
        """For a request of this slot alone, which may have to wait."""
        slot.request = request
        self.proceed(slot)

    def proceed(self, slot: Slot, is_saved: bool = False) -> None:
        """Do the next thing that the slot's state allows. Safe to call at any time."""
        outcomes.report_loss(slot)
        state, request = slot.state, slot.request
        if state is Nowhere.HOMELESS:
            if request or slot.journal.runs:
                self.find_home(slot)
        elif isinstance(state, Home) and not state.flight:
            state.link.leaving.discard(state.number)
            self.homes.next_waves.pop(state, None)
            if state.link.draining and self._leave(state, is_saved):
                return
            if request:
                if state.link.draining and isinstance(request.item, Advance):
                    request.item.then_reset = False  # The next episode belongs on another shard.
                self.homes.send(request, state)

    def release_and_confirm(self, slots: Sequence[Slot]) -> list[Home]:
        """Returns the homes that stay in their link's `closing` until their env is closed."""
        idle = [s.state for s in slots if isinstance(s.state, Home) and not s.is_busy]
        homes = [home for home in idle if home.link.expect_closing(home.number)]
        self.release(slots)
        return homes

    def release(self, slots: Iterable[Slot]) -> None:
        broken: dict[Claim, list[Slot]] = {}
        for slot in slots:
            if slot.state is Nowhere.CLOSED:
                continue
            if isinstance(slot.state, Placing) and slot.state.claim not in broken:
                broken[slot.state.claim] = self.placement.cancel(slot.state.claim)
            self.homes.vacate(slot, Nowhere.CLOSED)
            slot.request = slot.loss = None
            if slot.holder.tape:
                slot.holder.tape.note(slot.index, notes.Closed())
            del slot.holder.slots[slot.index]
            slot.holder.log.forget(slot.index)
        for claim, members in broken.items():
            if others := [slot for slot in members if slot.state is not Nowhere.CLOSED]:
                self.claim(Claim(others, claim.since, claim.timeout, claim.urgent))

    def give_up(self, claim: Claim, error: Exception) -> None:
        for slot in self.placement.cancel(claim):
            enter(slot, Nowhere.HOMELESS)
            outcomes.answer(slot, error)

    def lose(self, slot: Slot, why: str, cause: Cause | None = None) -> None:
        self.stats.lost += 1
        suspicion = slot.suspicion or Suspicion()
        if suspicion.offence not in why and not cause:
            why = f"in its own call, {suspicion.offence}; then {why}"
        cause = cause or suspicion.cause
        slot.loss = EpisodeLost(f"{slot} is lost: {why}", cause=cause, **outcomes.evidence(slot))
        log.warning("%s", slot.loss)
        self.untold_losses[cause] += 1
        self.placement.is_due = True
        if slot.holder.tape:
            outcomes.note_failure(slot, slot.request, slot.loss)
        slot.journal.forget_episodes()
        slot.pinned, slot.suspicion = False, None
        if outcomes.what_is_asked(slot) == "call" and not self.replayable:
            outcomes.answer(slot, slot.loss)  # It may have run.

    def tell_losses(self) -> None:
        for link in self.usable:
            if self.untold_losses and link.usable:
                link.outbox += [m.Lost(*each) for each in self.untold_losses.items()]
                self.untold_losses.clear()

    def warn(self, message: str | None) -> None:
        if message:
            log.warning("%s", message)
            self.warnings.append(message)

    # Moving by choice.

    def leave_draining(self, links: Iterable[Link]) -> None:
        for link in links:
            homes = self.homes.on(link) if link.draining else []
            for home in homes:
                home.slot.holder.blocks = None
            for home in homes:
                if not any(each.room > 0 for each in self.usable):
                    break
                if home not in self.homes.next_waves:
                    self.proceed(home.slot)

    def even_out(self, slot: Slot, is_saved: bool = False) -> None:
        if isinstance(home := slot.state, Home) and self.replayable:
            home.link.leaving.discard(home.number)
            if (target := moves.lighter_shard(home, self.usable)) and moves.can_move(home, True):
                home.link.leaving.add(home.number)
                self._move(home, [target], is_saved)

    def _leave(self, home: Home, is_saved: bool) -> bool:
        """Start to take the slot off a draining shard, if that can be done now."""
        slot = home.slot
        if not (targets := moves.refuges(home, self.usable)):
            return False
        if moves.can_move(home, self.replayable) or not slot.journal.has_begun:
            self._move(home, targets, is_saved)
        elif outcomes.what_is_asked(slot) == "reset":
            self.warn(
                f"{slot} gets a fresh env, because {home.link.name} is draining and its own "
                "cannot be rebuilt; state that outlives a reset starts again"
            )
            slot.journal.forget_episodes()
            slot.pinned = False
            self.homes.evict(slot)
            self.find_home(slot)
        else:
            return False
        return True

    def _move(self, home: Home, targets: list[Link], is_saved: bool) -> None:
        slot = home.slot
        if home.link.snapshots != "never" and slot.journal.has_begun and not is_saved:
            enter(slot, Saving(home))
            self.homes.send(Request(m.Save(0, 0, False)), home)
            return
        claim = Claim([slot], self._clock(), self._timeout, optional=True)
        enter(slot, Placing(claim, Rebuild(Reason.MOVE, slot.journal.replay()), home))
        self.placement.open(claim, targets)


def recovery_of(slot: Slot) -> Reason:
    return Reason.RECOVERY if slot.journal.runs else Reason.FRESH
