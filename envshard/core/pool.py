"""The core's interface: requests and network events in; outcomes, messages and orders out.

A driver calls `plan` before it waits, then sends each link's outbox and carries out the orders.
Steps, resets and messages go to `flights`, the data plane, which calls back here for the rest.
"""

import logging
import random
import secrets
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, Literal

import msgspec
from gymnasium.vector import AutoresetMode

from envshard.core.history.blobs import Storage, Store
from envshard.core.history.journal import Journal, Keep
from envshard.core.history.log import Log
from envshard.core.history.rebuild import Reason
from envshard.core.info import EnvInfo, ShardInfo, Stats, describe_env
from envshard.core.recovery import arrivals, saving
from envshard.core.recovery.fleet import Fleet
from envshard.core.replies import Replies
from envshard.core.shards.link import Link, Phase
from envshard.core.shards.versions import Versions
from envshard.core.slots import outcomes, routing, shortage
from envshard.core.slots.origins import Origins
from envshard.core.slots.placement import Placement
from envshard.core.slots.slots import Slots
from envshard.core.slots.state import Claim, Kind, Slot
from envshard.core.steps import notes
from envshard.core.steps.blocks import Answers, Block, Inbox, Owner, Request, Rows
from envshard.core.steps.capture import Capture
from envshard.core.steps.flights import Flights
from envshard.errors import (
    CapacityError,
    EnvShardError,
    EpisodeLost,
    ProtocolError,
    Unavailable,
)
from envshard.formats import checkpoints, foreign, values
from envshard.formats.descriptions import Code, ServedEnv
from envshard.formats.entries import Call
from envshard.protocol import messages as m
from envshard.protocol.frames import Frame
from envshard.protocol.request_frames import Actions

log = logging.getLogger("envshard")

_TICK_SECONDS = 0.25
_LONG_WAIT_SECONDS = 30.0
_MAX_CONVERSIONS = 64
_KEEP = {Kind.VECTOR: Keep.LAST, Kind.SHARE: Keep.SINCE_SEEDED, Kind.EPISODE: Keep.NONE}

Seen = tuple[Any, dict[str, Any]]
"""The latest observation and info."""


