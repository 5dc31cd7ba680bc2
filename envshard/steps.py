"""Results as `gymnasium.Env.step` gives them, for a single env and for episodes."""

from typing import Any

from envshard.core.state import Rows
from envshard.errors import ProtocolError
from envshard.wire import columns, values
from envshard.wire import messages as m

Step = tuple[Any, float, bool, bool, dict[str, Any]]


class Steps(dict[int, Any]):
    """An inbox that holds a `Step` or an error for each slot's index."""

    def __init__(self, on_repr: values.OnRepr) -> None:
        self._on_repr = on_repr

    def put(self, rows: Rows, outcomes: m.Outcomes) -> None:
        try:
            self._decode(rows.indices, outcomes.observations, outcomes.scores, outcomes.infos)
        except ProtocolError:  # Only the row that cannot be decoded should fail.
            for at, index in enumerate(rows.indices):
                own, size = slice(at, at + 1), m.SCORE.size
                observation = columns.take(outcomes.observations, own)
                score, info = outcomes.scores[at * size :][:size], columns.take(outcomes.infos, own)
                try:
                    self._decode([index], observation, score, info)
                except ProtocolError as error:
                    self[index] = ProtocolError(f"the result of {rows.slots[at]}: {error}")

    def fail(self, index: int, error: Exception) -> None:
        self[index] = error

    def _decode(
        self, indices: list[int], observations: columns.Column, scores: bytes, infos: columns.Column
    ) -> None:
        for index, observation, score, info in zip(
            indices,
            columns.decoded(observations),
            m.SCORE.iter_unpack(scores),
            columns.decoded(infos, self._on_repr),
            strict=True,
        ):
            self[index] = observation, *score, info


def check(outcome: Any) -> Any:
    if isinstance(outcome, Exception):
        raise outcome
    return outcome


def returned(outcome: Any) -> Any:
    """The value of a call."""
    if not isinstance(check(outcome), m.Returned):
        raise ProtocolError(f"the shard answered a call with {type(outcome).__name__}")
    return values.decode(outcome.value)
