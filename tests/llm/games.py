"""Envs for the trainers' tests. They import nothing heavy, since shards load them."""

import asyncio
import os
import pickle
import signal
import socket
import threading
from contextlib import suppress
from pathlib import Path

from PIL import Image

from examples.doors import Doors


class Hazardous(Doors):
    """A row may make its first call meet the others at a gate, or kill its worker once."""

    def reset(self, seed: int, gate: int = 0, fuse: str = "", **_: object) -> str:
        self.gate, self.fuse = gate, fuse
        return super().reset(seed)

    def open_door(self, colour: str) -> str:
        if self.gate:
            with socket.create_connection(("127.0.0.1", self.gate)) as gate:
                gate.recv(1)
        if self.fuse:
            with suppress(FileNotFoundError):  # Two shards may reach for it at once.
                Path(self.fuse).unlink()
                os.kill(os.getpid(), signal.SIGKILL)
        return super().open_door(colour)

    open_door.__doc__ = Doors.open_door.__doc__


class Counting:
    """Has no tools. It pays 1 for each number that follows the last, and ends after three moves."""

    def reset(self, seed=None, options=None):
        self.last, self.moves = (options or {}).get("first", seed % 1000), 0
        if self.last < 0:
            raise ValueError("the first number is negative")
        return f"Count on from {self.last}.", {}

    def step(self, action):
        self.last, self.moves = self.last + 1, self.moves + 1
        return f"Now {self.last}.", float(action == str(self.last)), self.moves == 3, False, {}


class Shell:
    """It is paid for each command that it has run."""

    def reset(self, **row):
        self.commands, self._secret = 0, 1

    def bash(self, command: str) -> str:
        """Run it.

        Args:
            command: What to run.
        """
        if command == "loop":
            signal.pause()
        if command == "fill":
            raise OSError(28, "No space left on device")
        self.commands += 1
        return "ok " * 40

    def get_reward(self):
        return float(self.commands)


def page(colour):
    picture = Image.new("RGB", (64, 48), colour).convert("P")
    return [{"type": "image", "image": picture}, {"type": "text", "text": f"A {colour} page."}]


class Seeded(Shell):
    def reset(self, seed, **row):
        return str(seed)


class Costly(Shell):
    def get_reward(self):
        return -float(self.commands)


class Meeting(Shell):
    """It gives a reward only while two others are being scored."""

    calls_overlap, three = True, threading.Barrier(3, timeout=30)

    def get_reward(self):
        return self.three.wait()


class Browser:
    def reset(self, **row):
        return page("red")

    def look(self) -> list:
        """Take a screenshot."""
        return page("blue")


def play_pickled(factory):
    env = pickle.loads(factory)()
    env.reset(seed=0)
    asyncio.run(env.bash(command="ls"))
    return env.get_reward()
