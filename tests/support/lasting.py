"""Envs whose state outlives a reset, or lies where a pickle or a replay does not find it."""

import dataclasses
import enum
import itertools
import os
import random
import secrets
import sqlite3
import tempfile
import threading
import time
from pathlib import Path

import gymnasium
import numpy as np


class Base(gymnasium.Env):
    """Its episodes have four steps, and each observation is whatever `seen` says."""

    observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (), np.float64)
    action_space = gymnasium.spaces.Discrete(3)

    def __init__(self, is_locked=False):
        self.lock = is_locked and threading.Lock()
        self.make()

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        self.begin()
        return np.array(float(self.seen())), {}

    def step(self, action):
        self.steps += 1
        self.move(int(action))
        return np.array(float(self.seen())), 0.0, self.steps == 4, False, {}

    def make(self): ...
    def begin(self): ...
    def move(self, action): ...


class Curriculum(Base):
    """Nothing shows of its count for twenty episodes."""

    def make(self):
        self.episodes = 0

    def begin(self):
        self.episodes += 1

    def seen(self):
        return self.episodes // 20


@dataclasses.dataclass(slots=True)
class Level:
    plays: int = 0


class Levels(Base):
    """A list of objects with slots, and a reference to one of them."""

    def make(self):
        self.levels = [Level() for _ in range(3)]
        self.level = self.levels[0]

    def begin(self):
        self.level.plays += 1
        self.level = self.levels[self.np_random.integers(3)]

    def seen(self):
        return sum(10**at * level.plays for at, level in enumerate(self.levels))


class Stage(enum.Enum):
    EASY, HARD = 1, 2


class Archive(Base):
    """New objects, text, an enum and an iterator, none of which is a number."""

    def make(self):
        self.played, self.stage, self.word, self.count = [], Stage.EASY, "", itertools.count()

    def begin(self):
        self.played.append(Level(next(self.count)))
        self.stage, self.word = Stage(1 + (len(self.played) > 3)), self.word + "a"

    def seen(self):
        return self.played[-1].plays + 100 * self.stage.value + 1000 * len(self.word)


class Visits(Base):
    def make(self):
        self.visits, self.table, self.dice = {}, np.zeros(3), np.random.RandomState(5)

    def move(self, action):
        self.visits[self.steps, action] = self.visits.get((self.steps, action), 0) + 1
        self.table[action] += self.dice.rand()

    def seen(self):
        return max(self.visits.values(), default=0) + self.table.sum()


class Lazy(Curriculum):
    """It connects at its first reset, and remembers only that it has."""

    is_connected = False

    def begin(self):
        super().begin()
        if not self.is_connected:
            self.connection, self.is_connected = threading.Lock(), True
        assert not self.connection.locked()


class Omitting(Curriculum):
    def move(self, action):
        self.total = getattr(self, "total", 0) + action

    def seen(self):
        return getattr(self, "total", 0) * (self.steps == 4)

    def __getstate__(self):
        return {name: value for name, value in vars(self).items() if name != "total"}


class Rebuilding(Omitting):
    def __reduce__(self):
        return type(self), ()


class Streaming(Base):
    """No pickle and no note can hold its generator of tasks."""

    def make(self):
        self.tasks = (number // 20 for number in itertools.count())

    def begin(self):
        self.task = next(self.tasks)

    def seen(self):
        return self.task


class Closures(Base):
    def begin(self):
        count = 0

        def add():
            nonlocal count
            count += 1

        self.add, self.read = add, lambda: count

    def move(self, action):
        self.add()

    def seen(self):
        return self.read() * (self.steps == 4)


BOARDS = {}


class OnABoard(Base):
    """Its episode lies in its module."""

    def begin(self):
        self.name = secrets.token_hex()
        BOARDS[self.name] = []

    def move(self, action):
        BOARDS[self.name].append(action)

    def seen(self):
        return sum(BOARDS[self.name]) * (self.steps == 4)


class Crowded(Base):
    """It depends on the order of a set, which a pickle does not keep."""

    def begin(self):
        self.left = set(range(0, 640, 8))
        self.left -= set(range(40, 600, 8))
        self.left = {each for each in self.left if each}
        self.left.update(range(1000, 1640, 8))
        self.left.difference_update(range(1040, 1640, 8))

    def seen(self):
        return [*self.left][self.steps]


TASKS = np.random.default_rng(0)


class Drawing(Base):
    def move(self, action):
        self.task = TASKS.random()

    def begin(self):
        self.move(0)

    def seen(self):
        return self.task


class Logging(Curriculum):
    def __init__(self, path):
        super().__init__()
        self.log = open(path, "w")  # noqa: SIM115
        print("head", file=self.log, flush=True)

    def begin(self):
        super().begin()
        print(self.episodes, file=self.log, flush=True)


class Secret:
    """A text game whose answer no observation shows."""

    def __init__(self, source):
        self.source, self.dice = source, random.Random()

    def reset(self, seed=None):
        self.answer = self.dice.getrandbits(60) if self.source == "own" else secrets.randbits(60)
        return "Guess.", {}

    def step(self, guess):
        return "", float(guess == self.answer), False, False, {}


class Shop:
    """A tool class. Each sale leaves a line in a file."""

    def __init__(self, path=os.devnull):
        self.path = path

    def reset(self, **row):
        self.sold = 0

    def sell(self) -> int:
        """Sell one."""
        self.sold += 1
        with open(self.path, "a") as file:
            print(self.sold, file=file)
        return self.sold


class Workbench:
    """It is slow to make, so its instances serve several episodes."""

    def __init__(self):
        time.sleep(0.02)
        self.name, self.tools, self.marks = secrets.token_hex(), {"saw": Level()}, np.zeros(2)
        self.seeded, self.unseeded = random.Random(3), random.Random()

    def reset(self, seed=None):
        held = {name: each.plays for name, each in self.tools.items()}
        state = held, self.marks.tolist(), hasattr(self, "mess"), self.seeded.random()
        return state, {"name": self.name, "drawn": self.unseeded.random()}

    def step(self, action):
        self.tools["saw"].plays += 1
        self.tools[action], self.mess = Level(), True
        self.marks += 1
        return "", 0.0, True, False, {}


class Tidy:
    """It is slow to make, and its reset needs its list to clear its folder."""

    def __init__(self):
        time.sleep(0.02)
        self.folder, self.files = tempfile.TemporaryDirectory(), []

    def reset(self, seed=None):
        while self.files:
            self.files.pop().unlink()
        return os.listdir(self.folder.name), {}

    def step(self, name):
        self.files.append(Path(self.folder.name, name))
        self.files[-1].touch()
        return "", 0.0, True, False, {}


class Ledger:
    """It is slow to make, and remembers that it has made its table."""

    def __init__(self):
        time.sleep(0.02)
        self.base, self.has_table = sqlite3.connect(":memory:"), False

    def reset(self, seed=None):
        if not self.has_table:
            self.base.execute("create table sales (name)")
            self.has_table = True
        return self.base.execute("delete from sales").fetchall(), {}

    def step(self, name):
        self.base.execute("insert into sales values (?)", [name])
        return "", 0.0, True, False, {}


class Scribe:
    """It makes a folder of its own name."""

    def __init__(self, parent):
        self.folder = Path(parent, secrets.token_hex())
        self.folder.mkdir()

    def reset(self, seed=None):
        return [], {}

    def step(self, name):
        (self.folder / name).touch()
        return sorted(os.listdir(self.folder)), 0.0, False, False, {}


def make(name="Curriculum", **kwargs):
    return globals()[name](**kwargs)
