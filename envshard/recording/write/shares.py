"""Follows the rows of native vector envs. No row can be replayed alone, so none keeps its steps."""

from typing import Any

import numpy as np

from envshard.core.steps import notes
from envshard.formats import recordings as stored
from envshard.formats import values
from envshard.recording.write.batch import Batch
from envshard.recording.write.open_episodes import OpenEpisode, OpenEpisodes


class _Share:
    """The rows of one slot. Each array has an item for each row."""

    def __init__(self, opened: notes.Opened, now: float) -> None:
        self.number, self.place = opened.number, ("", "")
        self.begun, self.lengths = np.ones(opened.width, int), np.zeros(opened.width, int)
        self.totals, self.started = np.zeros(opened.width), np.full(opened.width, now)
        self.is_resetting = np.zeros(opened.width, bool)  # The row's next step is a reset.
        self.is_partial = np.zeros(opened.width, bool)  # Its episode began before a restore.


class Shares:
    def __init__(self, episodes: OpenEpisodes, resets_next: bool) -> None:
        self.tracks: dict[int, _Share] = {}
        self._episodes, self._resets_next = episodes, resets_next

    def read(self, batch: Batch) -> None:
        unread = batch.buffer.notes[::-1]
        for position, index in enumerate(batch.indices.tolist()):
            while unread and unread[-1][0] <= position:
                self._on_note(*unread.pop()[1:])
            if share := self.tracks.get(index):
                self._on_result(share, batch, position, float(batch.times(position)))
        while unread:
            self._on_note(*unread.pop()[1:])

    def close(self, now: float) -> None:
        for index in [*self.tracks]:
            self._on_note(index, now, notes.Closed())

    def _on_result(self, share: _Share, batch: Batch, position: int, now: float) -> None:
        if batch.is_reset[position]:
            self._end(share, share.lengths > 0, stored.ABANDONED, now)
            share.started[:], share.is_resetting[:], share.is_partial[:] = now, False, False
            return
        _, rewards, ended, cut = values.decode(batch.value(batch.buffer.observations, position))
        share.lengths += ~share.is_resetting
        share.totals += np.where(share.is_resetting, 0, rewards)
        self._end(share, ended, stored.TERMINATED, now)
        self._end(share, cut & ~ended, stored.TRUNCATED, now)
        share.is_resetting = (ended | cut) & self._resets_next

    def _on_note(self, index: int, now: float, note: Any) -> None:
        if type(note) is notes.Opened:
            self.tracks[index] = _Share(note, now)
            return
        share = self.tracks[index]
        if type(note) is notes.Placed:
            share.place = note.shard, str(note.code)
        elif type(note) is notes.Continued and note.run and note.observation:
            *_, ended, cut = values.decode(note.observation)
            share.is_partial, share.is_resetting = ~(ended | cut), (ended | cut) & self._resets_next
        elif type(note) is notes.Failure and note.is_final:
            ending = stored.LOST if note.cause else stored.ERROR
            self._end(share, share.lengths > 0, ending, now, note)
        elif type(note) is notes.Closed:
            self._end(self.tracks.pop(index), share.lengths > 0, stored.ABANDONED, now)

    def _end(self, share: _Share, mask: Any, ending: int, now: float, why: Any = None) -> None:
        rows = np.flatnonzero(mask)
        fields = share.begun, share.started, share.lengths, share.totals, share.is_partial
        each = zip(rows.tolist(), *(field[rows].tolist() for field in fields), strict=True)
        for row, begun, started, length, total, is_partial in each:
            key = stored.key_of(share.number + row, begun)
            episode = OpenEpisode(
                key, ending, started, now - started, length, total, *share.place, 0, 0
            )
            episode.is_over, self._episodes.changed[key] = True, episode
            if why or is_partial:
                episode.details = stored.Details(first_step=None if is_partial else 0)
                if why:
                    episode.details.cause = why.cause
                    episode.details.error = values.printable(why.message)
        share.begun[rows] += 1
        share.started[rows], share.lengths[rows], share.totals[rows] = now, 0, 0
        share.is_partial[rows] = False
