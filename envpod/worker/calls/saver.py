"""Gives a slot's client what it needs for an exact copy: snapshots, and notes of lasting state."""

import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress
from time import monotonic
from typing import Any

from msgspec.structs import replace

from envpod import vitals as v
from envpod.worker.calls.budget import Budget
from envpod.worker.calls.counts import Counts
from envpod.worker.calls.instance import Instance
from envpod.worker.calls.served import Served
from envpod.worker.envs import adapting
from envpod.worker.failures import ENV_ERRORS
from envpod.worker.lasting import attributes, gaps, notes
from envpod.worker.snapshots.snapshots import Blobs, Incomplete, Progress, Snapshots
from envshard.formats import foreign, spaces, values
from envshard.formats.entries import Reset
from envshard.protocol import messages as m

log = logging.getLogger("envpod")

# A text env gives a snapshot with every result if a snapshot takes no longer than this,
_QUICK_SECONDS = 0.01
_SHARE_OF_A_PAUSE = 0.1  # or takes no more than this much of the time between its steps.
_RARER_NOTES = 5  # Beside snapshots, notes are needed only if a snapshot fails.
# Any env gives a snapshot at its first reset, unless that takes longer than this.
_SLOW_SECONDS = 0.1


class Saver:
    def __init__(
        self, instance: Instance, counts: Counts, served: Served, is_episode: bool
    ) -> None:
        assert served.snapshots
        self._snapshots: Snapshots = served.snapshots
        self.instance, self._counts, self._modules = instance, counts, served.modules
        self._served, self._settings, self._is_episode = served, served.settings, is_episode
        self._is_auto = served.settings.snapshots == "auto"
        self.snapshot_budget, self.note_budget, self.blobs = Budget(), Budget(), Blobs()
        self.is_eager = served.settings.snapshots == "step"
        self._changes = self._modules.changes, self._modules.changes_of_numbers
        self._gap: str | None = None  # Once a snapshot has lacked state, all later ones do.
        self._answered_at, self._note_seconds = 0.0, 0.0
        self._note: notes.Note | None = None
        self._has_snapshot = False

    def meet(self, env: Any) -> None:
        """Call once the slot has its env."""
        if self._is_auto:
            is_numeric = spaces.is_numeric(foreign.from_gym(adapting.spaces_of(env)[1]))
            self.is_eager = not is_numeric or bool(self.instance.sandboxes)

    def can_afford(self, is_reset: bool) -> bool:
        """Whether an eager slot gives a snapshot with this result."""
        if (cost := self._snapshots.cost) <= _QUICK_SECONDS:
            return True
        before, self._answered_at = self._answered_at, monotonic()
        if not self._is_auto or self.instance.sandboxes:
            return True
        if is_reset:
            return cost <= _SLOW_SECONDS
        return cost <= _SHARE_OF_A_PAUSE * (self._answered_at - before)

    def snapshot(self, state: Progress) -> m.Snapshot:
        self.instance.heartbeat[v.BEAT] = began = monotonic()
        try:
            taken = self._take(state)
        except ENV_ERRORS as error:
            taken = m.Snapshot(b"", state.count, values.printable(str(error))[:2000])
            self._gap = taken.problem if isinstance(error, Incomplete) else self._gap
        self._tidy()
        self._has_snapshot, seconds = not taken.problem, monotonic() - began
        self._snapshots.note_cost(seconds)
        self.snapshot_budget.renew(seconds)
        size = len(taken.data) + (sum(map(len, taken.blobs)) if taken.blobs else 0)
        self._counts.snapshots.append((seconds, size))
        return taken

    async def load(self, data: bytes) -> Progress:
        instance = self.instance
        state = await instance.replace(
            self._served, lambda: self._snapshots.load(data, instance.kwargs, self.blobs)
        )
        instance.streams.restore(state.streams)
        self._modules.restore(state.modules)
        self.meet(instance.env)
        return state

    def begin_note(self) -> None:
        """Call just before a reset."""
        first, began, self._note = self.instance.first, monotonic(), None
        was_reset = self.instance.streams.begun > 1
        if self._is_auto and not was_reset and self._snapshots.cost > _SLOW_SECONDS:
            self.snapshot_budget.renew(self._snapshots.cost)
        can_note = first and first.is_of_new_env and self._settings.replayable
        # No note can hold an object that changes unseen. So the journal must keep all episodes,
        # whose replay changes that object too.
        if first and can_note and not (was_reset and first.has_unseen_mover()):
            self._note = _unless_it_fails(lambda: notes.begin(first, was_reset))
        self._note_seconds = monotonic() - began

    def finish_note(self) -> bytes | None:
        first, began, note, self._note = self.instance.first, monotonic(), self._note, None
        body = _unless_it_fails(lambda: notes.finish(note, first)) if note and first else None
        self._tidy()
        seconds = self._note_seconds + monotonic() - began
        if not (self.is_eager and seconds <= _QUICK_SECONDS):
            self.note_budget.renew(seconds * (_RARER_NOTES if self._has_snapshot else 1))
        return body and self._snapshots.sign_note(body, self.instance.kwargs)

    async def reset_as_noted(
        self, entry: Reset, reset: Callable[[Reset], Awaitable[Any]], is_strict: bool
    ) -> None:
        """In a replay: gives a new instance the entry's note, and then resets it."""
        assert entry.note and self.instance.first
        body, is_signed = self._snapshots.read_note(entry.note, self.instance.kwargs)
        laying = notes.Laying(body, is_signed, self.instance.first)
        if laying.needs_a_reset_first:
            # Seeded, as most first resets are. If this reset raises, the note may still suffice.
            seed = values.encode(0) if entry.seed == values.NONE else entry.seed
            with suppress(Exception):
                await reset(replace(entry, start=None, seed=seed))
        laying.lay()
        await reset(entry)
        laying.check(is_strict)

    def _take(self, state: Progress) -> m.Snapshot:
        modules, (changes, changes_of_numbers) = self._modules, self._changes
        if self._gap:
            return m.Snapshot(b"", state.count, self._gap)
        if self._is_auto:
            modules.look()
            if modules.changes != changes:
                raise Incomplete(f"{modules.changed} has changed, and is no part of its pickle")
        if modules.generators:
            state.modules = modules.save()
        env, first, kwargs = self.instance.env, self.instance.first, self.instance.kwargs
        assert env is not None and first, "the slot has no env to save"
        links = first.links if first.is_of_new_env and not self._is_episode else None
        find_gap = self._find_gap if self._is_auto else None
        taken = self._snapshots.take(env, kwargs, state, self.blobs, links, find_gap)
        if taken.roots and self._is_auto:
            self.is_eager = True
        taken.is_periodic = not self.is_eager
        # A module's number is most often a harmless counter, and an isolated simulator most often
        # keeps state in its process. Neither is sure, so the snapshot is only marked as doubtful.
        is_apart = taken.is_periodic and self._settings.is_isolated
        if self._is_auto and (is_apart or modules.changes_of_numbers != changes_of_numbers):
            taken.is_doubtful = True
        return taken

    def _tidy(self) -> None:
        """Call after reading the env. An eager slot's would be read again at its next step."""
        if not self.is_eager:
            attributes.make_quick(self.instance.env)

    def _find_gap(self, hooked: list[Any]) -> str | None:
        assert self.instance.first
        return gaps.left_out(self.instance.first, hooked)


def _unless_it_fails(noting: Callable[[], Any]) -> Any:
    """Reading an env's objects may raise anything, and the episode must still go on."""
    try:
        return noting()
    except Exception:
        log.exception("the env's lasting state could not be noted")
        return None
