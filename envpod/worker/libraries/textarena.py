"""TextArena: `textarena:GuessTheNumber-v0`, with `num_players` among the kwargs if it is over 1."""

import importlib
from collections.abc import Callable
from functools import partial
from typing import Any

from envpod.worker.libraries.base import Spaceless, Unservable


def make(env_id: str, /, num_players: int = 1, **kwargs: Any) -> "TextArena":
    return TextArena(
        partial(importlib.import_module("textarena").make, env_id, **kwargs), num_players
    )


class TextArena(Spaceless):
    """Each episode gets a new game, since the wrappers keep their transcript across resets."""

    library = "textarena"

    def __init__(self, new_game: Callable[[], Any], players: int) -> None:
        if type(players) is not int or players < 1:
            raise Unservable(f"num_players must be an integer of 1 or more, not {players!r}")
        super().__init__(new_game())
        self._new_game, self._players, self._is_used = new_game, players, False

    async def about(self) -> dict[str, Any]:
        try:  # A game says how many players it takes only when it is reset.
            self._new_game().reset(num_players=self._players, seed=0)
        except AssertionError as error:
            raise Unservable(f"{error}; set num_players in the kwargs") from error
        return {"agents": [*range(self._players)]} if self._players > 1 else {}

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        if options:
            raise ValueError(f"a TextArena game takes no options, and was given {[*options]}")
        if self._is_used:
            self.inner = self._new_game()
        self._is_used = True
        self.inner.reset(num_players=self._players, seed=seed)
        return self._observe({})

    def step(self, action: Any) -> Any:
        done, info = self.inner.step(action)
        text, info = self._observe(dict(info or {}))
        rewards = dict.fromkeys(range(self._players), 0.0)
        if done:
            final, info["game_info"] = self.inner.close()
            rewards |= final or {}
        return text, rewards if self._players > 1 else rewards[0], done, False, info

    def close(self) -> None:
        """A game's own `close` only reports its rewards, and fails before a reset."""

    def _observe(self, info: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        player, text = self.inner.get_observation()
        return text, info | {"player": player} if self._players > 1 else info
