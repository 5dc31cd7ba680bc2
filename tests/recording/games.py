"""Envs for recordings."""

import gymnasium
import numpy as np

import envshard


class Calculator:
    def reset(self, target=3, **_) -> str:
        self.total, self.target = 0, target
        return f"Reach {target}."

    def add(self, amount: int) -> str:
        """Add to the total.

        Args:
            amount: How much.
        """
        print("adding", amount)
        if amount == 666:
            raise envshard.LoseEpisode("a cursed number")
        self.total += int(amount)
        return f"The total is {self.total}."

    def draw(self) -> np.ndarray:
        """Draw the total."""
        picture = np.full((48, 192, 3), 235, np.uint8)
        picture[8:40, : 32 * self.total] = 33, 102, 172
        return picture

    def get_reward(self) -> float:
        self.test_output = f"{self.total} against {self.target}"
        return float(self.total == self.target)


class OtherCalculator(Calculator):
    def reset(self, **row) -> str:
        return super().reset(**row).upper()


class Painter(gymnasium.Env):
    """Its observations are large, and one pixel of them depends on `ink`."""

    observation_space = gymnasium.spaces.Box(0, 255, (64, 64, 3), np.uint8)
    action_space = gymnasium.spaces.Discrete(4)
    ink = 200

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.canvas, self.count = self.np_random.integers(0, 99, (64, 64, 3), np.uint8), 0
        return self.canvas.copy(), {}

    def step(self, action):
        self.count += 1
        self.canvas[self.count, action] = self.ink if self.count > 2 else 0
        return self.canvas.copy(), 0.5, self.count == 5, False, {"count": self.count}


class Noisy(Painter):
    def step(self, action):
        return (
            np.random.default_rng().integers(0, 255, (64, 64, 3), np.uint8),
            0.0,
            False,
            False,
            {},
        )


class Blank(Painter):
    def step(self, action):
        self.canvas[:] = action
        return self.canvas.copy(), -np.inf, False, False, {1: "number", "1": "text"}


class Captioned(Painter):
    observation_space = gymnasium.spaces.Dict(
        caption=gymnasium.spaces.Text(9), frame=Painter.observation_space
    )

    def reset(self, **arguments):
        return {"caption": "start", "frame": super().reset(**arguments)[0]}, {}

    def step(self, action):
        frame, *rest, info = super().step(action)
        info |= {"said": "a" * self.count} | ({"last": {"x": 1.5}} if self.count == 5 else {})
        return {"caption": f"at{self.count}", "frame": frame}, *rest, info


def pole():
    """A factory that takes no `render_mode`."""
    return gymnasium.make("CartPole-v1")


class OtherPainter(Painter):
    ink = 201


class Ranked(Painter):
    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, {0: 1, 1: -1}, *rest


class OtherRanked(Ranked):
    ink = 201


class Curriculum(gymnasium.Env):
    observation_space = action_space = gymnasium.spaces.Discrete(99)
    level = 0

    def harder(self, by):
        self.level += by

    def reset(self, *, seed=None, options=None):
        return self.level, {}

    def step(self, action):
        return self.level, float(action), action == 1, False, {}


def add(amount):
    return {"tool": "add", "arguments": {"amount": amount}}
