"""Sends single slots' requests to their homes, and closes homes without losing a request."""

from collections.abc import Iterator

from envshard.core.shards.link import Link
from envshard.core.slots import blame
from envshard.core.slots.placement import Placement
from envshard.core.slots.state import Home, Nowhere, Placing, Replaying, Saving, Slot, State
from envshard.core.steps.blocks import Advance, Block, Request
from envshard.core.steps.flights import Flights


class Homes:
    def __init__(self, placement: Placement, flights: Flights) -> None:
        self.flights = flights
        self.next_waves: dict[Home, Request] = {}  # Suspects that wait for their turn.
        self._placement = placement

    def on(self, link: Link) -> list[Home]:
        return [self._placement.homes[number] for number in link.numbers]

    def unanswered(self, link: Link) -> Iterator[object]:
        yield from (home.opening for home in self.on(link) if home.opening)
        yield from self.flights.unanswered(link)

    def send(self, request: Request, home: Home) -> None:
        suspicion = home.slot.suspicion
        if suspicion and suspicion.wave:
            self.next_waves[home] = request
            self._placement.is_due = True
        else:
            self._send_now(request, home)

    def send_waves(self) -> None:
        for link in {home.link for home in self.next_waves}:
            homes = [home for home in self.next_waves if home.link is link]
            waiting = {home: home.slot.suspicion or blame.Suspicion() for home in homes}
            sent = (block.slots[0].suspicion for block in self.flights.on(link))
            for home in [*blame.next_wave(waiting.items(), filter(None, sent))]:
                request = self.next_waves.pop(home)
                if isinstance(request.item, Advance):
                    request.item.alone = waiting[home].alone
                self._send_now(request, home)

    def close(self, home: Home, disowns: bool = False) -> None:
        """If a caller's request was in flight to this home, its slot gets it back.

        With `disowns`, another home of the slot owns whatever the env has outside itself.
        """
        if block := home.flight:
            unsent = self.flights.take(block, home.row)
            if home.slot.state is home:
                home.slot.request = unsent
        self.next_waves.pop(home, None)
        self._placement.close(home, disowns)

    def vacate(self, slot: Slot, then: Nowhere) -> None:
        """Take the slot out of any home that it has or is about to get."""
        state = slot.state
        if isinstance(state, Replaying):
            self.close(state.home, disowns=state.former is not None)
        elif isinstance(state, Home | Saving):
            self.close(state if isinstance(state, Home) else state.home)
        if isinstance(state, Placing | Replaying) and state.former:
            self.close(state.former)
        enter(slot, then)

    def evict(self, slot: Slot) -> None:
        if isinstance(slot.state, Placing):
            self._placement.cancel(slot.state.claim)
        self.vacate(slot, Nowhere.HOMELESS)

    def _send_now(self, request: Request, home: Home) -> None:
        slot = home.slot
        if slot.request is request:
            slot.request = None
        slot.holder.blocks = None
        self.flights.send(new_block([home], [0]), request, bool(slot.suspicion))


def new_block(homes: list[Home], rows: list[int]) -> Block:
    """The homes are on one link, and none has a request in flight."""
    numbers = [home.number for home in homes]
    block = Block([home.slot for home in homes], homes[0].link, numbers, rows)
    for row, home in enumerate(homes):
        home.block, home.row = block, row
    return block


def enter(slot: Slot, state: State) -> None:
    slot.state, slot.holder.blocks = state, None
