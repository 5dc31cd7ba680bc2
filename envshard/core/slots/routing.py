"""Groups a request's slots into blocks. A slot that cannot step right now is asked on its own."""

from envshard.core.shards.link import Link
from envshard.core.slots.instances import new_block
from envshard.core.slots.slots import Slots
from envshard.core.slots.state import Kind, RemoteInstance
from envshard.core.steps.blocks import Advance, Block, Owner, Request
from envshard.core.steps.flights import Flights
from envshard.formats.entries import PLAIN_RESET, Reset
from envshard.protocol.request_frames import Actions


def route(slots: Slots, owner: Owner, indices: list[int], actions: Actions) -> list[Block]:
    by_link: dict[Link, dict[int, RemoteInstance]] = {}
    alone, is_too_large = [], actions.is_too_large()
    for at, index in enumerate(indices):
        slot = owner.slots[index]
        if (
            type(instance := slot.state) is not RemoteInstance
            or slot.loss
            or slot.crashes
            or is_too_large
        ):
            alone.append(at)
        else:
            by_link.setdefault(instance.link, {})[at] = instance
    blocks = []
    for link, instances in by_link.items():
        if link.draining:
            alone += instances
        else:
            blocks.append(new_block([*instances.values()], [*instances]))
    owner.blocks = None if alone else blocks
    for at in alone:
        index, order = indices[at], actions.of_row(at)
        if owner.has_ended(index) and actions.resets is None:
            order = PLAIN_RESET
        then_reset = owner.resets_at_once and actions.resets is None
        slots.ask(owner.slots[index], Request(Advance(order, then_reset)))
    return blocks


def send_first_requests(slots: Slots, flights: Flights) -> None:
    """Episodes begin one by one, but those that got their instances together are reset together."""
    arrived, slots.arrived = slots.arrived, []
    resets: dict[Owner, dict[int, Reset]] = {}
    for slot in arrived:
        order = getattr(slot.request and slot.request.item, "order", None)
        if slot.owner.kind is Kind.EPISODE and isinstance(order, Reset):
            resets.setdefault(slot.owner, {})[slot.index] = order
            slot.request = None
        else:
            slots.proceed(slot)
    for owner, own in resets.items():
        flights.reset(owner, own)
