"""Works out a request's blocks. Slots that have something else to do first are asked one by one."""

from envshard.core.shards.link import Link
from envshard.core.slots.instances import new_block
from envshard.core.slots.slots import Slots
from envshard.core.slots.state import Home, Kind
from envshard.core.steps.blocks import Advance, Block, Holder, Request
from envshard.core.steps.flights import Flights
from envshard.formats.entries import PLAIN_RESET, Reset
from envshard.protocol.request_frames import Actions


def route(slots: Slots, holder: Holder, indices: list[int], actions: Actions) -> list[Block]:
    by_link: dict[Link, dict[int, Home]] = {}
    alone, is_too_large = [], actions.is_too_large()
    for at, index in enumerate(indices):
        slot = holder.slots[index]
        if type(home := slot.state) is not Home or slot.loss or slot.suspicion or is_too_large:
            alone.append(at)
        elif home.link in by_link:
            by_link[home.link][at] = home
        else:
            by_link[home.link] = {at: home}
    blocks = []
    for link, homes in by_link.items():
        if link.draining:
            alone += homes
        else:
            blocks.append(new_block([*homes.values()], [*homes]))
    holder.blocks = None if alone else blocks
    for at in alone:
        index, order = indices[at], actions.of_row(at)
        if holder.has_ended(index) and actions.resets is None:
            order = PLAIN_RESET
        then_reset = holder.resets_at_once and actions.resets is None
        slots.ask(holder.slots[index], Request(Advance(order, then_reset)))
    return blocks


def send_first_requests(slots: Slots, flights: Flights) -> None:
    """Episodes begin one by one, but those that got their homes together are reset together."""
    arrived, slots.arrived = slots.arrived, []
    resets: dict[Holder, dict[int, Reset]] = {}
    for slot in arrived:
        order = getattr(slot.request and slot.request.item, "order", None)
        if slot.holder.kind is Kind.EPISODE and isinstance(order, Reset):
            resets.setdefault(slot.holder, {})[slot.index], slot.request = order, None
        else:
            slots.proceed(slot)
    for holder, own in resets.items():
        flights.reset(holder, own)
