"""Envs for the trainers' tests. They import nothing heavy, since shards load them."""

import os
import signal
import socket
from pathlib import Path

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
        if self.fuse and Path(self.fuse).exists():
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
