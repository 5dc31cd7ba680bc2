"""Takes each slot from a request to its outcome, whatever happens to its home on the way.

Invariants:
- A request is answered once. It is sent only to a home that has replayed the whole journal.
- The journal holds exactly the requests that were answered.
- A live home is given up only after its successor has checked, or between episodes.
"""

import logging
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from envshard.core import blame
from envshard.core.journal import Run
from envshard.core.link import Link
from envshard.core.placement import Claim, Placement, lighter_than
from envshard.core.rebuild import Reason, Rebuild
from envshard.core.slot import Home, Kind, Slot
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
        self.warnings: list[str] = []
        self.replayable = True
        self.usable: list[Link] = []
        self.fewest_residents = 0  # On a usable shard with room.
        self.needs_placement = False
        self._placement, self._clock, self._timeout = placement, clock, timeout

    def advance(self, slot: Slot) -> None:
        """Do the next thing that the slot's state allows. Safe to call at any time."""
        request, home = slot.request, slot.home
        if slot.loss and isinstance(request, m.Step | m.Reset):
            loss, slot.loss, slot.playing, request = slot.loss, None, False, None
            slot.answer(loss)
        if slot.claim or slot.rebuild:
            return
        if home is None:
            if request is not None or slot.journal.runs:
                self._find_home(slot)
        elif home.unanswered is None:
            home.link.leaving.discard(home)
            if home.link.draining and self._leave(slot, home):
                return
            if isinstance(request, m.Step) and home.link.draining:
                request.then_reset = False  # The next episode belongs on another shard.
            if request is not None:
                home.send(request)

    def release(self, slot: Slot) -> None:
        slot.leave_convoy()
        slot.request = None
        if slot.claim:
            claim = slot.claim
            if others := [each for each in self._placement.cancel(claim) if each is not slot]:
                self.claim(Claim(others, claim.since, claim.timeout, claim.urgent))
        self._vacate(slot)
        slot.journal.forget_episodes()

    def claim(self, claim: Claim) -> None:
        self._placement.add(claim)
        self.needs_placement = True

    def fork(self, slot: Slot) -> None:
        """Give a new slot, which holds a copy of a journal, a home."""
        self._find_home(slot, Reason.FORK)

    def give_up(self, claim: Claim, error: Exception) -> None:
        for slot in self._placement.cancel(claim):
            slot.rebuild = None
            slot.fail(error)
        self.needs_placement = True

    def on_opened(self, home: Home, granted: bool) -> None:
        claim = home.slot.claim
        assert claim is not None
        if not granted:
            self._refused(claim)
            return
        home.unanswered = None
        claim.unconfirmed -= 1
        if claim.unconfirmed:
            return
        for granted_home in claim.homes:
            slot = granted_home.slot
            slot.claim = None
            if slot.rebuild:
                slot.rebuild.home = granted_home
                self._replay(slot, slot.rebuild)
            else:
                self._settle(slot, granted_home)

    def on_result(self, home: Home, result: m.Result) -> None:
        slot, request = home.slot, home.unanswered
        home.unanswered, home.running = None, False
        slot.answer(result)
        if type(request) is m.Step:
            self.add_steps(slot, (request.action,), result.checksum)
            if result.terminated or result.truncated:
                slot.end_episode()
            if restart := result.restart:
                slot.begin_episode(m.plain_reset(), restart.start, restart.checksum)
                self._even_out(slot, home)
        elif type(request) is m.Reset:
            slot.begin_episode(request, result.start, result.checksum)
            self._even_out(slot, home)
        else:
            raise ProtocolError(f"the shard answered {type(request).__name__} with a result")
        if home.link.load.draining and (slot.playing or slot.kind is Kind.VECTOR):
            self.advance(slot)

    def add_steps(self, slot: Slot, actions: Sequence[bytes], checksum: int) -> None:
        if slot.journal.add_steps(actions, checksum):
            self._warn_of_overflow(slot)

    def is_at_rest(self, slot: Slot) -> bool:
        """Whether its next steps will take nothing but sending them."""
        home = slot.home
        if home is None or slot.request or slot.rebuild or slot.loss:
            return False
        return home.link.usable and not self._should_move(slot, home)

    def on_reply(self, home: Home, reply: m.SlotReply) -> None:
        slot, request = home.slot, home.unanswered
        if isinstance(reply, m.Running):
            home.running = True
            return
        home.unanswered, home.running = None, False
        if slot.rebuild and slot.rebuild.home is home:
            if problem := slot.rebuild.check(reply):
                self._rebuild_failed(slot, slot.rebuild.reason, problem)
            else:
                self._replay(slot, slot.rebuild)
            return
        changed = isinstance(reply, m.Returned | m.Failed) and reply.changed
        if isinstance(request, m.Call) and changed and slot.journal.add_call(request):
            self._warn_of_overflow(slot)
        if isinstance(reply, m.Failed):
            slot.fail(slot.error_for(reply))
        else:
            slot.answer(reply)
        self.advance(slot)

    def on_homes_gone(self, homes: Sequence[Home], cause: str, culprit: int | None) -> None:
        """`culprit` is the home whose call was running: 0 if none of these, None if unknown."""
        if culprit is None:
            culprit = next((home.number for home in homes if home.running), None)
        refused: dict[Claim, None] = {}
        for home in homes:
            slot = home.slot
            home.link.close(home)
            if slot.claim and slot.home is not home:
                refused[slot.claim] = None
        for claim in refused:
            self._refused(claim)
        for home in homes:
            slot = home.slot
            if slot.home is home or (slot.rebuild and slot.rebuild.home is home):
                self._lose_home(slot, home, cause, culprit)

    def leave_draining(self, links: Iterable[Link]) -> None:
        for link in links:
            if link.draining:
                link.disband_convoys()
                for home in list(link.homes.values()):
                    if not any(each.room > 0 for each in self.usable):
                        return
                    self.advance(home.slot)

    def _lose_home(self, slot: Slot, home: Home, cause: str, culprit: int | None) -> None:
        if home.unanswered is not None:
            slot.suspicion = blame.after_death(slot.suspicion, home.number, culprit)
        deadly = slot.suspicion is not None and slot.suspicion.is_proven
        reason = slot.rebuild.reason if slot.rebuild else None
        if slot.home is not home:  # The home that was being built.
            assert reason is not None
            if deadly:
                self._rebuild_failed(slot, reason, f"its replay ended a worker twice: {cause}")
                return
            slot.rebuild = None
            if reason is Reason.FORK:
                self.fork(slot)
            self.advance(slot)
            return
        if slot.claim:
            self._placement.cancel(slot.claim)
        self._vacate(slot)
        if deadly:
            self._blame(slot, cause)
        elif not self.replayable and slot.journal.has_begun:
            self._lose(slot, f"{cause}, and the env is not replayable")
        elif slot.pinned:
            self._lose(slot, f"{cause}, and an earlier replay of it gave other results")
        elif not slot.journal.is_whole:
            self._lose(slot, f"{cause}, and its journal had been dropped")
        self.advance(slot)

    def _blame(self, slot: Slot, cause: str) -> None:
        """The request has ended a worker twice."""
        if isinstance(slot.request, m.Step):
            self._lose(slot, f"its action ended a worker twice: {cause}")
            return
        what = type(slot.request).__name__.lower().replace("describe", "constructor")
        error = EnvError(f"the {what} of {slot} ended a worker twice: {cause}", **slot.evidence())
        slot.fail(error)

    def _lose(self, slot: Slot, why: str) -> None:
        self.stats.lost += 1
        slot.loss = EpisodeLost(f"{slot} is lost: {why}", **slot.evidence())
        log.warning("%s", slot.loss)
        slot.journal.forget_episodes()
        slot.pinned, slot.suspicion = False, None
        if isinstance(slot.request, m.Call) and not self.replayable:
            slot.answer(slot.loss)  # It may have run.

    def _find_home(self, slot: Slot, reason: Reason | None = None) -> None:
        reason = reason or (Reason.RECOVERY if slot.journal.runs else Reason.FRESH)
        slot.rebuild = Rebuild(reason, list(slot.journal.replay()))
        self.claim(Claim([slot], self._clock(), self._timeout, urgent=True))

    def _refused(self, claim: Claim) -> None:
        self.needs_placement = True
        if not claim.optional:
            self._placement.retry(claim)
            return
        for slot in self._placement.cancel(claim):
            slot.rebuild = None
            self.advance(slot)

    def _leave(self, slot: Slot, home: Home) -> bool:
        """Start to take the slot off a draining shard, if that can be done now."""
        targets = [link for link in self.usable if link.room > 0]
        if not targets:
            return False
        journal = slot.journal
        if self._can_move(slot) or not journal.has_begun:
            self._move(slot, targets)
        elif isinstance(slot.request, m.Reset):
            self._warn(
                f"{slot} gets a fresh env, because {home.link.name} is draining and its own "
                "cannot be rebuilt; state that outlives a reset starts again"
            )
            journal.forget_episodes()
            slot.pinned = False
            self._vacate(slot)
            self._find_home(slot)
        else:
            return False
        return True

    def _should_move(self, slot: Slot, home: Home) -> bool:
        return home.link.residents > self.fewest_residents + 1 and self._can_move(slot)

    def _even_out(self, slot: Slot, home: Home) -> None:
        can_check = self._should_move(slot, home) and len(slot.journal.runs) > 1
        if can_check and (target := lighter_than(home.link, self.usable)):
            home.link.leaving.add(home)
            self._move(slot, [target])

    def _can_move(self, slot: Slot) -> bool:
        return self.replayable and slot.journal.is_whole and not slot.pinned

    def _move(self, slot: Slot, targets: list[Link]) -> None:
        slot.rebuild = Rebuild(Reason.MOVE, list(slot.journal.replay()))
        self._placement.open(Claim([slot], self._clock(), self._timeout, optional=True), targets)

    def _replay(self, slot: Slot, rebuild: Rebuild) -> None:
        home = rebuild.home
        assert home is not None
        if request := rebuild.next_request():
            home.send(request)
            return
        slot.rebuild = None
        self._vacate(slot)
        if rebuild.reason in (Reason.RECOVERY, Reason.MOVE):
            self.stats.replayed += rebuild.reason is Reason.RECOVERY
            self.stats.moved += rebuild.reason is Reason.MOVE
            message = "%s was %s from %s to %s: %d journal entries checked"
            names = slot.shard_name, home.link.name
            log.info(message, slot, rebuild.reason.value, *names, rebuild.entries)
        self._settle(slot, home)

    def _settle(self, slot: Slot, home: Home) -> None:
        slot.home, slot.shard_name = home, home.link.name
        self.advance(slot)

    def _rebuild_failed(self, slot: Slot, reason: Reason, problem: str) -> None:
        former, slot.home = slot.home, None
        self._vacate(slot)
        slot.home = former
        slot.suspicion = None
        if reason is Reason.MOVE and slot.journal.runs:
            slot.pinned = True
            log.warning("%s stays on %s: %s", slot, slot.shard_name, problem)
        elif reason is Reason.RECOVERY:
            self._lose(slot, f"{slot.shard_name} lost its env, and {problem}")
        elif reason is Reason.FORK:
            slot.answer(EpisodeLost(f"the fork is not exact: {problem}", **slot.evidence()))
            slot.journal.forget_episodes()
        else:
            self._warn(f"the fresh env of {slot} lacks its earlier set_attr and call: {problem}")
            slot.journal.prologue = Run()
        self.advance(slot)

    def _vacate(self, slot: Slot) -> None:
        for home in (slot.home, slot.rebuild and slot.rebuild.home):
            if home:
                home.link.close(home)
        slot.home = slot.rebuild = None
        self.needs_placement = True

    def _warn_of_overflow(self, slot: Slot) -> None:
        if self.replayable:
            until = "until its next episode" if slot.journal.prologue else "from now on"
            self._warn(
                f"the journal of {slot} passed 100,000 entries or 64 MiB and was dropped; "
                f"it cannot be recovered {until}"
            )

    def _warn(self, message: str) -> None:
        log.warning("%s", message)
        self.warnings.append(message)
