"""TextArena's GuessTheNumber, and a scripted player for it. The shards need textarena."""

import random
import re

ENV = "textarena:GuessTheNumber-v0"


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
