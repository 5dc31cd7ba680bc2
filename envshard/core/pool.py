"""The core's one face: requests and network events in; outcomes, messages and orders out.

A driver calls `plan` before it waits, then sends each link's outbox and carries out the orders.
"""

import logging
import random
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from envshard.core.convoy import Convoy
from envshard.core.fleet import Fleet
from envshard.core.journal import Journal
from envshard.core.link import Link, State
from envshard.core.placement import Claim, Placement
from envshard.core.slot import Inbox, Kind, Slot
from envshard.core.slots import Slots, Stats
from envshard.errors import CapacityError, EnvShardError, EpisodeLost, ProtocolError, Unavailable
from envshard.wire import messages as m
from envshard.wire import values

log = logging.getLogger("envshard")

_TICK_SECONDS = 0.25
_LONG_WAIT_SECONDS = 30.0


@dataclass(frozen=True)
class ShardInfo:
    """One shard, as a pool last heard of it. `used` counts every client's slots."""

    name: str
    url: str
    slots: int
    used: int
    draining: bool


class Core:
    def __init__(
        self,
        wait_timeout: float,
        clock: Callable[[], float] = time.monotonic,
        wall_clock: Callable[[], float] = time.time,
        rng: random.Random | None = None,
    ) -> None:
        self.wait_timeout = wait_timeout
        self.wake_at = 0.0
        self.stirred = False  # Since the last `plan`, more has come than a convoy's results.
        self._clock, self._wall_clock = clock, wall_clock
        self._placement = Placement(rng or random.Random())
        self.slots = Slots(self._placement, clock, wait_timeout)
        self.fleet = Fleet(self.slots, clock)
        self._logged_wait_at = 0.0

    # What callers ask for. Each outcome arrives in the given inbox.

    def open(
        self,
        kind: Kind,
        kwargs: dict[int, bytes],
        requests: list[Any],
        inbox: Inbox,
        timeout: float,
    ) -> list[Slot]:
        """Claim one slot for each index, all or none, and run a first request on each."""
        slots = [
            Slot(index, each, kind, Journal(kind is Kind.VECTOR), request=request, inbox=inbox)
            for (index, each), request in zip(kwargs.items(), requests, strict=True)
        ]
        self.slots.claim(Claim(slots, self._clock(), timeout))
        return slots

    def fork(self, parent: Slot, index: int, inbox: Inbox) -> Slot:
        if not (self.slots.replayable and parent.journal.is_whole):
            why = "its journal was dropped" if self.slots.replayable else "it is not replayable"
            raise EpisodeLost(f"{parent} cannot be forked: {why}", **parent.evidence())
        if parent.loss:
            raise parent.loss
        request = m.Describe(0, 0, False)
        journal = parent.journal.copy()
        slot = Slot(index, parent.kwargs, parent.kind, journal, request=request, inbox=inbox)
        slot.playing = True
        self.slots.fork(slot)
        return slot

    def submit(self, slot: Slot, request: m.SlotRequest, inbox: Inbox) -> None:
        slot.leave_convoy()
        slot.request, slot.inbox = request, inbox
        self.slots.advance(slot)

    def step(
        self,
        slots: Sequence[Slot],
        actions: Sequence[bytes],
        inbox: Inbox,
        then_reset: bool = False,
    ) -> None:
        """Step each slot, or reset it if its episode has ended."""
        for slot, action in zip(slots, actions, strict=True):
            if slot.lane:
                slot.leave_convoy()
            home, slot.inbox = slot.home, inbox
            if slot.playing and home and not (slot.rebuild or slot.loss or home.link.load.draining):
                # What `submit` would come to, without its other questions.
                home.seq += 1
                step = m.Step(home.number, home.seq, False, action, then_reset)
                slot.request = home.unanswered = step
                home.link.outbox.append(step)
            elif slot.playing or slot.loss:
                self.submit(slot, m.Step(0, 0, False, action, then_reset), inbox)
            else:
                self.submit(slot, m.plain_reset(), inbox)

    def convoy(self, slots: Sequence[Slot], inbox: Inbox) -> Convoy | None:
        """A faster way to `step` all of these again and again, if each is at rest."""
        return Convoy(self.slots, slots, inbox) if all(map(self.slots.is_at_rest, slots)) else None

    def encode_kwargs(self, kwargs: Any) -> bytes:
        if kwargs is None:
            return values.EMPTY_DICT
        if not isinstance(kwargs, dict) or not all(isinstance(name, str) for name in kwargs):
            raise TypeError(f"kwargs must be a dict with text keys, not {kwargs!r}")
        assert self.fleet.welcome is not None
        allowed = self.fleet.welcome.client_kwargs
        if "*" not in allowed and (others := [name for name in kwargs if name not in allowed]):
            raise ValueError(
                f"the shards do not take the kwargs {others} from a client, only {allowed}; "
                "add them to spec.env.clientKwargs or --client-kwargs"
            )
        return m.encode_checked("kwargs", dict(sorted(kwargs.items())))

    def shards(self) -> list[ShardInfo]:
        return [
            ShardInfo(link.name, link.endpoint.url, link.capacity, link.used, link.draining)
            for link in self.fleet.links.values()
            if link.incarnation
        ]

    def stats(self) -> Stats:
        return replace(self.slots.stats)

    def vacancies(self) -> int:
        """Slots that a new claim would get without waiting."""
        room = sum(max(0, link.room) for link in self.fleet.links.values() if link.usable)
        return room - sum(len(claim.slots) for claim in self._placement)

    def check_group_fits(self, count: int) -> None:
        """Shards that are restarting count as being as large as the others."""
        assert self.fleet.welcome is not None
        links = [link for link in self.fleet.links.values() if not link.rejection]
        capacity = sum(link.capacity or self.fleet.welcome.capacity for link in links)
        if links and count > capacity:
            raise CapacityError(
                f"a group of {count} cannot fit the pool's {capacity} slots on {len(links)} "
                "shards; raise spec.shards or spec.slotsPerShard"
            )

    # What a driver reports.

    def receive(self, link: Link, replies: Sequence[m.Reply]) -> None:
        """Raises ProtocolError if the shard should not be used."""
        homes, slots = link.homes, self.slots
        for reply in replies:
            if link.state is State.DOWN:
                return
            if type(reply) is m.Results:
                home = homes.get(reply.slots[0])
                if not (home and (lane := home.slot.lane) and lane.accept(reply)):
                    self.receive(link, reply.items())
                continue
            self.stirred = True
            if type(reply) is m.Result or isinstance(reply, m.SlotReply):
                home = homes.get(reply.slot)
                if home and home.slot.lane:
                    home.slot.leave_convoy()
                if home is None or home.seq != reply.seq or home.unanswered is None:
                    continue  # A repeat, or from a former home.
                if type(reply) is m.Result:
                    slots.on_result(home, reply)
                else:
                    slots.on_reply(home, reply)
            else:
                self._receive_other(link, reply)

    def plan(self) -> None:
        fleet, slots, now = self.fleet, self.slots, self._clock()
        ticks, self.stirred = fleet.changed or now >= self.wake_at, False
        if not (ticks or slots.needs_placement):
            return
        if ticks:
            self.wake_at = min(now + _TICK_SECONDS, fleet.tick(now))
            slots.usable = [link for link in fleet.links.values() if link.usable]
            self._end_vain_waits(now)
        self._placement.serve(slots.usable, now, self._wall_clock())
        slots.leave_draining(fleet.links.values())
        with_room = (link.residents for link in slots.usable if link.room > 0)
        slots.fewest_residents = min(with_room, default=2**53)
        for link in slots.usable:
            if link.residents > slots.fewest_residents + 1:
                link.disband_convoys()
        fleet.changed = slots.needs_placement = False

    def _receive_other(self, link: Link, reply: m.Reply) -> None:
        if isinstance(reply, m.Load):
            self.fleet.changed |= not link.has_load or reply.draining
            link.load, link.has_load, link.owes_receipt = reply, True, True
            self.slots.needs_placement = True
        elif isinstance(reply, m.Opened):
            home = link.homes.get(reply.slot)
            if home and isinstance(home.unanswered, m.Open):
                self.slots.on_opened(home, reply.granted)
        elif isinstance(reply, m.Welcome):
            if link.state is State.GREETING:
                self.fleet.welcomed(link, reply)
        elif isinstance(reply, m.Refusal):
            raise ProtocolError(f"it refused the stream: {reply.message}")

    def _end_vain_waits(self, now: float) -> None:
        hopeless = self.fleet.hopeless()
        claims = list(self._placement)
        for claim in claims:
            if hopeless:
                self.slots.give_up(claim, type(hopeless)(f"no usable shard is left: {hopeless}"))
            elif now >= claim.since + claim.timeout:
                self.slots.give_up(claim, self._shortage(claim, now))
        oldest = min(claims, key=lambda claim: claim.since, default=None)
        if (
            oldest
            and oldest.slots
            and now >= max(oldest.since, self._logged_wait_at) + _LONG_WAIT_SECONDS
        ):
            self._logged_wait_at = now
            log.warning("%d claims are waiting: %s", len(claims), self._shortage(oldest, now))

    def _shortage(self, claim: Claim, now: float) -> EnvShardError:
        usable, waited = self.slots.usable, f"after {now - claim.since:.0f} s"
        if not usable:
            return Unavailable(f"no shard for {claim.slots[0]} {waited}: {self.fleet.troubles()}")
        free = sum(link.capacity - link.used for link in usable)
        return CapacityError(
            f"{len(claim.slots)} slots wanted, {free} free on {len(usable)} shards {waited}; "
            "raise spec.shards or spec.slotsPerShard"
        )
