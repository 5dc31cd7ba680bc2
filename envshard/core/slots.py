"""Takes each slot from a request to its outcome, whatever happens to its home on the way.

Invariants:
- A request is answered once. It is sent only to a home that has replayed the whole journal.
- The journal holds exactly the requests that were answered.
- A live home is given up only after its successor has checked, or between episodes.
"""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

from envshard.core import blame, outcomes
from envshard.core.blame import Suspicion
from envshard.core.journal import Run
from envshard.core.link import Link
from envshard.core.pending import Pending
from envshard.core.placement import Placement, lighter_than
from envshard.core.rebuild import Reason, Rebuild
from envshard.core.state import Claim, Home, Kind, Nowhere, Placing, Replaying, Request, Rows, Slot
from envshard.errors import EnvError, EpisodeLost, ProtocolError
from envshard.wire import messages as m

log = logging.getLogger("envshard")


@dataclass
class Stats:
    """What a pool has recovered from since it was opened."""

    replayed: int = 0
    moved: int = 0
    lost: int = 0
    reconnects: int = 0
    recreated_workers: int = 0


class Slots:
    def __init__(self, placement: Placement, clock: Callable[[], float], timeout: float) -> None:
        self.stats = Stats()
        self.pending = Pending()
        self.warnings: list[str] = []
        self.replayable = True
        self.usable: list[Link] = []
        self.fewest_residents = 0  # On a usable shard with room.
        self.needs_placement = False
        self._next_waves: dict[Home, Request] = {}  # Suspects that wait for their turn.
        self._placement, self._clock, self._timeout = placement, clock, timeout

    # What the slots' holders ask for.

    def claim(self, claim: Claim, rebuild: Rebuild | None = None) -> None:
        for slot in claim.slots:
            _enter(slot, Placing(claim, rebuild))
        self._placement.add(claim)
        self.needs_placement = True

    def find_home(self, slot: Slot, reason: Reason | None = None) -> None:
        reason = reason or (Reason.RECOVERY if slot.journal.runs else Reason.FRESH)
        claim = Claim([slot], self._clock(), self._timeout, urgent=True)
        self.claim(claim, Rebuild(reason, slot.journal.replay()))

    def ask(self, slot: Slot, request: Request) -> None:
        """For a request of this slot alone, which may have to wait."""
        slot.request = request
        self.proceed(slot)

    def proceed(self, slot: Slot) -> None:
        """Do the next thing that the slot's state allows. Safe to call at any time."""
        outcomes.report_loss(slot)
        state, request = slot.state, slot.request
        if state is Nowhere.HOMELESS:
            if request or slot.journal.runs:
                self.find_home(slot)
        elif isinstance(state, Home) and not (request and request.link):
            state.link.leaving.discard(state.number)
            self._next_waves.pop(state, None)
            if state.link.draining and self._leave(slot, state):
                return
            if request:
                if state.link.draining and isinstance(request.item, m.Advance):
                    request.item.then_reset = False  # The next episode belongs on another shard.
                self._send(request, state)

    def release(self, slots: Iterable[Slot]) -> None:
        broken: dict[Claim, list[Slot]] = {}
        for slot in slots:
            if slot.state is Nowhere.CLOSED:
                continue
            if isinstance(slot.state, Placing) and slot.state.claim not in broken:
                broken[slot.state.claim] = self._placement.cancel(slot.state.claim)
            self._vacate(slot, Nowhere.CLOSED)
            slot.request = slot.loss = None
            del slot.holder.slots[slot.index], slot.holder.log.journals[slot.index]
        for claim, members in broken.items():
            if others := [slot for slot in members if slot.state is not Nowhere.CLOSED]:
                self.claim(Claim(others, claim.since, claim.timeout, claim.urgent))

    def give_up(self, claim: Claim, error: Exception) -> None:
        for slot in self._placement.cancel(claim):
            _enter(slot, Nowhere.HOMELESS)
            outcomes.answer(slot, error)
        self.needs_placement = True

    # What the shards say.

    def on_opened(self, link: Link, reply: m.Opened) -> None:
        home = self._placement.homes.get(reply.slot)
        if not (home and home.link is link and home.opening):
            return
        assert isinstance(home.slot.state, Placing)
        claim = home.slot.state.claim
        if not reply.granted:
            self._refused(claim)
            return
        home.opening = None
        claim.unconfirmed -= 1
        for granted in [] if claim.unconfirmed else claim.homes:
            slot, placing = granted.slot, granted.slot.state
            assert isinstance(placing, Placing)
            if placing.rebuild:
                self._replay(slot, Replaying(granted, placing.rebuild, placing.former))
            else:
                self._settle(slot, granted)

    def on_outcomes(self, link: Link, reply: m.Outcomes) -> bool:
        """Returns whether they may have led to more that must be sent."""
        if not (request := self.pending.find(link, reply.seq)):
            return False  # A repeat, or from a former home.
        reply.check()
        if not isinstance(request.item, m.Advance):
            raise ProtocolError(f"the shard answered {type(request.item).__name__} with a result")
        if not (part := self.pending.answered(request, reply.slots)):
            return False
        first = part.rows.slots[0]
        was_suspect, first.suspicion = first.suspicion, None  # A suspect is always asked alone.
        begun = outcomes.deliver(part, reply)
        if link.load.draining or first.request or was_suspect:
            self.needs_placement |= bool(self._next_waves)
            for slot in part.rows.slots:
                self.proceed(slot)
            return True
        if begun and len(link.residents) > self.fewest_residents + 1:
            for slot in begun:
                self._even_out(slot)
            return True
        return False

    def on_reply(self, link: Link, reply: m.SlotReply) -> None:
        if not (whole := self.pending.find(link, reply.seq)):
            return
        if isinstance(reply, m.Running):
            whole.running = True
            return
        if isinstance(whole.item, m.Advance) and not isinstance(reply, m.Failed):
            raise ProtocolError(f"the shard answered a step with {type(reply).__name__}")
        if not (request := self.pending.answered(whole, m.pack_integers([reply.slot]))):
            return
        (slot,) = request.rows.slots
        self.needs_placement |= bool(self._next_waves)
        if isinstance(state := slot.state, Replaying):
            state.request = None
            if problem := state.rebuild.check(reply):
                self._rebuild_failed(slot, state, problem)
            else:
                self._replay(slot, state)
            return
        slot.request = request
        if (
            isinstance(reply, m.Failed) and reply.kind == "timeout"
        ):  # The shard has dropped its env.
            request.link, offence = None, f"{reply.message} on {slot.shard_name}"
            self._lose_home(slot, f"a call {offence}", offence)
            return
        changed = isinstance(reply, m.Returned | m.Failed) and reply.changed
        if isinstance(request.item, m.Call) and changed:
            slot.journal.add_call(request.item)
            slot.holder.log.trim(slot.index)
        outcomes.answer(slot, outcomes.error_for(slot, reply) if type(reply) is m.Failed else reply)
        self.proceed(slot)

    # What the fleet asks and reports.

    def homes_on(self, link: Link) -> list[Home]:
        return [self._placement.homes[number] for number in link.numbers]

    def unanswered(self, link: Link) -> Iterator[m.Item]:
        yield from (home.opening for home in self.homes_on(link) if home.opening)
        yield from self.pending.unanswered(link)

    def on_homes_gone(self, homes: Sequence[Home], cause: str, culprit: int | None) -> None:
        """`culprit` is the home whose call was running: 0 if none of these, None if unknown."""
        in_flight = {home: request for home in homes if (request := _sent_to(home))}
        suspicions = blame.after_death(
            {home.number: home.slot.suspicion for home in in_flight},
            [home.number for home, request in in_flight.items() if request.running],
            culprit,
            any(home.link.overlaps for home in in_flight),
        )
        for home in in_flight:
            home.slot.suspicion = suspicions.get(home.number, home.slot.suspicion)
        for home in homes:
            self._close(home)
        placing = [(home, home.slot.state) for home in homes]
        for claim in dict.fromkeys(
            state.claim
            for home, state in placing
            if isinstance(state, Placing) and state.former is not home
        ):
            self._refused(claim)
        for home in homes:
            slot, state = home.slot, home.slot.state
            if isinstance(state, Replaying) and state.home is home:
                self._lose_new_home(slot, state, cause)
            elif isinstance(state, Replaying) and state.former is home:
                state.former, state.rebuild.reason = None, _after_losing_home(slot)
            elif state is home or (isinstance(state, Placing) and state.former is home):
                is_deadly = slot.suspicion and slot.suspicion.is_proven
                self._lose_home(
                    slot, cause, f"ended a worker twice: {cause}" if is_deadly else None
                )

    def leave_draining(self, links: Iterable[Link]) -> None:
        for link in links:
            homes = self.homes_on(link) if link.draining else []
            for home in homes:
                home.slot.holder.routes = None
            for home in homes:
                if not any(each.room > 0 for each in self.usable):
                    break
                self.proceed(home.slot)

    def send_waves(self) -> None:
        for link in {home.link for home in self._next_waves}:
            waiting = [
                (home, home.slot.suspicion) for home in self._next_waves if home.link is link
            ]
            sent = (request.rows.slots[0].suspicion for request in self.pending.on(link))
            suspects = [(home, each or Suspicion()) for home, each in waiting]
            for home in [*blame.next_wave(suspects, filter(None, sent))]:
                request = self._next_waves.pop(home)
                if isinstance(request.item, m.Advance):
                    request.item.alone = bool(home.slot.suspicion and home.slot.suspicion.alone)
                self.pending.send(request, link, m.pack_integers([home.number]), True)

    def warn(self, message: str) -> None:
        log.warning("%s", message)
        self.warnings.append(message)

    # Losing a home.

    def _lose_home(self, slot: Slot, cause: str, offence: str | None) -> None:
        """`offence` is what the slot's own request did, if that is why."""
        if isinstance(slot.state, Placing):
            self._placement.cancel(slot.state.claim)
        self._vacate(slot, Nowhere.HOMELESS)
        what = outcomes.what_is_asked(slot)
        if offence and what != "step":
            error = EnvError(f"the {what} of {slot} {offence}", **outcomes.evidence(slot))
            outcomes.answer(slot, error)
        if offence and what == "step":
            self._lose(slot, f"its action {offence}")
        elif not self.replayable and slot.journal.has_begun:
            self._lose(slot, f"{cause}, and the env is not replayable")
        elif slot.pinned:
            self._lose(slot, f"{cause}, and an earlier replay of it gave other results")
        elif not slot.journal.is_whole:
            self._lose(slot, f"{cause}, and its journal had been dropped")
        self.proceed(slot)

    def _lose_new_home(self, slot: Slot, state: Replaying, cause: str) -> None:
        if slot.suspicion and slot.suspicion.is_proven:
            self._rebuild_failed(slot, state, f"its replay ended a worker twice: {cause}")
            return
        _enter(slot, state.former or Nowhere.HOMELESS)
        if state.rebuild.reason is Reason.FORK:
            self.find_home(slot, Reason.FORK)
        self.proceed(slot)

    def _lose(self, slot: Slot, why: str) -> None:
        self.stats.lost += 1
        slot.loss = EpisodeLost(f"{slot} is lost: {why}", **outcomes.evidence(slot))
        log.warning("%s", slot.loss)
        slot.journal.forget_episodes()
        slot.pinned, slot.suspicion = False, None
        if outcomes.what_is_asked(slot) == "call" and not self.replayable:
            outcomes.answer(slot, slot.loss)  # It may have run.

    # Moving by choice.

    def _leave(self, slot: Slot, home: Home) -> bool:
        """Start to take the slot off a draining shard, if that can be done now."""
        targets = [link for link in self.usable if link.room >= slot.width]
        if not targets or (slot.holder.kind is Kind.EPISODE and _is_over(slot)):
            return False
        if self._can_move(slot) or not slot.journal.has_begun:
            self._move(slot, home, targets)
        elif outcomes.what_is_asked(slot) == "reset":
            self.warn(
                f"{slot} gets a fresh env, because {home.link.name} is draining and its own "
                "cannot be rebuilt; state that outlives a reset starts again"
            )
            slot.journal.forget_episodes()
            slot.pinned = False
            self._vacate(slot, Nowhere.HOMELESS)
            self.find_home(slot)
        else:
            return False
        return True

    def _even_out(self, slot: Slot) -> None:
        """Only a move that replays the episode before can show that the env is the same."""
        home = slot.state
        if not (isinstance(home, Home) and home.number in home.link.residents):
            return
        target = lighter_than(home.link, self.usable, slot.width)
        if target and self._can_move(slot) and len(slot.journal.runs) > 1:
            home.link.leaving.add(home.number)
            self._move(slot, home, [target])

    def _can_move(self, slot: Slot) -> bool:
        return self.replayable and not slot.pinned and slot.journal.is_whole

    def _move(self, slot: Slot, home: Home, targets: list[Link]) -> None:
        claim = Claim([slot], self._clock(), self._timeout, optional=True)
        _enter(slot, Placing(claim, Rebuild(Reason.MOVE, slot.journal.replay()), home))
        self._placement.open(claim, targets)

    # Arriving in a new home.

    def _refused(self, claim: Claim) -> None:
        self.needs_placement = True
        if not claim.optional:
            self._placement.retry(claim)
            return
        for slot in self._placement.cancel(claim):
            assert isinstance(slot.state, Placing) and slot.state.former
            _enter(slot, slot.state.former)
            self.proceed(slot)

    def _replay(self, slot: Slot, state: Replaying) -> None:
        home, rebuild = state.home, state.rebuild
        if item := rebuild.next_request():
            _enter(slot, state)
            state.request = Request(Rows([slot]), item)
            self._send(state.request, home)
            return
        if state.former:
            self._close(state.former)
        if rebuild.reason in (Reason.RECOVERY, Reason.MOVE):
            self.stats.replayed += rebuild.reason is Reason.RECOVERY
            self.stats.moved += rebuild.reason is Reason.MOVE
            message = "%s was %s from %s to %s: %d journal entries checked"
            names = slot.shard_name, home.link.name
            log.info(message, slot, rebuild.reason.value, *names, rebuild.entries)
        self._settle(slot, home)

    def _settle(self, slot: Slot, home: Home) -> None:
        _enter(slot, home)
        slot.shard_name = home.link.name
        self.proceed(slot)

    def _rebuild_failed(self, slot: Slot, state: Replaying, problem: str) -> None:
        self._close(state.home)
        _enter(slot, state.former or Nowhere.HOMELESS)
        slot.suspicion, reason = None, state.rebuild.reason
        if reason is Reason.MOVE and slot.journal.runs:
            slot.pinned = True
            log.warning("%s stays on %s: %s", slot, slot.shard_name, problem)
        elif reason is Reason.RECOVERY:
            self._lose(slot, f"{slot.shard_name} lost its env, and {problem}")
        elif reason is Reason.FORK:
            error = EpisodeLost(f"the fork is not exact: {problem}", **outcomes.evidence(slot))
            slot.journal.forget_episodes()
            outcomes.answer(slot, error)
        else:
            self.warn(f"the fresh env of {slot} lacks its earlier set_attr and call: {problem}")
            slot.journal.prologue = Run()
        self.proceed(slot)

    def _send(self, request: Request, home: Home) -> None:
        suspicion = home.slot.suspicion
        if suspicion and suspicion.wave:
            self._next_waves[home] = request
            self.needs_placement = True
        else:
            self.pending.send(
                request, home.link, m.pack_integers([home.number]), suspicion is not None
            )

    def _vacate(self, slot: Slot, then: Nowhere) -> None:
        state = slot.state
        if isinstance(state, Home | Replaying):
            self._close(state if isinstance(state, Home) else state.home)
        if isinstance(state, Placing | Replaying) and state.former:
            self._close(state.former)
        _enter(slot, then)

    def _close(self, home: Home) -> None:
        """A caller's request that was in flight there waits again."""
        if request := _sent_to(home):
            unsent, state = self.pending.recall(request, home.number), home.slot.state
            if isinstance(state, Replaying):
                state.request = None
            else:
                home.slot.request = unsent
        self._next_waves.pop(home, None)
        self._placement.close(home)
        self.needs_placement = True


def _enter(slot: Slot, state: Nowhere | Placing | Replaying | Home) -> None:
    slot.state, slot.holder.routes = state, None


def _sent_to(home: Home) -> Request | None:
    state = home.slot.state
    if isinstance(state, Replaying):
        request = state.request if state.home is home else None
    else:
        request = home.slot.request if state is home else None
    return request if request and request.link else None


def _after_losing_home(slot: Slot) -> Reason:
    """What a move becomes when the home that it was leaving is gone."""
    return Reason.RECOVERY if slot.journal.runs else Reason.FRESH


def _is_over(slot: Slot) -> bool:
    return bool(slot.journal.runs) and slot.journal.runs[-1].finished
