"""Follows one holder's slots from batch to batch, and turns what happened to them into takes."""

from typing import Any

import msgspec
from msgspec.structs import replace

from envshard.core.history import earlier_calls
from envshard.core.steps import notes
from envshard.formats import columns, values
from envshard.formats import recordings as stored
from envshard.formats.entries import PLAIN_RESET, Actions, Call, Reset
from envshard.formats.rewards import as_number
from envshard.recording.write.batch import Batch
from envshard.recording.write.open_episodes import Take, Takes

_ERROR_CHARACTERS = 4000


class Track(msgspec.Struct):
    opened: notes.Opened
    begun: int = 0
    place: tuple[str, str] = "", ""  # The shard and the code.
    take: Take | None = None  # The latest, which may be over.
    earlier: list[Reset | Call] | None = []  # Its calls. None once they are too many.
    reset: Reset | None = None  # Of the latest take.

    def remember(self, reset: Reset | None, calls: list[Call]) -> None:
        if self.earlier is not None:
            earlier_calls.extend(self.earlier, reset, calls)
            if earlier_calls.are_too_many(self.earlier):
                self.earlier = None


class Tracks:
    def __init__(self, takes: Takes, tools: set[str]) -> None:
        """`tools` are the methods whose calls count as steps. Only a tool class has any."""
        self.tracks: dict[int, Track] = {}
        self._takes, self._tools = takes, tools
        self._is_closing = False

    def read(self, batch: Batch) -> None:
        unread, changed, finals = batch.reel.notes[::-1], self._takes.changed, batch.reel.finals
        resets = batch.reel.rounds.resets
        for stretch in batch.stretches():
            index, start, stop, first, last, is_reset, ending, total, began, now = stretch
            while unread and unread[-1][0] <= first:
                self._on_note(*unread.pop()[1:])
            if (track := self.tracks.get(index)) is None:
                continue  # It was closed while its step was in flight.
            if is_reset:
                self._begin(track, batch, first, resets.get(first, PLAIN_RESET), began)
                start += 1
            if start < stop and (take := track.take) and not take.is_over:
                take.length += stop - start
                take.total_reward += total
                take.seconds, take.ending, take.is_over = now - take.started, ending, ending > 0
                changed[take.key] = take
                if take.has_steps:
                    take.add(batch.steps(start, stop))
            if finals and last in finals:
                self._begin(track, batch, last, PLAIN_RESET, now)
        while unread:
            self._on_note(*unread.pop()[1:])

    def close(self, now: float) -> None:
        self._is_closing = True
        for index in [*self.tracks]:
            self._on_note(index, now, notes.Closed())

    def _begin(self, track: Track, batch: Batch, position: int, reset: Reset, now: float) -> None:
        take = self._new_take(track, reset, now)
        track.begun += 1
        if take.has_steps:
            take.add(batch.start(position, reset, track.earlier and [*track.earlier]))

    def _new_take(self, track: Track, reset: Reset, now: float, like: Take | None = None) -> Take:
        takes, opened = self._takes, track.opened
        if track.take and not track.take.is_over:
            self._give_up(track.take, opened.is_episode)
        begin = stored.key_of(opened.number, track.begun + 1), now, track.place
        if like:
            take = takes.begin_beside(*begin, like)
        elif opened.leader is not None:
            take = takes.begin_alike(*begin, opened.leader)
        elif reset.seed != values.NONE and not reset.drawn:
            take = takes.begin_alike(*begin, (reset.seed, reset.options, opened.kwargs))
        else:
            take = takes.begin(*begin)
        if reset is not PLAIN_RESET or opened.kwargs != values.EMPTY_DICT:
            take.details = details = stored.Details(values.decode(reset.seed))
            if reset.options != values.NONE:
                details.options = takes.share(reset.options)
            if opened.kwargs != values.EMPTY_DICT:
                details.kwargs = takes.share(opened.kwargs)
        track.take, track.reset = take, reset
        return take

    def _give_up(self, take: Take, is_on_purpose: bool) -> None:
        """A tool class that has been scored keeps its ending, and any other has no return."""
        take.was_stopped = is_on_purpose and take.length > 0 and not self._tools
        take.ending, take.is_over = take.ending or stored.ABANDONED, True
        self._takes.changed[take.key] = take

    def _on_note(self, index: int, now: float, note: Any) -> None:
        if type(note) is notes.Opened:
            self.tracks[index] = Track(note)
            return
        track = self.tracks[index]
        take = track.take if track.take and not track.take.is_over else None
        if type(note) is notes.Placed:
            track.place = note.shard, str(note.code)
            if take:
                take.shard, take.code = track.place
                self._takes.changed[take.key] = take
        elif type(note) is notes.Closed:
            del self.tracks[index]
            if take:
                self._give_up(take, track.opened.is_episode and not self._is_closing)
        elif type(note) is notes.Called:
            self._on_call(track, take, now, note)
        elif type(note) is notes.Continued:
            self._continue(track, now, note)
        elif take and not isinstance(note.order, Reset):
            self._fail(take, now, note)
        elif not track.take and isinstance(note.order, Reset):
            # Its first reset failed. If a later one succeeds, that takes over the id.
            self._fail(self._new_take(track, note.order, now), now, note)

    def _on_call(self, track: Track, take: Take | None, now: float, note: notes.Called) -> None:
        call = note.call
        if call.name not in self._tools and call.name != "get_reward":
            track.remember(track.reset, [call])
        if not take:
            return
        take.add(stored.Called(call, note.value, note.error))
        take.seconds, self._takes.changed[take.key] = now - take.started, take
        if call.name in self._tools:
            take.length, take.ending = take.length + 1, stored.RUNNING
        elif self._tools and call.name == "get_reward" and note.value not in (b"", values.NONE):
            take.total_reward, take.ending = as_number(values.decode(note.value)), stored.TERMINATED

    def _continue(self, track: Track, now: float, note: notes.Continued) -> None:
        earlier = [entry for entry in note.prologue.entries if not isinstance(entry, Actions)]
        track.earlier = None if earlier_calls.are_too_many(earlier) else earlier
        if note.run and not note.run.finished:
            reset, *rest = note.run.entries
            assert isinstance(reset, Reset)
            parent = None if note.parent is None else self.tracks[note.parent].take
            take = self._new_take(track, reset, now, parent)
            take.details = details = take.details or stored.Details()
            details.first_step = note.run.omitted + sum(map(self._count_steps, rest))
            details.parent = parent.key if parent and track.opened.leader is None else None
            lead = [] if note.run.omitted else [replace(reset, options=values.NONE), *rest]
            prologue = track.earlier and [*track.earlier]
            take.add(stored.Start(prologue, lead, note.run.checksum, note.observation, note.info))
        track.begun = int(note.run is not None)

    def _count_steps(self, entry: Any) -> int:
        if isinstance(entry, Actions):
            return columns.length(entry.column)
        return int(entry.name in self._tools)

    def _fail(self, take: Take, now: float, note: notes.Failed) -> None:
        message = values.printable(note.message)[:_ERROR_CHARACTERS]
        if isinstance(note.order, bytes | Call):
            take.add(stored.Failed(note.order, message))
        take.seconds, self._takes.changed[take.key] = now - take.started, take
        if note.is_final:
            take.details = details = take.details or stored.Details()
            details.cause, details.error = note.cause, message
            take.ending, take.is_over = stored.LOST if note.cause else stored.ERROR, True
