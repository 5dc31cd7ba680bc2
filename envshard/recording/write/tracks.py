"""Follows one owner's slots from batch to batch, and turns what happened to them into episodes."""

from copy import copy
from typing import Any, cast

import msgspec
from msgspec.structs import replace

from envshard.core.history import earlier_calls
from envshard.core.steps import notes
from envshard.formats import columns, values
from envshard.formats import recordings as stored
from envshard.formats.entries import PLAIN_RESET, Actions, Call, Reset
from envshard.formats.rewards import as_number
from envshard.recording.write.batch import Batch
from envshard.recording.write.open_episodes import OpenEpisode, OpenEpisodes

_ERROR_CHARACTERS = 4000


class Track(msgspec.Struct):
    opened: notes.Opened
    begun: int = 0
    place: tuple[str, str] = "", ""  # The shard and the code.
    episode: OpenEpisode | None = None  # The latest, which may be over.
    earlier: list[Reset | Call] | None = []  # Lasting calls, or None once they are too many.
    reset: Reset | None = None  # Of the latest episode.

    def remember(self, reset: Reset | None, calls: list[Call]) -> None:
        if self.earlier is not None:
            earlier_calls.extend(self.earlier, reset, calls)
            if earlier_calls.are_too_many(self.earlier):
                self.earlier = None


