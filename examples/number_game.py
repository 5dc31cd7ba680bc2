"""TextArena's GuessTheNumber as an env, and a scripted player. Needs textarena.

An env needs only Gymnasium's `reset` and `step`. This one has no spaces, and its game draws from
the global `random`, which EnvShard keeps apart for each episode.
"""

import random
import re
from typing import Any

ENV = "number_game:NumberGame"


class NumberGame:
    def reset(self, seed: int | None = None) -> tuple[str, dict[str, Any]]:
        import textarena  # Only the shards need it.

        self._game = textarena.make("GuessTheNumber-v0")  # Its wrappers keep the whole transcript.
        self._game.reset(num_players=1, seed=seed)
        return self._game.get_observation()[1], {}

    def step(self, action: str) -> tuple[str, float, bool, bool, dict[str, Any]]:
        done, _ = self._game.step(action)
        text = self._game.get_observation()[1]
        return text, self._game.close()[0][0] if done else 0.0, done, False, {}


def scripted_move(transcript: str, rng: random.Random) -> str:
    """Follows the hints only now and then, so that a group's rewards differ."""
    low, high = 1, 20
    guesses = [int(guess) for guess in re.findall(r"I guess \[(\d+)\]", transcript)]
    for guess, hint in zip(
        guesses, re.findall(r"number is (higher|lower)\.", transcript), strict=False
    ):
        low, high = (max(low, guess + 1), high) if hint == "higher" else (low, min(high, guess - 1))
    hinted = range(low, high + 1) if rng.random() < 0.1 else range(1, 21)
    return f"I guess [{rng.choice([n for n in hinted if n not in guesses] or [low])}]"
