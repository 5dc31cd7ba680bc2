"""The envs of the stored checkpoints. Never edit it: they hold its fingerprint."""

import io
import random
from types import SimpleNamespace

import numpy as np


class Tile:
    def __init__(self, cost):
        self.cost = cost


GRASS, WATER = Tile(1), Tile(3)


class Forwarding:
    def __init__(self, inner):
        self.inner = inner

    def __getattr__(self, name):
        return getattr(self.inner, name)


class Walk:
    """It holds one of each thing that a snapshot needs EnvShard's help with."""

    level = 1

    def __init__(self):
        self.state, self.names = np.zeros(4), np.array(["a", "b", "c"], object)
        self.position, self.frozen, self.last_names = self.state[:2], self.state[1:], self.names[1:]
        self.frozen.flags.writeable = False
        self.choose, self.double = random.choice, lambda number: 2 * number
        self.notes = Forwarding(SimpleNamespace(steps=0))

    def reset(self, *, seed=None, options=None):
        self.state[:], self.tile, self.notes.inner.steps = 0, GRASS, 0
        self.lines = io.TextIOWrapper(io.BytesIO(b"".join(b"%d\n" % n for n in range(99))), "ascii")
        return "start", {}

    def step(self, action):
        self.position += self.level * action * self.tile.cost
        self.names[1] = self.lines.readline()
        self.notes.inner.steps += 1
        seen = self.frozen.tolist(), self.last_names[0], self.tile is GRASS
        self.tile = self.choose([GRASS, WATER])
        return repr(seen), self.double(np.random.randint(9)), self.notes.steps == 7, False, {}


class Scripted:
    """As a class that the trainer's own script defines."""

    __module__ = "__main__"

    def reset(self, *, seed=None, options=None):
        self.total = seed or 0
        return self.total, {}

    def step(self, action):
        self.total += action
        return self.total, 1.0, self.total % 9 == 0, False, {}


class Abacus:
    def reset(self, **row):
        self.total = 0

    def add(self, number: int) -> int:
        """Add a number.

        Args:
            number: What to add.
        """
        self.total += number
        return self.total


class Game:
    """In OpenTinker's style."""

    def reset(self, **options):
        self.said = []
        return "Speak."

    def get_system_prompt(self):
        return "You speak."

    def get_initial_user_message(self):
        return "Begin."

    def step(self, action):
        self.said.append(action)
        text = " ".join(self.said)
        return SimpleNamespace(observation=text, reward=1.0, done=len(self.said) == 8, info={})


class Tensors:
    def reset(self, *, seed=None, options=None):
        import torch

        self.whole = torch.zeros(4)
        self.part = self.whole[:2]
        return 0.0, {}

    def step(self, action):
        self.part += action
        return float(self.whole.sum()), 0.0, bool(self.whole[0] > 8), False, {}


def old_gym():
    import gym

    class Counter(gym.Env):
        observation_space = gym.spaces.Box(0, np.inf, (1,), np.int64)
        action_space = gym.spaces.Discrete(2)

        def reset(self):
            self.count = 0
            return np.array([0])

        def step(self, action):
            self.count += 1 + action
            return np.array([self.count]), 1.0, self.count > 12, {}

    return Counter()


def tianshou_game():
    from pettingzoo.classic import connect_four_v3
    from tianshou.env import PettingZooEnv

    return PettingZooEnv(connect_four_v3.env())
