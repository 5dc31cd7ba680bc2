"""Explains why a claim got no slots: who holds them, and what would help."""

from collections import Counter
from collections.abc import Sequence

from envshard.core.shards.link import Link
from envshard.errors import CapacityError
from envshard.protocol.messages import Usage

LOCAL_ADVICE = "give `local` more `shards` or `slots`"
_NAMED = 4


def explain(wanted: int, links: Sequence[Link], waited: float, is_local: bool) -> CapacityError:
    free = sum(link.capacity - link.used for link in links)
    parts = [f"{wanted} slots wanted, {free} free on {len(links)} shards after {waited:.0f} s"]
    usages = [each for link in links for each in link.load.usages]
    if usages:
        parts.append(f"held by {_holders(usages)}")

    departed = [each for each in usages if each.free_in is not None]
    within_share = sum(link.share - link.held for link in links)
    if within_share < wanted <= free:
        share = min(link.share for link in links)
        parts.append(
            f"a client may hold {share} on a shard; raise spec.slotsPerClient or spec.shards"
        )
    elif free < wanted <= free + sum(each.slots for each in departed):
        parts.append(
            "wait for that lease to end, with a longer timeout, or lower spec.leaseSeconds"
        )
    else:
        parts.append(LOCAL_ADVICE if is_local else "raise spec.shards or spec.slotsPerShard")
    return CapacityError("; ".join(parts))


def _holders(usages: list[Usage]) -> str:
    counts: Counter[tuple[str, bool]] = Counter()
    free_in: dict[str, int] = {}
    for each in usages:
        counts[each.name, each.free_in is not None] += each.slots
        free_in[each.name] = max(free_in.get(each.name, 0), each.free_in or 0)
    named = [
        f"{name!r} ({slots}, departed, for {free_in[name]} s more)"
        if has_left
        else f"{name!r} ({slots})"
        for (name, has_left), slots in counts.most_common(_NAMED)
    ]
    return ", ".join(named) + (" and others" if len(counts) > _NAMED else "")
