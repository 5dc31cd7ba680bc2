"""Results as `gymnasium.Env.step` gives them, for a single env and for episodes."""

from typing import Any

from envshard.core.steps.blocks import Inbox, Rows
from envshard.errors import ProtocolError
from envshard.formats import columns, values
from envshard.formats.columns import SCORE
from envshard.formats.rewards import AgentFlags
from envshard.protocol import messages as m
from envshard.protocol.frames import Frame

Step = tuple[Any, Any, bool, bool, dict[str, Any]]


class StepInbox(Inbox):
    def __init__(self, on_repr: values.OnRepr) -> None:
        self.outcomes: dict[int, Any] = {}  # A `Step` or an error, by the slot's index.
        self._on_repr = on_repr
        self.new_spaces: bytes | None = None  # From the last reset that changed them.

    def put(self, rows: Rows, reply: Frame) -> None:
        count, given = len(rows.indices), reply.infos()
        infos = [{} for _ in range(count)] if given is None else self._decode(given, rows)
        observations = self._decode(reply.values() or [], rows)
        scores = [*SCORE.iter_unpack(reply.scores())]
        for event in reply.events or ():
            self.new_spaces = event.spaces or self.new_spaces
            if event.score:
                own = Rows([rows.slots[event.at]])
                reward, *own_flags = self._decode([event.score], own)[0] or [None]
                flags = scores[event.at][1:]
                scores[event.at] = (
                    reward,
                    *(map(AgentFlags, own_flags, flags) if own_flags else flags),
                )
        for index, observation, score, info in zip(rows.indices, observations, scores, infos):  # noqa: B905
            self.outcomes.setdefault(index, (observation, *score, info))

    def fail(self, index: int, error: Exception) -> None:
        self.outcomes[index] = error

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