class Tracks:
    def __init__(self, episodes: OpenEpisodes, tools: set[str]) -> None:
        """`tools` are the methods whose calls count as steps. Only a tool class has any."""
        self.tracks: dict[int, Track] = {}
        self._episodes, self._tools = episodes, tools

    def read(self, batch: Batch) -> None:
        unread, changed = batch.buffer.notes[::-1], self._episodes.changed
        finals, resets = batch.buffer.finals, batch.buffer.rounds.resets
        for stretch in batch.stretches():
            index, start, stop, first, last, is_reset, ending, total, began, now = stretch
            while unread and unread[-1][0] <= first:
                self._on_note(*unread.pop()[1:])
            if (track := self.tracks.get(index)) is None:
                continue  # The slot was closed while its step was in flight.
            if is_reset:
                self._begin(track, batch, first, resets.get(first, PLAIN_RESET), began)
                start += 1
            if start < stop and (episode := track.episode) and not episode.is_over:
                if episode.ending and episode.details:  # It was scored, and goes on after all.
                    episode.details.was_stopped = False
                episode.length += stop - start
                episode.total_reward += total
                episode.seconds = now - episode.started
                episode.ending, episode.is_over = ending, ending > 0
                changed[episode.key] = episode
                if episode.has_steps:
                    episode.add(batch.steps(start, stop))
            if finals and last in finals:
                self._begin(track, batch, last, PLAIN_RESET, now)
        while unread:
            self._on_note(*unread.pop()[1:])

    def close(self, now: float) -> None:
        for index in [*self.tracks]:
            self._on_note(index, now, notes.Closed())

    def _begin(self, track: Track, batch: Batch, position: int, reset: Reset, now: float) -> None:
        episode = self._new_episode(track, reset, now)
        track.begun += 1
        if episode.has_steps:
            # A copy, since the episode's own calls may join `earlier` before this is written.
            episode.add(batch.start(position, reset, copy(track.earlier)))

    def _new_episode(
        self, track: Track, reset: Reset, now: float, like: OpenEpisode | None = None
    ) -> OpenEpisode:
        episodes, opened = self._episodes, track.opened
        if track.episode and not track.episode.is_over:
            if opened.is_episode and track.episode.length:  # Its trainer has gone on to the next.
                self._score(track.episode)
            self._give_up(track.episode)
        begin = stored.key_of(opened.number, track.begun + 1), now, track.place
        if like:
            episode = episodes.begin_beside(*begin, like)
        elif opened.leader is not None:
            episode = episodes.begin_alike(*begin, opened.leader)
        elif reset.seed != values.NONE and not reset.drawn:
            episode = episodes.begin_alike(*begin, (reset.seed, reset.options, opened.kwargs))
        else:
            episode = episodes.begin(*begin)
        if reset is not PLAIN_RESET or opened.kwargs != values.EMPTY_DICT:
            episode.details = details = stored.Details(values.decode(reset.seed))
            if reset.options != values.NONE:
                details.options = episodes.share(reset.options)
            if opened.kwargs != values.EMPTY_DICT:
                details.kwargs = episodes.share(opened.kwargs)
        track.episode, track.reset = episode, reset
        return episode

    def _score(self, episode: OpenEpisode) -> None:
        """Counts the return so far as the score. A tool class is scored only by `get_reward`."""
        if not self._tools:
            episode.details = episode.details or stored.Details()
            episode.details.was_stopped, episode.ending = True, stored.ABANDONED
            self._episodes.changed[episode.key] = episode

    def _give_up(self, episode: OpenEpisode) -> None:
        """Ends the episode as abandoned, unless it was scored and so has an ending."""
        episode.ending, episode.is_over = episode.ending or stored.ABANDONED, True
        self._episodes.changed[episode.key] = episode

    def _on_note(self, index: int, now: float, note: Any) -> None:
        if type(note) is notes.Opened:
            self.tracks[index] = Track(note)
            return
        track = self.tracks[index]
        episode = track.episode if track.episode and not track.episode.is_over else None
        if type(note) is notes.Placed:
            track.place = note.shard, str(note.code)
            if episode:
                episode.shard, episode.code = track.place
                self._episodes.changed[episode.key] = episode
        elif type(note) is notes.Closed:
            del self.tracks[index]
            if episode:
                self._give_up(episode)
        elif type(note) is notes.Scored:
            if episode and (note.is_sure or episode.length):
                self._score(episode)
        elif type(note) is notes.Called:
            self._on_call(track, episode, now, note)
        elif type(note) is notes.Continued:
            self._continue(track, now, note)
        elif episode and not isinstance(note.order, Reset):
            self._fail(episode, now, note)
        elif not track.episode and isinstance(note.order, Reset):
            # The slot's first reset failed. A later reset that succeeds takes over the id.
            self._fail(self._new_episode(track, note.order, now), now, note)

    def _on_call(
        self, track: Track, episode: OpenEpisode | None, now: float, note: notes.Called
    ) -> None:
        call = note.call
        if self._outlasts(call):
            track.remember(track.reset, [call])
        if not episode:
            return
        episode.add(stored.Called(call, note.value, note.error, values.printable(note.printed)))
        episode.seconds, self._episodes.changed[episode.key] = now - episode.started, episode
        if call.name in self._tools:
            episode.length, episode.ending = episode.length + 1, stored.RUNNING
        elif self._tools and call.name == "get_reward" and note.value not in (b"", values.NONE):
            episode.total_reward = as_number(values.decode(note.value))
            episode.ending = stored.TERMINATED

    def _continue(self, track: Track, now: float, note: notes.Continued) -> None:
        earlier = [entry for entry in note.prologue.entries if not isinstance(entry, Actions)]
        prologue = None if earlier_calls.are_too_many(earlier) else earlier
        track.earlier = copy(prologue)
        if note.run:
            calls = [each for each in note.run.entries if isinstance(each, Call)]
            track.remember(cast(Reset, note.run.entries[0]), [*filter(self._outlasts, calls)])
        if note.run and not note.run.finished:
            reset, *rest = note.run.entries
            assert isinstance(reset, Reset)
            parent = None if note.parent is None else self.tracks[note.parent].episode
            episode = self._new_episode(track, reset, now, parent)
            episode.details = details = episode.details or stored.Details()
            details.first_step = note.run.omitted + sum(map(self._count_steps, rest))
            details.parent = parent.key if parent and track.opened.leader is None else None
            lead = [] if note.run.omitted else [replace(reset, options=values.NONE), *rest]
            episode.add(
                stored.Start(prologue, lead, note.run.checksum, note.observation, note.info)
            )
        track.begun = int(note.run is not None)

    def _outlasts(self, call: Call) -> bool:
        """Whether the call bears on later episodes too."""
        return call.name not in self._tools and call.name != "get_reward"

    def _count_steps(self, entry: Any) -> int:
        if isinstance(entry, Actions):
            return columns.length(entry.column)
        return int(entry.name in self._tools)

    def _fail(self, episode: OpenEpisode, now: float, note: notes.Failure) -> None:
        order = note.order
        is_step = isinstance(order, bytes) or (
            isinstance(order, Call) and order.name in self._tools
        )
        if episode.ending and not is_step:  # It has been played and scored.
            episode.is_over = note.is_final
            return
        message = values.printable(note.message)[:_ERROR_CHARACTERS]
        if isinstance(note.order, bytes | Call):
            episode.add(stored.FailedOrder(note.order, message))
        episode.seconds, self._episodes.changed[episode.key] = now - episode.started, episode
        if note.is_final:
            episode.details = details = episode.details or stored.Details()
            details.cause, details.error, details.was_stopped = note.cause, message, False
            details.traceback = values.printable(note.traceback)[-_ERROR_CHARACTERS:] or None
            episode.ending, episode.is_over = stored.LOST if note.cause else stored.ERROR, True
