"""A small game, as a class of tools in TRL's style."""

import random

COLOURS = ["red", "green", "blue", "yellow"]


class Doors:
    def reset(self, seed: int, **_: object) -> str:
        (self.prize,) = random.Random(seed).choices(COLOURS, weights=[7, 1, 1, 1])
        self.opened: str | None = None
        return f"The prize is behind the {self.prize} door."

    def open_door(self, colour: str) -> str:
        """Open a door. Only the first counts.

        Args:
            colour: The door's colour.
        """
        self.opened = self.opened or colour
        return "Gold." if colour == self.prize else "Nothing."

    def get_reward(self) -> float:
        return float(self.opened == self.prize)
