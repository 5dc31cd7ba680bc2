"""Sends single slots' requests to their instances, and closes instances without losing requests."""

from collections.abc import Iterator

from envshard.core.shards.link import Link
from envshard.core.slots import blame
from envshard.core.slots.placement import Placement
from envshard.core.slots.state import (
    Nowhere,
    Placing,
    RemoteInstance,
    Replaying,
    Saving,
    Slot,
    State,
)
from envshard.core.steps.blocks import Advance, Block, Request
from envshard.core.steps.flights import Flights


class RemoteInstances:
    def __init__(self, placement: Placement, flights: Flights) -> None:
        self.flights = flights
        self.next_waves: dict[RemoteInstance, Request] = {}  # Suspects that wait for their turn.
        self._placement = placement

    def on(self, link: Link) -> list[RemoteInstance]:
        return [self._placement.instances[number] for number in link.numbers]

    def unanswered(self, link: Link) -> Iterator[object]:
        yield from (instance.opening for instance in self.on(link) if instance.opening)
        yield from self.flights.unanswered(link)

    def send(self, request: Request, instance: RemoteInstance) -> None:
        crashes = instance.slot.crashes
        if crashes and crashes.wave:
            self.next_waves[instance] = request
            self._placement.is_due = True
        else:
            self._send_now(request, instance)

    def send_waves(self) -> None:
        for link in {instance.link for instance in self.next_waves}:
            instances = [instance for instance in self.next_waves if instance.link is link]
            waiting = {
                instance: instance.slot.crashes or blame.CrashHistory() for instance in instances
            }
            sent = (block.slots[0].crashes for block in self.flights.on(link))
            for instance in [*blame.next_wave(waiting.items(), filter(None, sent))]:
                request = self.next_waves.pop(instance)
                if isinstance(request.item, Advance):
                    request.item.alone = waiting[instance].alone
                self._send_now(request, instance)

    def close(self, instance: RemoteInstance, disowns: bool = False) -> None:
        """If a caller's request was in flight to this instance, the slot gets the request back.

        With `disowns`, another instance of the slot now owns the env's external resources.
        """
        if block := instance.flight:
            unsent = self.flights.take(block, instance.row)
            if instance.slot.state is instance:
                instance.slot.request = unsent
        self.next_waves.pop(instance, None)
        self._placement.close(instance, disowns)

    def vacate(self, slot: Slot, then: Nowhere) -> None:
        """Take the slot out of any instance that it has or is about to get."""
        state = slot.state
        if isinstance(state, Replaying):
            self.close(state.instance, disowns=state.former is not None)
        elif isinstance(state, RemoteInstance | Saving):
            self.close(state if isinstance(state, RemoteInstance) else state.instance)
        if isinstance(state, Placing | Replaying) and state.former:
            self.close(state.former)
        enter(slot, then)

    def evict(self, slot: Slot) -> None:
        if isinstance(slot.state, Placing):
            self._placement.cancel(slot.state.claim)
        self.vacate(slot, Nowhere.UNPLACED)

    def _send_now(self, request: Request, instance: RemoteInstance) -> None:
        slot = instance.slot
        if slot.request is request:
            slot.request = None
        slot.owner.blocks = None
        self.flights.send(new_block([instance], [0]), request, bool(slot.crashes))


def new_block(instances: list[RemoteInstance], rows: list[int]) -> Block:
    """The instances are on one link, and none has a request in flight."""
    numbers = [instance.number for instance in instances]
    block = Block([instance.slot for instance in instances], instances[0].link, numbers, rows)
    for row, instance in enumerate(instances):
        instance.block, instance.row = block, row
    return block


def enter(slot: Slot, state: State) -> None:
    slot.state, slot.owner.blocks = state, None
