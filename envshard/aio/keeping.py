"""Episodes that outlive their client, as a gateway's do.

An episode's shard keeps a list of *parts*. The first is the *base*: the journal, and a *memo* of
the client's own state. Each step adds a part, sent just before the step. Another client finds the
parts by the episode's name, and adopts the running env. So an episode is lost only if its shard and
its client both die.
"""

import asyncio
from collections.abc import Callable
from enum import Enum
from time import monotonic
from typing import NamedTuple

import msgspec

from envshard.aio.episode import Episode
from envshard.aio.pool import Pool
from envshard.core.history.journal import Journal, Keep
from envshard.core.recovery import saving
from envshard.core.shards.link import Link, Phase
from envshard.core.slots.state import Slot
from envshard.errors import Unavailable
from envshard.formats.checkpoints import SavedSlot
from envshard.protocol import messages as m

_PATIENCE_SECONDS, _BUSY_SECONDS = 600.0, 0.05
_SMALLEST_BASE = 2**15


class Answer(bytes, Enum):
    """Whether the last step's answer has been sent to the caller. Each value is also a part."""

    UNSENT, SENDING, SENT = b"0", b"1", b"2"


class _Base(msgspec.Struct, array_like=True):
    memo: bytes
    journal: SavedSlot | None  # None once the episode has ended.


class Step(msgspec.Struct, array_like=True):
    action: bytes
    memo: bytes


class Found(NamedTuple):
    link: Link
    reply: m.Found
    memo: bytes
    journal: SavedSlot | None
    steps: list[Step]  # The steps since the base. The last may not have run.
    answer: Answer


_encode = msgspec.msgpack.Encoder().encode


class KeptEpisode:
    def __init__(
        self, keeper: "Keeper", name: bytes, episode: Episode, memo: Callable[[], bytes]
    ) -> None:
        self.name, self.episode, self._keeper, self._memo = name, episode, keeper, memo
        self._slot, self._session = episode._slot, episode._session
        self._step, self._pending = 0, b""  # The number and the part of the step that is running.
        self._answer, self._is_answering = Answer.SENT, False
        self._room = 0  # Bytes of parts that may be added before a new base is sent instead.
        self._last_link: Link | None = None  # The shard that was told that the episode has ended.

    def send_base(self) -> None:
        if instance := self._slot.instance:
            self._send(instance.link, self.whole(instance.number))

    def begin_step(self, action: bytes, memo: bytes, is_repeatable: bool) -> None:
        """A step `is_repeatable` if its caller can mark a request as a retry. Otherwise, call
        `note` before and after sending the answer."""
        self._step, self._pending = self._step + 1, _encode(Step(action, memo))
        self._answer, self._is_answering = Answer.UNSENT, not is_repeatable
        self._add(self._pending)

    def end_step(self) -> None:
        """Call once the memo has the step's outcome."""
        self._pending = b""

    def note(self, answer: Answer) -> None:
        if not self._pending:
            self._answer, self._is_answering = answer, answer is Answer.SENDING
            self._add(answer.value)
            self._session.flush_now()

    def end(self) -> None:
        """Frees the slot. The shard keeps the memo for a while."""
        instance, usable = self._slot.instance, self._session.core.slots.usable
        self._pending, self._slot.kept = b"", None
        if link := instance.link if instance else self._last_link or next(iter(usable), None):
            self._last_link = link
            self._send(link, self._keep(0, self._parts(None), True))
        self.episode._close()

    def whole(self, number: int) -> m.Keep:
        parts = self._parts(saving.store_without_snapshots(self._slot))
        self._room = max(_SMALLEST_BASE, len(parts[0]))
        return self._keep(number, parts, True)

    def on_taken(self) -> None:
        self._keeper.on_taken(self.name)

    def let_go(self) -> None:
        self._slot.kept = self._last_link = None
        self.episode._close()

    async def take_snapshot(self) -> None:
        """An adopted episode's journal comes without snapshots."""
        if not self.episode.done and self._session.core.lacks_fresh_snapshot(self._slot):
            self.episode._ask(m.Save(0, 0, False, is_whole=True))
            await self.episode._outcome()

    def _add(self, part: bytes) -> None:
        self._room -= len(part) + 64
        if self._last_link:
            self._send(self._last_link, self._keep(0, [part], False))
        elif self._room < 0:
            self.send_base()
        elif instance := self._slot.instance:
            self._send(instance.link, self._keep(instance.number, [part], False))

    def _parts(self, journal: SavedSlot | None) -> list[bytes]:
        base = _encode(_Base(self._memo(), journal))
        pending = [self._pending] if self._pending else []
        return [base, *pending, self._answer.value]

    def _keep(self, number: int, parts: list[bytes], replaces: bool) -> m.Keep:
        return m.Keep(self.name, number, self._step, parts, replaces, self._is_answering)

    def _send(self, link: Link, keep: m.Keep) -> None:
        if not link.is_down:  # A stream that resumes begins with each base.
            link.outbox.append(keep)
            self._session.flush_soon()


