"""Whether a slot can be moved off a shard that is still alive, and to which shards."""

from collections.abc import Sequence

from envshard.core.shards.link import Link
from envshard.core.slots import outcomes
from envshard.core.slots.state import Kind, RemoteInstance


def can_move(instance: RemoteInstance, replayable: bool) -> bool:
    journal = instance.slot.journal
    if instance.link.snapshots != "never":  # The shard will hand over a fresh snapshot.
        return not (instance.slot.pinned or (journal.unsaved and journal.gap))
    return replayable and not (instance.slot.pinned or journal.gap)


def destinations(instance: RemoteInstance, usable: Sequence[Link]) -> list[Link]:
    """Where a slot on a draining shard may go now."""
    slot = instance.slot
    links = [link for link in usable if link.room >= slot.width]
    if not links or not slot.journal.has_begun or outcomes.what_is_asked(slot) == "reset":
        return links
    if slot.owner.kind is Kind.EPISODE and slot.journal.runs and slot.journal.runs[-1].finished:
        return []
    # An episode finishes under the code that it began with, if it can.
    return [link for link in links if link.code == instance.link.code]


def lighter_shard(instance: RemoteInstance, usable: Sequence[Link]) -> Link | None:
    """Where a vector's slot should go to even the load, if anywhere."""
    link, width = instance.link, instance.slot.width
    fit = (each for each in usable if each.room >= width and each.code == link.code)
    lightest = min(fit, key=lambda each: len(each.residents), default=link)
    staying = len(link.residents) - len(link.leaving)
    if instance.number not in link.residents or len(lightest.residents) >= staying - 1:
        return None
    # Without snapshots, only a replay of the previous episode can show that the copy is exact.
    return lightest if link.snapshots != "never" or len(instance.slot.journal.runs) > 1 else None
