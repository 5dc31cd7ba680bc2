"""A recorded exchange of version 1, since trainers and pods are upgraded at different times."""

from pathlib import Path
from unittest.mock import patch

import gymnasium
import msgspec
import numpy as np
from gymnasium import spaces

from envpod.settings import Settings
from envshard.wire import messages as m
from tests.recovery.simulation import Wire, in_buffer, new_shard

RECORDING = Path(__file__).with_name("protocol-v1.txt")
EVERY_TAG = {
    "a": [(1.5,), {2}, frozenset(), {3: None}, np.float32(1), 2**70, "\ud83d", bytearray(1), 1j],
    "b": [np.array([None]), spaces.GraphInstance(np.ones(1), None, None), np.random.default_rng(0)],
    "c": spaces.Tuple([spaces.Text(2, charset="a"), spaces.Dict(x=spaces.MultiBinary(2))]),
    "d": np.float64(1),
    "unknown": Ellipsis,
}


class Echo(gymnasium.Env):
    def __init__(self):
        self.metadata = {"render_modes": []}
        self.observation_space, self.action_space = spaces.Box(0, 9, (2,)), spaces.Discrete(3)
        for each in (self.observation_space, self.action_space):
            each.seed(0)
        super().reset(seed=0)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.zeros(2, np.float32), EVERY_TAG if options else {}

    def step(self, action):
        return np.full(2, action, np.float32), 0.5, action == 2, False, {}


def test_a_shard_still_says_what_version_1_said():
    """The recording's client lines go in, and its shard lines must come out."""
    said, recorded = [], []
    with (
        patch("secrets.randbits", lambda _: 0),
        patch("envpod.worker.answers.TURN_SECONDS", 60),
    ):
        shard = new_shard(Echo, Settings("echo"), "worker", lambda: 0, host_clock=lambda: 0)
        wire = Wire(None)
        for side, text in map(str.split, RECORDING.read_text().splitlines()):
            if side == "shard":
                recorded.append(bytes.fromhex(text))
                said.append(wire.down.popleft())
            else:
                assert not wire.down
                shard.turns.receive(wire, *in_buffer(bytes.fromhex(text)))
                shard.turns.work()
    assert len(said) > 10 and not wire.down
    for now, then in zip(said, recorded, strict=True):
        m.decode_replies(then)
        for item, old_item in zip(*map(msgspec.msgpack.decode, (now, then)), strict=True):
            assert item[: len(old_item)] == old_item  # Fields may be added at the end.


def test_fields_from_a_later_release_are_ignored():
    assert m.decode_requests(msgspec.msgpack.encode([["close", 1, "new"]])) == [m.Close(1)]
