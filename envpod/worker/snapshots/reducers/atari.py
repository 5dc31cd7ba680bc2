"""Keeps what ALE leaves out of its saved state: the screen, and the action that it may repeat.

Neither can be read or set. So each emulator remembers a state from a few frames ago and its calls
since, and a copy gets both by making those calls again.
"""

import pickle
import sys
from functools import cache
from typing import Any

_CALLS_BETWEEN_STATES = 64
_TRIES_TO_STICK = 200  # Each try succeeds with the chance 1 - repeat_action_probability.
_NOOP = "act", 0, 1.0

Call = tuple[Any, ...]
History = tuple[bytes, list[Call], list[Call]]
"""An earlier state, the actions that may have been repeated from it, and the calls since."""


def remember_calls() -> None:
    """Call once `ale_py` is imported, and before it makes an emulator."""
    vars(sys.modules["ale_py"])["ALEInterface"] = _remembering()


def history_of(ale: Any) -> History | None:
    """None if the emulator's own saved state says enough."""
    if not isinstance(ale, _remembering()):
        if ale.getFloat("repeat_action_probability") and ale.getFrameNumber():
            raise pickle.PicklingError("it has sticky actions, and is no ale_py.ALEInterface")
        return None
    (_, before), (state, calls), (_, latest) = ale.spans
    recent = [_plain(call) for call in reversed(before) if call[0] == "act"]
    return state.serialize(), [*dict.fromkeys([*recent, _NOOP])], [*map(_plain, calls + latest)]


def catch_up(ale: Any, history: History, state: bytes) -> None:
    """Brings a new emulator to `state`, or raises."""
    new_state, (earlier, repeated, calls) = sys.modules["ale_py"].ALEState, history
    for action in repeated:
        for _ in range(_count_tries(ale.getFloat("repeat_action_probability"))):
            if ale.game_over():  # The emulator would ignore the action.
                ale.reset_game()
            ale.act(*action[1:])
        ale.restoreState(new_state(earlier))
        for name, *arguments in calls:
            getattr(ale, name)(*map(new_state, arguments) if name == "restoreState" else arguments)
        if ale.cloneState(include_rng=True).serialize() == state:
            return
    raise pickle.UnpicklingError("a new emulator did not reach the state of the saved one")


def _count_tries(stickiness: float) -> int:
    """After so many tries, the chance that the emulator has not taken an action is under 1e-12."""
    return next((n for n in range(1, _TRIES_TO_STICK) if stickiness**n < 1e-12), _TRIES_TO_STICK)


def _plain(call: Call) -> Call:
    name, *arguments = call
    if name == "restoreState":
        return name, arguments[0].serialize()
    return name, *(getattr(each, "value", each) for each in arguments)


@cache
def _remembering() -> Any:
    base: Any = sys.modules["ale_py"].ALEInterface

    class ALEInterface(base):  # type: ignore[misc]
        spans: list[tuple[Any, list[Call]]]  # Three states, each with the calls that followed it.

        def loadROM(self, rom: Any) -> None:
            super().loadROM(rom)
            self.spans = [(self.cloneState(include_rng=True), []) for _ in range(3)]

        def act(self, action: Any, paddle_strength: float = 1.0) -> Any:
            self._note("act", action, paddle_strength)
            return super().act(action, paddle_strength)

        def reset_game(self) -> None:
            self._note("reset_game")
            super().reset_game()

        def restoreState(self, state: Any) -> None:
            self._note("restoreState", state)
            super().restoreState(state)

        restoreSystemState = restoreState

        def setRAM(self, index: int, value: int) -> None:
            self._note("setRAM", index, value)
            super().setRAM(index, value)

        def setMode(self, mode: int) -> None:
            self._note("setMode", mode)
            super().setMode(mode)

        def setDifficulty(self, difficulty: int) -> None:
            self._note("setDifficulty", difficulty)
            super().setDifficulty(difficulty)

        def _note(self, *call: Any) -> None:
            if len(self.spans[-1][1]) >= _CALLS_BETWEEN_STATES:
                self.spans = [*self.spans[1:], (self.cloneState(include_rng=True), [])]
            self.spans[-1][1].append(call)

    return ALEInterface
