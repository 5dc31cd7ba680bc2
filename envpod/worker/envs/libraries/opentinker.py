"""An OpenTinker game."""

from typing import Any

from envpod.worker.envs.libraries.base import Plain


class Game(Plain):
    library = "opentinker"
    takes_drawn_seeds = False

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        game = self.inner
        text = game.reset(**{**(options or {}), **({} if seed is None else {"seed": seed})})
        info = {
            "system_prompt": game.get_system_prompt(),
            "initial_user_message": game.get_initial_user_message(),
        }
        if hasattr(game, "get_state") and (state := game.get_state()):
            info["game_state"] = state
        return text, info

    def step(self, action: Any) -> Any:
        result = self.inner.step(action)
        return result.observation, result.reward, result.done, False, result.info or {}
