"""A vector's inbox: the latest result of each slot, and which of them the caller has not taken."""

import reprlib
from bisect import bisect_left
from collections.abc import Sequence, Set
from typing import Any

import numpy as np

from envshard.core.steps.blocks import Inbox, Rows
from envshard.errors import EnvError, EpisodeLost
from envshard.formats import columns, values
from envshard.formats.packing import SCORE, Buffer, unpack_scores
from envshard.protocol.frames import Frame, decoded_record
from envshard.protocol.messages import Final
from envshard.sync.infos import Infos, merge
from envshard.sync.observations import Observations

_SCORE_BYTES = SCORE.itemsize
_NOBODY: Set[int] = frozenset()

Batch = tuple[Any, Any, Any, Any, dict[str, Any]]
Receipt = tuple[list[int], tuple[dict[int, Any], ...] | None]


class Results(Inbox):
    def __init__(self, count: int) -> None:
        self.count = count
        self.slots_are_rows = self.merges_infos = True
        self.on_repr: values.OnRepr | None = None
        self._final_infos: Infos | None = None
        self.owed = _NOBODY  # Sent, and not yet handed to the caller.
        self._everyone = frozenset(range(count))
        self.ready: list[int] = []  # The owed slots that have an outcome, in order of arrival.
        self.errors: dict[int, Exception] = {}
        self.losses: dict[int, EpisodeLost] = {}  # Reported by a truncation or with a reset.
        # The last observation and info before a same-step reset.
        self.finals: dict[int, Final] = {}
        self.observations, self.infos = Observations(count), Infos(count)
        self._scores = Buffer(count * _SCORE_BYTES)
        self.score_rows = np.frombuffer(self._scores.view(0, self._scores.size), SCORE)

    def expect(self, indices: list[int]) -> None:
        if len(indices) == self.count:
            self.owed = self._everyone
        else:
            self._owed_set().update(indices)

    def put(self, rows: Rows, reply: Frame) -> None:
        self.put_ending(rows, reply)
        if reply.events is not None:
            self._put_events(rows, reply)
        self.ready += rows.indices

    def free_batch(self, indices: list[int]) -> Any:
        return self.observations.free_batch(indices)

    def put_ending(self, rows: Rows, reply: Frame) -> None:
        """The result is not ready until `put_restart` has added the reset that follows it."""
        self.observations.put(rows, reply)
        self.infos.put(rows, reply)
        rows.places.scatter(self._scores, reply.data, reply.scores_at, _SCORE_BYTES)

    def put_restart(self, rows: Rows, reply: Frame) -> None:
        (observation,) = columns.encoded(self.observations.get(rows.indices))
        (info,) = self.infos.encoded(rows.indices)
        self.finals[rows.indices[0]] = b"", observation, b"", info
        self.observations.put(rows, reply)
        self.infos.put(rows, reply)
        self.ready += rows.indices

    def put_saved(
        self, index: int, observation: bytes, score: tuple[float, bool, bool], info: bytes
    ) -> None:
        self.observations.put_encoded(index, observation)
        self.infos.put_encoded(index, info)
        self.score_rows[index] = score

    def truncate(self, index: int, restart_follows: bool) -> None:
        """The row keeps its last observation."""
        self.score_rows[index] = 0.0, False, True
        self.infos.put_encoded(index, values.EMPTY_DICT)
        if not restart_follows:
            self.ready.append(index)

    def note_loss(self, index: int, loss: EpisodeLost) -> None:
        self.losses[index] = loss

    def fail(self, index: int, error: Exception) -> None:
        self.errors[index] = error
        self.ready.append(index)

    def are_all_ready(self) -> bool:
        return len(self.ready) == len(self.owed)

    def scores(self, indices: list[int] | None) -> tuple[Any, Any, Any]:
        """Rewards, terminated and truncated, as new arrays. None stands for all rows."""
        if indices is None:
            return unpack_scores(self._scores)
        some = Buffer()
        some.append(self.score_rows[indices].tobytes())
        return unpack_scores(some)

    def info(self, indices: list[int], is_whole: bool) -> dict[str, Any]:
        """The slots' infos, with a row for each of `indices` or, if `is_whole`, for every slot."""
        count = self.count if is_whole else len(indices)
        rows: Sequence[int] = indices if is_whole else range(count)
        is_plain = self.merges_infos and len(indices) == count and not self.losses
        if is_plain and (merged := self._merged(indices)) is not None:
            return merged
        decoded, finals, losses = self.infos.decoded(indices, self.on_repr), {}, {}
        for index in self.finals.keys() & indices if self.finals else ():
            finals[rows[bisect_left(indices, index)]] = self._final(self.finals[index])
        for index in self.losses.keys() & indices if self.losses else ():
            lost = {"envshard_lost": True, "envshard_lost_cause": self.losses[index].cause}
            losses[rows[bisect_left(indices, index)]] = lost
        if self.merges_infos:
            parts = []
            for row, info in zip(rows, decoded, strict=True):
                parts += [(row, each) for each in (finals.get(row), info, losses.get(row)) if each]
            return merge(parts, count)
        if len(indices) < count:
            given = dict(zip(rows, decoded, strict=True))
            decoded = [given.get(row, {}) for row in range(count)]
        for row in finals.keys() | losses.keys():
            decoded[row] = {**finals.get(row, {}), **decoded[row], **losses.get(row, {})}
        return {"rows": decoded}

    def take_whole(self, indices: list[int], receipts: list[Receipt]) -> Batch | None:
        """Hands over all rows' results, or returns None unless all are plain and lie in columns."""
        if not (self.slots_are_rows and self.owed) or len(self.ready) < self.count:
            return None
        if self.losses or self.errors:
            return None
        info = self._merged(indices) if self.merges_infos else self.info(indices, True)
        if info is None or (observations := self.observations.whole()) is None:
            return None
        rewards, terminated, truncated = unpack_scores(self._scores)
        receipts.append(self.receipt(indices))
        self.hand_over(indices)
        return observations, rewards, terminated, truncated, info

    def receipt(self, indices: list[int]) -> Receipt:
        """What `take_back` needs, if these are handed over next."""
        if not (self.errors or self.losses or self.finals):
            return indices, None
        return indices, (self.errors.copy(), self.losses.copy(), self.finals.copy())

    def take_back(self, receipt: Receipt) -> None:
        """Undo `hand_over`, for results that never reached the caller."""
        indices, notes = receipt
        self._owed_set().update(indices)
        self.ready = [*dict.fromkeys(indices + self.ready)]
        if notes:
            self.errors.update(notes[0])
            self.losses.update(notes[1])
            self.finals.update(notes[2])

    def hand_over(self, indices: Sequence[int]) -> None:
        if len(indices) == len(self.owed):
            self.owed, self.ready = _NOBODY, []
        else:
            self._owed_set().difference_update(indices)
            self.ready = [*filter(self.owed.__contains__, self.ready)]
        if self.errors or self.losses or self.finals:
            for notes in (self.errors, self.losses, self.finals):
                for index in [*notes]:
                    if index not in self.owed:
                        del notes[index]

    def _final(self, final: Final) -> dict[str, Any]:
        return {
            "final_obs": decoded_record(final[0], final[1], self.on_repr),
            "final_info": decoded_record(final[2], final[3], self.on_repr),
        }

    def _merged(self, indices: list[int]) -> dict[str, Any] | None:
        """None if the infos cannot be merged in columns."""
        count = first = len(indices)
        merged = self.infos.merged(None if count == self.count else indices)
        if merged is None or not self.finals:
            return merged
        infos = self._final_infos = self._final_infos or Infos(self.count)
        infos.clear()
        observations, mask = np.empty(count, object), np.zeros(count, bool)
        for index, final in self.finals.items():
            if (row := bisect_left(indices, index)) < count and indices[row] == index:
                observations[row] = decoded_record(final[0], final[1], self.on_repr)
                mask[row], first = True, min(first, row)
                infos.put_record(index, final[2], final[3])
        if first == count:
            return merged
        if (info := infos.merged(None if count == self.count else indices)) is None:
            return None
        finals: dict[str, Any] = {"final_obs": observations, "_final_obs": mask}
        finals["final_info"], finals["_final_info"] = info, mask.copy()
        # Gymnasium's keys come in the order of the first row that has each.
        items, earlier = [*merged.items()], 0
        while (
            earlier < len(items) and self.infos.first_row_with(items[earlier][0], indices) < first
        ):
            earlier += 2
        items[earlier:earlier] = finals.items()
        return dict(items)

    def _owed_set(self) -> set[int]:
        if not isinstance(self.owed, set):
            self.owed = set(self.owed)
        return self.owed

    def _put_events(self, rows: Rows, reply: Frame) -> None:
        for event in reply.events or ():
            index = rows.indices[event.at]
            if event.final:
                self.finals[index] = event.final
            if event.score:
                reward = reprlib.repr(values.decode(event.score)[0])
                self.errors[index] = EnvError(
                    f"{rows.slots[event.at]} gave the reward {reward}, and a vector can batch only "
                    "numbers; use pool.env() or episodes, which take any reward",
                    env_id=index,
                )
