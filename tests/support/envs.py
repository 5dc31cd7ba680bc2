"""Envs that show one behaviour each. Shards load them as `tests.support.envs:NAME`."""

import ctypes
import os
import random
import signal
import socket
import subprocess
import sys
import threading
import time
import weakref
from pathlib import Path
from types import SimpleNamespace

import gymnasium
import numpy as np
from gymnasium import spaces

from envshard.formats.spaces import Opaque
from tests.support.dice import Dice as Dice

ANY = "tests.support.envs:any_env"


def any_env(id="CartPole-v1", **kwargs):
    """Lets one set of shards serve every test: a class of this module, or a Gymnasium id."""
    return globals()[id](**kwargs) if id in globals() else gymnasium.make(id, **kwargs)


class Puppet(gymnasium.Env):
    """Observes its step count. An action is a method's name and its arguments, or anything else."""

    def __init__(self, length=None, journal=None):
        self.observation_space = spaces.Discrete(2**31)
        self.action_space = Opaque()
        self.length, self.journal, self.level, self.resets = length, journal, 0, 0
        self.lock = threading.Lock()

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps, self.resets = 0, self.resets + 1
        self._obey((options or {}).get("do"))
        return 0, {"resets": self.resets, "pid": os.getpid()}

    def step(self, action):
        self._write(action)
        info = self._obey(action)
        self.steps += 1
        return self.steps, 1.0 + self.level, self.steps == self.length, False, info or {}

    def close(self):
        self._write("closed")

    def _write(self, line):
        if self.journal:
            with open(self.journal, "a") as file:
                print(line, file=file)

    def _obey(self, action):
        if isinstance(action, dict) and "meet" in action:  # JSON has no tuples.
            action = "meet", action["meet"]
        return getattr(self, action[0])(*action[1:]) if isinstance(action, tuple) else None

    def info(self, info):
        return info

    def swell(self, size):
        return {"ballast": bytes(size)}

    def hold_lock(self):
        return {"lock": self.lock, "fine": 1}

    def set_level(self, level):
        self.level = level

    def fail(self):
        raise RuntimeError("told to fail")

    def exit(self):
        os._exit(3)

    def segfault(self):
        ctypes.string_at(0)

    def hang(self):
        while True:
            pass

    def kill_shard(self):
        os.kill(os.getppid(), signal.SIGKILL)
        self.hang()

    def sleep(self, seconds):
        time.sleep(seconds)

    def shout(self):
        print("x" * 200_000)

    def spawn(self):
        command = [sys.executable, "-c", "import signal; signal.pause()"]
        children = [subprocess.Popen(command, start_new_session=own) for own in (False, True)]
        return {"children": [child.pid for child in children]}

    def meet(self, port):
        """Blocks until the test's gate lets it go."""
        with socket.create_connection(("127.0.0.1", port)) as gate:
            gate.recv(1)


class Gate:
    """Holds envs that `meet` it."""

    def __init__(self):
        self._listener = socket.create_server(("127.0.0.1", 0), backlog=1024)
        self._listener.settimeout(60)
        self.action = ("meet", self._listener.getsockname()[1])
        self._inside = []
        weakref.finalize(self, _close_all, self._listener, self._inside)

    def wait_for(self, count):
        self._inside += [self._listener.accept()[0] for _ in range(count)]

    def release(self):
        while self._inside:
            self._inside.pop().close()

    def open_when(self, count):
        def barrier():
            self.wait_for(count)
            self.release()

        threading.Thread(target=barrier, daemon=True).start()


def _close_all(listener, inside):
    for each in (listener, *inside):
        each.close()


class Sampler(gymnasium.Env):
    """Observes samples of any space, and reports its action."""

    def __init__(self, space):
        self.observation_space = self.action_space = space

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        if seed is not None:
            self.observation_space.seed(seed)
        return self.observation_space.sample(), {}

    def step(self, action):
        ended = self.np_random.random(2) < 0.2
        reward, info = self.np_random.normal(), {"action": [action]}
        return self.observation_space.sample(), reward, *map(bool, ended), info


