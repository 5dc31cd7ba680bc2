"""Works out a request's blocks. Slots that have something else to do first are asked one by one."""

from envshard.core.blocks import Actions, Block, Flights, Holder, Request
from envshard.core.homes import new_block
from envshard.core.link import Link
from envshard.core.slots import Slots
from envshard.core.state import Home, Kind
from envshard.wire import messages as m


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
        index = indices[at]
        reset = actions.resets[at] if actions.resets else holder.has_ended(index) and m.PLAIN_RESET
        then_reset = holder.resets_at_once and not reset
        item = m.Advance(0, b"", False, actions.of_row(at), {0: reset} if reset else {}, then_reset)
        slots.ask(holder.slots[index], Request(item))
    return blocks


def send_first_requests(slots: Slots, flights: Flights) -> None:
    """Episodes begin one by one, but those that got their homes together are reset together."""
    arrived, slots.arrived = slots.arrived, []
    resets: dict[Holder, dict[int, m.Reset]] = {}
    for slot in arrived:
        item = slot.request and slot.request.item
        if slot.holder.kind is Kind.EPISODE and isinstance(item, m.Advance) and item.resets:
            resets.setdefault(slot.holder, {})[slot.index], slot.request = item.resets[0], None
        else:
            slots.proceed(slot)
    for holder, own in resets.items():
        flights.reset(holder, own)
