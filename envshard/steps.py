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
        count, given = len(rows.indices), outcomes.infos
        infos = [{} for _ in range(count)] if given is None else self._decode(given, rows)
        observations = self._decode(outcomes.observations, rows)
        scores = m.SCORE.iter_unpack(outcomes.scores)
        for index, observation, score, info in zip(rows.indices, observations, scores, infos):  # noqa: B905
            self.setdefault(index, (observation, *score, info))

    def fail(self, index: int, error: Exception) -> None:
        self[index] = error

    def _decode(self, column: columns.Column, rows: Rows) -> list[Any]:
        """A value that cannot be decoded fails its own row, and no other."""
        if not isinstance(column, list):
            return columns.decoded(column)
        decoded = []
        for slot, encoded in zip(rows.slots, column, strict=True):
            try:
                decoded.append(values.decode(encoded, self._on_repr))
            except ProtocolError as error:
                decoded.append(None)
                self.fail(slot.index, ProtocolError(f"the result of {slot}: {error}"))
        return decoded


def check(outcome: Any) -> Any:
    if isinstance(outcome, Exception):
        raise outcome
    return outcome


def returned(outcome: Any) -> Any:
    """The value of a call."""
    if not isinstance(check(outcome), m.Returned):
        raise ProtocolError(f"the shard answered a call with {type(outcome).__name__}")
    return values.decode(outcome.value)
