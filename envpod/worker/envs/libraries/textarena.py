"""TextArena: `textarena:GuessTheNumber-v0`, with `num_players` among the kwargs if it is over 1."""

import importlib
from collections.abc import Callable, Mapping
from functools import partial
from types import MappingProxyType
from typing import Any

from envpod.worker.envs.libraries.base import Spaceless, Unservable
from envshard.formats import NEW_TEXT


def make(env_id: str, /, num_players: int = 1, **kwargs: Any) -> "TextArena":
    return TextArena(
        partial(importlib.import_module("textarena").make, env_id, **kwargs), num_players
    )


class TextArena(Spaceless):
    """Each episode gets a new game, since the wrappers keep their transcript across resets."""

    library = "textarena"
    _seen: Mapping[int, str] = MappingProxyType({})  # By player: the last observation.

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
        self._seen = {}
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
        state = self.inner.state
        unread = [*getattr(state, "observations", {}).get(state.current_player_id, ())]
        player, text = self.inner.get_observation()
        whole = text if isinstance(text, str) else "\n".join(each[1] for each in text or ())
        before = self._seen.get(player, "") if isinstance(text, str) else ""
        self._seen = {**self._seen, player: whole}
        info = info | {NEW_TEXT: _what_is_new(before, whole, unread, state)}
        return text, info | {"player": player} if self._players > 1 else info


def _what_is_new(before: str, whole: str, unread: list[Any], state: Any) -> str:
    """Most wrappers add to a transcript. Others put the latest board in place of the last board."""
    if whole.startswith(before):
        return whole[len(before) :].lstrip("\n") if before else whole
    parts = []
    for sender, message, _ in unread:
        text, name = message.strip(), state.role_mapping.get(sender, f"Player {sender}")
        if whole.count(text) > before.count(text):
            forms = f"[{name}] {message}", f"[{name}]\t{message}", message
            parts.append(next((form for form in forms if form in whole), text))
    shown = "\n".join([before, *parts])
    return "\n".join([*parts, *(line for line in whole.splitlines() if line.strip() not in shown)])
