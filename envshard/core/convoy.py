"""A vector's slots while all goes well, stepped with work for each shard and not for each slot.

A convoy is a shorthand, and decides nothing. Its slots' own records (sequence numbers, requests and
journals) fall behind while it lasts. `disband` brings them up to date, as if each slot had been
stepped alone, and comes before anything else looks at one of them.
"""

from collections.abc import Sequence
from itertools import compress, count
from operator import iadd, itemgetter, or_
from typing import TYPE_CHECKING, Any

from msgspec.structs import astuple

from envshard.core.link import Link
from envshard.core.slot import Home, Inbox, Slot
from envshard.wire import messages as m

if TYPE_CHECKING:
    from envshard.core.slots import Slots

Columns = Sequence[Sequence[Any]]
"""Observations, rewards, terminated, truncated, infos and restarts, each with one for each env."""

_plus_one = (1).__add__
# The journals' limit is looked at only when they catch up, so they must not fall far behind.
_MAX_ROUNDS = 64
_MAX_BYTES = 2**20  # For each slot.


class Convoy:
    def __init__(self, machine: "Slots", slots: Sequence[Slot], inbox: Inbox) -> None:
        self.active = True
        self.in_flight = False
        self.missing = 0  # Lanes that are owed results.
        self._machine, self._rounds, self._bytes_left = machine, 0, _MAX_BYTES * len(slots)
        by_link: dict[Link, dict[int, Home]] = {}
        for row, slot in enumerate(slots):
            assert slot.home is not None
            by_link.setdefault(slot.home.link, {})[row] = slot.home
            slot.inbox = inbox
        self._lanes = [Lane(self, link, homes) for link, homes in by_link.items()]
        rows = [row for homes in by_link.values() for row in homes]
        order = sorted(range(len(rows)), key=rows.__getitem__)
        self._in_order = None if rows == sorted(rows) else itemgetter(*order)

    def send(self, actions: Sequence[bytes], then_reset: bool) -> None:
        """Step each slot, or reset it if its episode has ended."""
        self.in_flight, self.missing = True, len(self._lanes)
        self._bytes_left -= sum(map(len, actions))
        for lane in self._lanes:
            lane.send(actions, then_reset)

    def columns(self) -> Columns:
        """The round's results, once none is missing."""
        columns: list[list[Any]] = [[], [], [], [], [], []]
        observations, rewards, terminated, truncated, infos, restarts = columns
        for lane in self._lanes:
            results = lane.results
            observations += results.observations
            rewards += results.rewards
            terminated += results.terminated
            truncated += results.truncated
            infos += results.infos
            restarts += results.restarts
        return list(map(self._in_order, columns)) if self._in_order else columns

    def end_round(self) -> None:
        """The caller has the results."""
        self.in_flight = False
        for lane in self._lanes:
            lane.end_round()
        self._rounds += 1
        if self._rounds == _MAX_ROUNDS or self._bytes_left < 0:
            self.disband()

    def disband(self) -> None:
        lanes, in_flight = self._lanes, self.in_flight
        self._lanes, self.active, self.in_flight = [], False, False
        for lane in lanes:
            lane.leave(self._machine)
        for lane in lanes if in_flight else ():
            lane.hand_back_round(self._machine)


class Lane:
    """The part of a convoy that is on one shard."""

    def __init__(self, convoy: Convoy, link: Link, homes: dict[int, Home]) -> None:
        self.convoy, self._link = convoy, link
        self._rows, self._homes = list(homes), list(homes.values())
        numbers = [home.number for home in self._homes]
        self._sent = m.Steps(numbers, [home.seq for home in self._homes], [], False)
        self.results: m.Results  # Those of this round, if `missing` is not all.
        self.missing = 0
        self._resting = [at for at, home in enumerate(self._homes) if not home.slot.playing]
        # For each round: actions, results, and which slots were reset and which episodes ended.
        self._log: list[tuple[list[Any], m.Results, list[int], list[int]]] = []
        link.lanes.append(self)
        for home in self._homes:
            home.slot.lane = self

    def send(self, actions: Sequence[bytes], then_reset: bool) -> None:
        own: list[bytes | None] = [*map(actions.__getitem__, self._rows)]
        for at in self._resting:
            own[at] = None
        self._sent = m.Steps(self._sent.slots, [*map(_plus_one, self._sent.seqs)], own, then_reset)
        self._link.outbox.append(self._sent)
        self.missing = len(own)

    def accept(self, results: m.Results) -> bool:
        """Returns whether these results are the next that it is owed."""
        sent, size = self._sent, len(results.slots)
        if size > self.missing or {*map(len, astuple(results))} != {size}:
            return False
        if results.slots != sent.slots or results.seqs != sent.seqs:  # Perhaps one turn's worth.
            at = len(sent.slots) - self.missing
            if (
                results.slots != sent.slots[at : at + size]
                or results.seqs != sent.seqs[at : at + size]
            ):
                return False
            if at:
                results = m.Results(*map(iadd, astuple(self.results), astuple(results)))
        self.results = results
        self.missing -= size
        if not self.missing:
            self.convoy.missing -= 1
        return True

    def end_round(self) -> None:
        results, were_reset = self.results, self._resting
        ended: list[int] = []
        self._resting = []
        if True in results.terminated or True in results.truncated:
            ended = list(compress(count(), map(or_, results.terminated, results.truncated)))
            for at in ended:
                if restart := results.restarts[at]:
                    restart.observation = restart.info = b""
                else:
                    self._resting.append(at)
        results.observations = results.infos = []  # They may be large, and no journal holds them.
        self._log.append((self._sent.actions, results, were_reset, ended))

    def leave(self, machine: "Slots") -> None:
        self._link.lanes.remove(self)
        for home, seq in zip(self._homes, self._sent.seqs, strict=True):
            home.slot.lane, home.seq = None, seq
        if self._log:
            self._journal(machine)

    def hand_back_round(self, machine: "Slots") -> None:
        for home, request in zip(self._homes, self._sent.items(), strict=True):
            home.unanswered = home.slot.request = request
        if self.missing < len(self._homes):
            for home, result in zip(self._homes, self.results.items(), strict=False):
                machine.on_result(home, result)

    def _journal(self, machine: "Slots") -> None:
        slots = [home.slot for home in self._homes]
        actions = list(zip(*(taken for taken, *_ in self._log), strict=True))
        journaled = [0] * len(slots)
        for rounds, (_, results, were_reset, ended) in enumerate(self._log, 1):
            checksums = results.checksums
            for at in were_reset:
                slots[at].begin_episode(m.plain_reset(), results.starts[at], checksums[at])
                journaled[at] = rounds
            for at in ended:
                machine.add_steps(slots[at], actions[at][journaled[at] : rounds], checksums[at])
                journaled[at] = rounds
                slots[at].end_episode()
                if restart := results.restarts[at]:
                    slots[at].begin_episode(m.plain_reset(), restart.start, restart.checksum)
        for at, slot in enumerate(slots):
            if rest := actions[at][journaled[at] :]:
                machine.add_steps(slot, rest, checksums[at])
