"""Envs that replay alone cannot rebuild, and some that snapshots cannot either."""

import asyncio
import itertools
import os
import random
import subprocess
import tempfile
import threading
import time
import uuid
from pathlib import Path

import gymnasium

from tests.support.envs import Puppet, any_env


def note(path, line):
    with open(path, "a") as file:
        print(line, file=file)


class Duel:
    """Its opponent is sampled, and its prompt holds a uuid. Each observation is the whole game."""

    def __init__(self, calls=os.devnull, length=None):
        self.calls, self.length = calls, length

    def reset(self, seed=None):
        self.moves = [uuid.uuid4().hex]
        note(self.calls, "reset")
        return tuple(self.moves), {}

    def step(self, action):
        note(self.calls, action)
        self.moves += action, self.think()
        return tuple(self.moves), random.random(), len(self.moves) // 2 == self.length, False, {}

    def think(self):
        return os.urandom(4).hex()

    def close(self):
        note(self.calls, f"closed-{getattr(self, 'moves', [''])[0]}")


class AsyncDuel(Duel):
    async def step(self, action):
        await asyncio.sleep(0)
        return super().step(action)


class Swelling(Puppet):
    """Can be told to hold what cannot be pickled, or what is too large."""

    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.lock, self.kept = None, {}

    def grab(self):
        self.kept["guard"] = threading.Lock()

    def hoard(self):
        self.kept["noise"] = os.urandom(33 * 2**20)

    def drop(self):
        self.kept.clear()

    def variables(self):
        return dict(os.environ)


class Counter(Swelling):
    """Its observation counts its episodes and calls, which outlive a reset."""

    pokes = 0

    def reset(self, *, seed=None, options=None):
        return super().reset(seed=seed)[0] + self.resets, {}

    def poke(self):
        self.pokes += 1

    def step(self, action):
        observation, *rest = super().step(action)
        return observation + 1000 * self.pokes + self.resets, *rest


class Tripwire(Swelling):
    """Leaves a mark when it is unpickled."""

    def __setstate__(self, state):
        self.__dict__ = state
        if state["level"]:
            Path(state["journal"]).with_name("unpickled").touch()


class Forgetful(Swelling):
    def __getstate__(self):
        return {**vars(self), "steps": 0}


class Waiter(Swelling):
    def step(self, action):
        time.sleep(0.03)
        return super().step(action)


class Repo:
    """Runs its actions as commands, in a temporary folder."""

    def reset(self, seed=None):
        self.folder = tempfile.TemporaryDirectory()
        return "", {}

    def step(self, command):
        ran = subprocess.run(command, shell=True, cwd=self.folder.name, stdout=subprocess.PIPE)
        return ran.stdout.decode(), 0.0, False, False, {}


class Games:
    """Like TextWorld, it has a generator of games, which only a seed restarts."""

    def reset(self, seed=None):
        if seed is not None or not hasattr(self, "games"):
            self.games = (number for number in itertools.count(100 * (seed or 0)))
        self.game, self.steps = next(self.games), 0
        return self.game, {}

    def step(self, action):
        self.steps += 1
        return self.game, 0.0, self.steps == 5, False, {}


class Sharing:
    """It keeps its game in its class."""

    def reset(self, seed=None):
        Sharing.place = random.randrange(1000)
        return Sharing.place, {}

    def step(self, action):
        Sharing.place += 1
        return Sharing.place, 0.0, Sharing.place % 10 == 0, False, {}


class Abacus:
    def reset(self, **row):
        self.total = 0

    def add(self) -> int:
        """Add one."""
        self.total += 1
        return self.total

    def get_reward(self):
        return self.total


class Course(gymnasium.Wrapper):
    """A curriculum with a generator of its own. It cannot be pickled."""

    def __init__(self):
        super().__init__(gymnasium.make("CartPole-v1"))
        self.episodes, self.lock = 0, threading.Lock()

    def reset(self, *, seed=None, options=None):
        if seed is not None:
            self.dice = random.Random(seed)
        self.episodes += 1
        self.unwrapped.length = 0.5 + self.episodes / 1000 + self.dice.random() / 10
        return self.env.reset(seed=seed, options=options)


def sparse_rewards():
    env = gymnasium.make("FrozenLake-v1", desc=["SFF", "FFG"], max_episode_steps=12)
    return gymnasium.wrappers.NormalizeReward(env)


def stateful(id="Counter", **kwargs):
    return globals()[id](**kwargs) if id in globals() else any_env(id, **kwargs)


def waiter():
    return Waiter(length=2)


def vectors(num_envs):
    return gymnasium.make_vec("CartPole-v1", num_envs)