class Core:
    def __init__(
        self,
        wait_timeout: float,
        storage: Storage,
        clock: Callable[[], float] = time.monotonic,
        wall_clock: Callable[[], float] = time.time,
        rng: random.Random | None = None,
        accepts_new_code: bool = True,
        name: str = "",
    ) -> None:
        self.id = secrets.token_hex(5)  # The prefix of each episode's id.
        self.new_capture: Callable[[bool], Capture] | None = None  # Set if the pool records.
        self.on_kept: Callable[[Link, m.OfKept], None] = lambda *_: None
        self.wait_timeout = wait_timeout
        self.wake_at = 0.0
        self.needs_a_shard = False  # Something waits, and no shard is usable.
        self._clock, self._wall_clock = clock, wall_clock
        self._placement = Placement(rng or random.Random())
        self.origins = Origins()
        self._versions = Versions(accepts_new_code)
        self.flights = Flights(self)
        self.slots = Slots(self._placement, self.flights, clock, wait_timeout)
        self._store = Store(storage)
        self._replies = Replies(self.slots, self._versions, self._store)
        self.fleet = Fleet(self.slots, clock, name)
        self._logged_wait_at, self._next_number = 0.0, 0
        self._cautions: set[str] = set()
        # For the latest kwargs that encoding changed: a description of the change.
        self._conversions: dict[bytes, str] = {}

    @property
    def env(self) -> ServedEnv:
        """What this pool's env is. Known once the pool has connected."""
        assert self.fleet.welcome is not None
        return self.fleet.welcome.env

    # What callers ask for. The outcome of a step or a reset arrives in the owner's inbox.

    def owner(
        self,
        kind: Kind,
        inbox: Inbox,
        autoreset: AutoresetMode | None = None,
        truncates: bool = False,
    ) -> Owner:
        owner = Owner(kind, Log(partial(self._warn_of_overflow, kind)), inbox, autoreset, truncates)
        owner.capture = self.new_capture(kind is Kind.SHARE) if self.new_capture else None
        return owner

    def open(
        self,
        owner: Owner,
        kwargs: dict[int, bytes],
        timeout: float,
        widths: Sequence[int] | None = None,
    ) -> list[Slot]:
        """Claim one slot for each index, all or none. The slots take requests at once."""
        leader = self._next_number if owner.kind is Kind.EPISODE and len(kwargs) > 1 else None
        # Reading the generators takes longer than a cheap episode.
        if owner.kind is not Kind.EPISODE:
            self.origins.read_generators()
        slots = [
            self._add(Slot(owner, index, each, width), Journal(_KEEP[owner.kind]), leader)
            for (index, each), width in zip(
                kwargs.items(), widths or [1] * len(kwargs), strict=True
            )
        ]
        if owner.autoreset:
            owner.stopped.update(kwargs)
        self.slots.claim(Claim(slots, self._clock(), timeout))
        return slots

    def fork(self, parent: Slot, index: int, answers: Answers, seen: Seen = (None, {})) -> Slot:
        if why := parent.journal.gap if self.slots.replayable else "it is not replayable":
            raise EpisodeLost(f"{parent} cannot be forked: {why}", **outcomes.evidence(parent))
        if parent.loss:
            raise parent.loss
        slot = self._add(
            Slot(parent.owner, index, parent.kwargs, origin=parent.origin), Journal(Keep.NONE)
        )
        self.copy(parent, slot, answers, seen)
        return slot

    def copy(self, parent: Slot, slot: Slot, answers: Answers, seen: Seen) -> None:
        """Make `slot`, which has had no request, a copy of `parent`."""
        slot.owner.log.journals[slot.index] = parent.journal.copy(slot.owner.log.position)
        if slot.owner.capture:
            observation, info = map(values.encode_info, seen)
            saving.note_copy(slot, (observation, info), parent)
        slot.request = Request(m.Describe(0, 0, False), answers)
        arrivals.become_copy(self.slots, slot)

    def note_score(self, slot: Slot, is_sure: bool) -> None:
        if slot.owner.capture and slot.owner.slots.get(slot.index) is slot:
            slot.owner.capture.note(slot.index, notes.Scored(is_sure))

    def lacks_fresh_snapshot(self, slot: Slot) -> bool:
        """If so, `ask` for a `Save` before a fork or a checkpoint."""
        journal, may_save = slot.journal, self.env.snapshots != "never" and self.slots.replayable
        return may_save and journal.has_begun and not (slot.loss or journal.is_at_snapshot)

    def save(self, slots: Sequence[Slot], owner: Any) -> bytes:
        if not self.slots.replayable:
            self.slots.warn("the env is not replayable, so `restore` will refuse this checkpoint")
        return saving.save(slots, owner, self.env, self._versions.code)

    def read_checkpoint(self, data: bytes, *kinds: type) -> checkpoints.Checkpoint:
        """Raises for any obstacle that can be seen before a slot is taken."""
        checkpoint = checkpoints.decode(data)
        saving.check_fits(checkpoint, self.env, kinds)
        if not self.slots.replayable:
            raise EpisodeLost("the env is not replayable, so it is never copied or restored")
        for slot in checkpoint.slots:
            self.encode_kwargs(values.decode(slot.kwargs))
        self.slots.warn(
            self._versions.check_checkpoint(Code(checkpoint.code, checkpoint.fingerprint))
        )
        return checkpoint

    def restore(
        self, owner: Owner, checkpoint: checkpoints.Checkpoint, timeout: float, first: int = 0
    ) -> list[Slot]:
        """Like `open`, but the slots continue from the saved ones, with indices from `first`."""
        slots = []
        roots = saving.store_blobs(self._store, checkpoint.blobs, checkpoint.slots)
        for at, each in enumerate(checkpoint.slots):
            journal = Journal(_KEEP[owner.kind])
            saving.fill(journal, each, owner.log.position, self.env.snapshots, roots)
            slot = Slot(owner, first + at, each.kwargs, each.width, origin=each.origin)
            slots.append(self._add(slot, journal))
            if owner.capture:
                saving.note_copy(slots[-1], saving.last_seen(checkpoint, at))
        self.slots.claim(Claim(slots, self._clock(), timeout), Reason.RESTORE)
        return slots

    def adopt(
        self, slot: Slot, journal: Journal, link: Link, found: m.Found, repeats: bool
    ) -> None:
        """With `repeats`, the slot's first request must be its last step, again."""
        self.slots.warn(self._versions.adopt(link))
        arrivals.adopt(self.slots, self._add(slot, journal), link, found, repeats)

    def ask(self, slot: Slot, item: Call | m.Describe | m.Save, answers: Answers) -> None:
        if isinstance(item, Call) and item.name in self._calls_of_an_episode:
            item = msgspec.structs.replace(item, is_of_episode=True)
        asked = m.Invoke(0, 0, False, item) if isinstance(item, Call) else item
        self.slots.ask(slot, Request(asked, answers))

    def encode_kwargs(self, kwargs: Any) -> bytes:
        if kwargs is None:
            return values.EMPTY_DICT
        if not isinstance(kwargs, dict) or not all(isinstance(name, str) for name in kwargs):
            raise TypeError(f"kwargs must be a dict with text keys, not {kwargs!r}")
        allowed = self.env.client_kwargs
        if "*" not in allowed and (others := [name for name in kwargs if name not in allowed]):
            raise ValueError(
                f"the shards do not take the kwargs {others} from a client, only {allowed}; "
                "add them to spec.env.clientKwargs or --client-kwargs"
            )
        encoded = values.encode_checked("kwargs", dict(sorted(kwargs.items())))
        if changed := foreign.find_conversion("kwargs", kwargs):
            self._conversions[encoded] = changed
            if len(self._conversions) > _MAX_CONVERSIONS:
                del self._conversions[next(iter(self._conversions))]
        return encoded

    def shards(self) -> list[ShardInfo]:
        return [
            ShardInfo(link.name, link.endpoint.url, link.capacity, link.used, link.draining)
            for link in self.fleet.links.values()
            if link.incarnation
        ]

    def stats(self) -> Stats:
        return replace(self.slots.stats)

    def env_info(self) -> EnvInfo:
        return describe_env(self.env, self._versions.code.package)

    def check_not_vectorized(self) -> None:
        if self.env.native_mode:
            raise ValueError(
                f"{self.env.id!r} is served as a native vector env, which has no single envs "
                "or episodes; use pool.vector(n), or serve it without `vectorized`"
            )

    def vacancies(self) -> int:
        """Slots that a new claim would get without waiting."""
        if not (usable := [link for link in self.slots.usable if link.usable]):
            why = self._versions.refusal or self.fleet.troubles()
            raise Unavailable(f"no shard takes new episodes: {why}")
        room = sum(max(0, link.room) for link in usable)
        return room - sum(claim.width for claim in self._placement)

    def count_lasting_shards(self) -> int:
        """Includes shards that are restarting, so that the count does not depend on the moment."""
        links = self.fleet.links.values()
        return sum(link.listed and not (link.rejection or link.draining) for link in links)

    def check_fits(self, count: int, what: Literal["group", "vector"]) -> None:
        """Shards that are restarting count as being as large as the others. Nothing is raised if
        the claim may wait for more shards."""
        is_local = self.fleet.is_local
        may_wait = not is_local and (what == "vector" or self.fleet.may_grow)
        links = [link for link in self.fleet.links.values() if not link.rejection]
        assert self.fleet.welcome is not None
        usual = self.fleet.welcome.slots_per_client
        capacity = sum(link.share or usual for link in links)
        if links and count > capacity and not may_wait:
            is_capped = any(link.share < link.capacity for link in links)
            advice = f"raise spec.shards or spec.slotsPer{'Client' if is_capped else 'Shard'}"
            raise CapacityError(
                f"a {what} of {count} cannot fit the pool's {capacity} slots on {len(links)} "
                f"shards; {shortage.LOCAL_ADVICE if is_local else advice}"
            )

    # What the data plane leaves to the control plane.

    def route(self, owner: Owner, indices: list[int], actions: Actions) -> list[Block]:
        return routing.route(self.slots, owner, indices, actions)

    def on_events(self, link: Link, rows: Rows, reply: Frame, restarts: bool) -> None:
        self._replies.on_events(link, rows, reply, restarts)

    def on_items(self, link: Link, replies: Sequence[m.Reply]) -> None:
        for reply in replies:
            if link.phase is Phase.DOWN:
                return
            self._receive_other(link, reply)

    def plan(self) -> None:
        fleet, slots, now = self.fleet, self.slots, self._clock()
        if slots.arrived:
            routing.send_first_requests(slots, self.flights)
        ticks = fleet.changed or now >= self.wake_at
        if not (ticks or self._placement.is_due):
            return
        if ticks:
            self.wake_at = min(now + _TICK_SECONDS, fleet.tick(now))
            slots.usable = self._versions.choose(fleet.links.values())
            self._expire_claims(now)
        self._placement.serve(slots.usable, now, self._wall_clock())
        self.needs_a_shard = not slots.usable and self._placement.is_waiting
        slots.leave_draining(fleet.links.values())
        slots.instances.send_waves()
        slots.tell_losses()
        with_room = (len(link.residents) for link in slots.usable if link.room > 0)
        fewest = min(with_room, default=2**53)
        for link in fleet.links.values():
            link.is_crowded, link.is_emptying = len(link.residents) > fewest + 1, link.load.draining
        fleet.changed = self._placement.is_due = False

    def _add(self, slot: Slot, journal: Journal, leader: int | None = None) -> Slot:
        number, self._next_number = self._next_number, self._next_number + slot.width
        slot.origin = slot.origin or self.origins.of(number if leader is None else leader)
        slot.name = "" if slot.owner.kind is Kind.SHARE else f"{self.id}-{number}"
        if capture := slot.owner.capture:
            is_episode = slot.owner.kind is Kind.EPISODE
            capture.note(
                slot.index, notes.Opened(number, slot.kwargs, slot.width, leader, is_episode)
            )
        slot.conversion = self._conversions.get(slot.kwargs) if self._conversions else None
        slot.owner.slots[slot.index], slot.owner.log.journals[slot.index] = slot, journal
        return slot

    def _warn_of_overflow(self, kind: Kind, index: int, journal: Journal) -> None:
        if not self.slots.replayable or (journal.unsaved and journal.mode != "auto"):
            return
        if not journal.prologue:
            until = "from now on"
        elif journal.needs_snapshot and not journal.unsaved:
            until = "until its next snapshot"
        else:
            until = "until a reset with a seed" if kind is Kind.SHARE else "until its next episode"
        self.slots.warn(
            f"the journal of {kind.value} {index} passed 100,000 entries or 64 MiB and was "
            f"dropped{journal.why_no_snapshot}; it cannot be recovered {until}"
        )

    @cached_property
    def _calls_of_an_episode(self) -> set[str]:
        """The names of the calls that are a tool class's steps."""
        info = self.env_info()
        names = {"get_reward", *(tool["function"]["name"] for tool in info.tools)}
        return names if info.library == "tools" else set()

    def _receive_other(self, link: Link, reply: m.Reply) -> None:
        if isinstance(reply, m.Load):
            self.fleet.changed |= not link.has_load or reply.draining
            link.load, link.has_load, link.owes_receipt = reply, True, True
            link.is_emptying = reply.draining
            self._placement.is_due = True
        elif isinstance(reply, m.Opened):
            arrivals.on_opened(self.slots, self._versions, link, reply)
        elif isinstance(reply, m.SlotReply):
            self._replies.on_reply(link, reply)
        elif isinstance(reply, m.Closed):
            link.closing.discard(reply.slot)
        elif isinstance(reply, m.Welcome):
            if link.phase is Phase.GREETING:
                self.fleet.welcomed(link, reply)
        elif isinstance(reply, m.Caution):
            if reply.message not in self._cautions:  # Each shard says the same.
                self._cautions.add(reply.message)
                self.slots.warn(reply.message)
        elif isinstance(reply, m.OfKept):
            self.on_kept(link, reply)
        elif isinstance(reply, m.Refusal):
            raise ProtocolError(f"it refused the stream: {reply.message}")

    def _expire_claims(self, now: float) -> None:
        hopeless = self.fleet.hopeless() or self._versions.refusal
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
        usable, waited = self.slots.usable, now - claim.since
        if usable:
            return shortage.explain(claim.width, usable, waited, self.fleet.is_local)
        why = self.fleet.troubles()
        return Unavailable(f"no shard for {claim.slots[0]} after {waited:.0f} s: {why}")
