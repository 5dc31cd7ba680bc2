"""Translates for peers that do not list the feature `blocks`. Nothing else knows their ways.

Releases 0.2.0 and 0.3.0 send `Advance` and `Outcomes` as items of a message, where later ones send
frames. Release 0.1.0 has other items altogether, which `first.py` translates.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from envshard.wire import blocks
from envshard.wire import messages as m
from envshard.wire.blocks import Frame, Message
from envshard.wire.columns import Packed
from envshard.wire.legacy import first
from envshard.wire.native import Buffer, append_head

Stepping = m.Advance | m.Step | m.Steps | m.Reset

Render = Callable[[Message], list[Any]]
"""Puts a reply's frame as the client that asked for it expects."""


def to_frames(item: Stepping) -> Iterator[tuple[Frame, Render]]:
    """What an older client's request asks for, and how to answer it."""
    if isinstance(item, m.Advance):
        item.check()
        yield _read_request(blocks.write_request(item)), lambda reply: [_to_outcomes(reply)]
        return
    as_items = first.as_one_item if type(item) is m.Steps else first.as_items
    for advance in first.to_advances(item):
        frame = _read_request(blocks.write_request(advance))
        yield frame, lambda reply: as_items(_to_outcomes(reply))


def for_client(features: Sequence[str]) -> Callable[[Any], Any] | None:
    """What changes each other reply for a client with these features, if anything must."""
    return None if m.COLUMNS in features else first.other_reply


class OldShard:
    """A client's view of a shard that takes no frames."""

    def __init__(self, features: Sequence[str]) -> None:
        self._first = None if m.COLUMNS in features else first.Shard()

    def to_messages(self, outbox: Sequence[Any]) -> list[list[bytes]]:
        items = [_read_request(it).to_advance() if type(it) is Buffer else it for it in outbox]
        return m.to_messages(self._first.outgoing(items) if self._first else items)

    def incoming(self, replies: Sequence[m.Reply]) -> Iterator[m.Reply | Buffer]:
        for reply in self._first.incoming(replies) if self._first else replies:
            yield _to_frame(reply) if isinstance(reply, m.Outcomes) else reply


def _read_request(data: Buffer) -> Frame:
    frame = Frame()
    frame.read_request(data, 0, data.size)
    return frame


def _to_outcomes(message: Message) -> m.Outcomes:
    data, reply = Buffer(), Frame()
    data.append(blocks.to_bytes(message))
    reply.read_reply(data, 0, data.size)
    scores, events = reply.scores(), {event.at: event for event in reply.events or ()}
    for at, (_, terminated, truncated) in enumerate(m.SCORE.iter_unpack(scores)):
        if terminated or truncated:
            events.setdefault(at, m.Event(at, False)).ended = True
    for at, start, checksum in blocks.read_starts(data.take(reply.starts_at, reply.starts_size)):
        event = events.setdefault(at, m.Event(at, False))
        event.start, event.checksum = start, checksum
    observations: Any = reply.values()
    checksums = data.take(reply.checksums_at, 8 * reply.count)
    in_order = [events[at] for at in sorted(events)]
    return m.Outcomes(
        reply.seq, reply.numbers(), observations, scores, reply.infos(), checksums, in_order
    )


def _to_frame(outcomes: m.Outcomes) -> Buffer:
    outcomes.check()
    frame, given = Buffer(), (outcomes.observations, outcomes.infos)
    names = (each.layout if type(each) is Packed else b"" for each in given)
    append_head(frame, max(0, outcomes.seq) % 2**64, outcomes.slots, *names)
    frame.append(outcomes.scores + outcomes.checksums)
    for event in outcomes.events:
        if event.start is not None:
            blocks.append_start(frame, event.at, event.start, event.checksum % 2**64)
    for each in reversed(given):
        frame.append(each.data if type(each) is Packed else b"")
    rare = [e for e in outcomes.events if e.final or e.snapshot or e.score or e.spaces]
    frame.append(blocks.encode_tail((rare, *(c if type(c) is list else None for c in given))))
    return frame