class Keeper:
    def __init__(
        self,
        pool: Pool,
        on_taken: Callable[[bytes], None],
        on_orphans: Callable[[list[bytes]], None],
    ) -> None:
        """`on_taken` must call `let_go` on the named episode, if this client has it."""
        self.on_taken, self._on_orphans = on_taken, on_orphans
        self._pool, self._session, self._core = pool, pool._session, pool._session.core
        self._replies: dict[bytes, dict[Link, m.Found]] = {}  # For the names being looked for.
        self._core.on_kept = self._receive

    def keep(self, name: bytes, episode: Episode, memo: Callable[[], bytes]) -> KeptEpisode:
        episode._slot.kept = kept = KeptEpisode(self, name, episode, memo)
        kept.send_base()
        return kept

    def forget(self, name: bytes, but: Link | None = None) -> None:
        for link in self._core.fleet.links.values():
            if link is not but and not link.is_down:
                link.outbox.append(m.Forget(name))
        self._session.flush_soon()

    def count_loss(self) -> None:
        self._core.slots.count_loss("shard")
        self._session.flush_soon()

    async def find(self, name: bytes) -> Found | None:
        """Raises Unavailable if a shard that may have the episode does not answer. Only one search
        for a name may run at a time."""
        deadline = monotonic() + _PATIENCE_SECONDS
        while True:
            replies, silent = await self._ask_all(name, deadline)
            known = [each for each in replies.items() if each[1].parts]
            states = {reply.state for reply in replies.values()}
            if known and "busy" not in states:
                # A shard that was given up, and has woken, may have an earlier copy.
                link, reply = max(known, key=lambda each: (each[1].step, each[1].state == "ended"))
                if len(known) > 1:
                    self.forget(name, but=link)
                return _read(link, reply)
            if not (silent or states & {"busy", "moved"}):
                return None
            if monotonic() > deadline:
                who = silent[0].name if silent else "its last step"
                raise Unavailable(f"the episode cannot be taken over until {who} answers")
            await asyncio.sleep(_BUSY_SECONDS)

    def adopt(self, found: Found, memo: Callable[[], bytes]) -> KeptEpisode:
        """If `found` has steps, the last must be the episode's next request."""
        session, saved, journal = self._session, found.journal, Journal(Keep.NONE)
        assert saved
        saving.fill(journal, saved, session.owner.log.position, self._core.env.snapshots, {})
        journal.dropped, journal.needs_snapshot = not saved.runs, journal.mode == "step"
        if journal.runs and (actions := [step.action for step in found.steps[:-1]]):
            journal.runs[-1].add(actions)
            journal.runs[-1].checksum = None  # The last step's result brings the checksum.
        slot = Slot(session.owner, next(session.indices), saved.kwargs, origin=saved.origin)
        self._core.adopt(slot, journal, found.link, found.reply, bool(found.steps))
        episode = Episode(session, slot, 0, self._pool)
        del session.listeners[slot.index]  # No request is waiting for an outcome.
        slot.kept = kept = KeptEpisode(self, found.reply.name, episode, memo)
        kept._step, kept._answer = found.reply.step, found.answer
        kept._pending = _encode(found.steps[-1]) if found.steps else b""
        session.flush_soon()
        return kept

    async def _ask_all(
        self, name: bytes, deadline: float
    ) -> tuple[dict[Link, m.Found], list[Link]]:
        """Returns the replies, and the shards that have not answered but still may."""
        session, asked = self._session, set[tuple[Link, float]]()
        replies = self._replies[name] = {}
        try:
            while True:
                session.check_open()
                links = self._core.fleet.links.values()
                silent = [each for each in links if each not in replies and _may_answer(each)]
                if not silent or monotonic() > deadline:
                    return {k: v for k, v in replies.items() if k.phase is Phase.UP}, silent
                for link in silent:
                    if link.phase is Phase.UP and (link, link.down_at) not in asked:
                        asked.add((link, link.down_at))
                        link.outbox.append(m.Find(name))
                        link.searches += 1
                        session.flush_soon()
                session.progress.clear()
                await session.progress.wait()
        finally:
            del self._replies[name]

    def _receive(self, link: Link, reply: m.OfKept) -> None:
        if isinstance(reply, m.Taken):
            self.on_taken(reply.name)
        elif isinstance(reply, m.Orphans):
            self._on_orphans(reply.names)
        else:
            link.searches -= 1
            self._replies.get(reply.name, {})[link] = reply


def _may_answer(link: Link) -> bool:
    """A shard that has failed its probe, or is starting, has no episode to give."""
    is_untried = link.trouble is None and link.rejection is None
    return link.phase is not Phase.DOWN or link.incarnation is not None or is_untried


def _read(link: Link, reply: m.Found) -> Found:
    first, *parts = reply.parts
    base = msgspec.msgpack.decode(first, type=_Base)
    steps = [msgspec.msgpack.decode(part, type=Step) for part in parts if len(part) > 1]
    answer = Answer(parts[-1]) if len(parts[-1]) == 1 else Answer.UNSENT
    return Found(link, reply, base.memo, base.journal, steps, answer)