class Recorder(gymnasium.Env):
    """Keeps the actions of its episode."""

    observation_space = action_space = gymnasium.spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        self.actions = []
        return 0, {}

    def step(self, action):
        self.actions.append(int(action))
        return 0, 0.0, False, False, {}


class Frames(gymnasium.Env):
    def __init__(self, size):
        self.observation_space = spaces.Box(0, 255, (size,), np.uint8)
        self.action_space = spaces.Discrete(256)

    def reset(self, *, seed=None, options=None):
        return self.step(0)[0], {}

    def step(self, action):
        return np.full(self.observation_space.shape, action, np.uint8), 0.0, False, False, {}


class Noise(Frames):
    def step(self, action):
        noise = np.frombuffer(self.np_random.bytes(self.observation_space.shape[0]), np.uint8)
        return noise, 0.0, False, False, {}


class Entropy(Puppet):
    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, float(int.from_bytes(os.urandom(6))), *rest


class Counting(Puppet):
    """Its rewards depend on how many episodes it has had, but only at an episode's last step."""

    def step(self, action):
        observation, _, terminated, *rest = super().step(action)
        return observation, float(self.resets * terminated), terminated, *rest


def normalized_observations():
    return gymnasium.wrappers.NormalizeObservation(gymnasium.make("CartPole-v1"))


def normalized_rewards():
    return gymnasium.wrappers.NormalizeReward(gymnasium.make("CartPole-v1"))


def gated(port):
    Puppet().meet(port)
    return Puppet()


class GuessingGame:
    """An OpenTinker game. A wrong guess costs a tenth, and a right one wins 1."""

    def reset(self, **kwargs):
        self.kwargs, self.secret = kwargs, kwargs.get("secret", random.randrange(100))
        return kwargs.get("text", "Guess.")

    def step(self, action):
        if action == "raise":
            raise ValueError("no such move")
        if action.startswith("wait "):
            Path(action[5:]).read_text()  # A FIFO.
        won = action == str(self.secret)
        info = {"secret": self.secret, "step": 1, "reward": 2}
        text = "right" if won else f"wrong {random.random()}"
        return SimpleNamespace(observation=text, reward=1 if won else -0.1, done=won, info=info)

    def get_system_prompt(self):
        return f"Play with {sorted(self.kwargs)}."

    def get_initial_user_message(self):
        return "Find my number."

    def get_state(self):
        return self.kwargs.get("state", {})


class Unseedable(Puppet):
    def reset(self, *, seed=None, options=None):
        return int.from_bytes(os.urandom(3)), super().reset()[1]


class Form(gymnasium.Env):
    def __init__(self):
        self.observation_space = spaces.Dict(total=spaces.Discrete(1000))
        self.action_space = spaces.Dict(add=spaces.Discrete(10), gate=spaces.Discrete(2**16))

    def reset(self, *, seed=None, options=None):
        self.total = 0
        return {"total": 0}, {}

    def step(self, action):
        assert action["add"], "nothing to add"
        if action["gate"]:
            Puppet().meet(int(action["gate"]))
        self.total += action["add"]
        return {"total": self.total}, action["add"], False, False, {"a": 1}


class OwnGenerator(gymnasium.Env):
    """Seeded episodes repeat, but replay cannot see where a later one starts."""

    observation_space, action_space = spaces.Discrete(2**31), spaces.Discrete(2)
    own = np.random.default_rng()

    def reset(self, *, seed=None, options=None):
        if seed is not None:
            self.own = np.random.default_rng(seed)
        return self.own.integers(2**31), {}

    def step(self, action):
        return self.own.integers(2**31), 0.0, self.own.random() < 0.2, False, {}


class Notebook:
    """A class in TRL's style."""

    def reset(self, word="tea", **_) -> str:
        if not isinstance(word, str):
            raise TypeError("the word must be text")
        self.word, self.notes = word, []
        return f"Write {word}."

    def write(self, text: str, times: int = 1) -> str:
        """Add a note.

        Args:
            text: What to write,
                word for word.
            times: How often.
        """
        if not text:
            raise ValueError("nothing to write")
        self.notes += [text] * times
        return f"{len(self.notes)} notes, die {random.randrange(6)}"

    def get_reward(self):
        return float(self.notes.count(self.word))
