"""A recorded exchange of version 1, since trainers and pods are upgraded at different times."""

import random
from pathlib import Path
from unittest.mock import patch

import gymnasium
import msgspec
import numpy as np
from gymnasium import spaces

from envpod import vitals
from envpod.settings import Settings
from envpod.worker.shard import Shard
from envshard.core import requests
from envshard.core.blame import Suspicion
from envshard.core.link import Endpoint
from envshard.core.pool import Core
from envshard.core.slot import Kind
from envshard.wire import messages as m
from envshard.wire import values
from tests.recovery.simulation import Wire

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


def exchange():
    """Today's core with today's shard, as (direction, message)."""
    with patch("secrets.token_hex", lambda _: "c" * 32):
        core, inbox = Core(60, lambda: 0, lambda: 0, random.Random(0)), {}
        core.fleet.discovered([Endpoint("a", "a", "a")])
    shard, link = (
        Shard(Echo, Settings("echo"), "worker", vitals.attach(), lambda: 0),
        core.fleet.links["a"],
    )
    wire = Wire(None, link)
    core.fleet.probed(link, m.Health("a", "worker", True, 0, []))
    core.fleet.dialled(link)

    def settle():
        core.plan()
        while link.outbox:
            (message,), link.outbox = m.encode(link.outbox), []
            yield "client", message
            shard.receive(wire, m.decode_requests(message))
            shard.work()
            while wire.down:
                yield "shard", wire.down[0]
                core.receive(link, m.decode_replies(wire.down.popleft()))
            core.plan()

    (slot,) = core.open(Kind.VECTOR, {0: b"\x80"}, [requests.reset(7, {"all": True})], inbox, 60)
    yield from settle()
    slot.suspicion = Suspicion()
    for request in (
        m.Step(0, 0, False, values.encode(np.int64(2)), True),
        requests.call("set_wrapper_attr", ("level", 1), {}),
        m.Step(0, 0, False, values.encode(1)),
    ):
        core.submit(slot, request, inbox)
        yield from settle()
    convoy = core.convoy([slot], inbox)
    for action, then_reset in ((2, False), (0, False), (2, True), (1, True)):
        convoy.send([values.encode(action)], then_reset)
        yield from settle()
        convoy.end_round()
    convoy.disband()
    fork = core.fork(slot, 1, inbox)
    yield from settle()
    assert isinstance(inbox[1], m.Described)
    core.slots.release(fork)
    link.outbox += [m.Wait(1, 1.5), m.Describe(99, 1, False)]
    yield from settle()


def recorded():
    with (
        patch("secrets.randbits", lambda _: 0),
        patch("envpod.worker.slot.TURN_SECONDS", 60),
        patch("envpod.worker.jobs.TURN_SECONDS", 60),
    ):
        return [f"{side} {message.hex()}" for side, message in exchange()]


def test_both_sides_still_say_what_version_1_said():
    for now, then in zip(recorded(), RECORDING.read_text().splitlines(), strict=True):
        (side, said), (old_side, old) = now.split(), then.split()
        assert side == old_side
        (m.decode_requests if side == "client" else m.decode_replies)(bytes.fromhex(old))
        items = (msgspec.msgpack.decode(bytes.fromhex(each)) for each in (said, old))
        for item, old_item in zip(*items, strict=True):
            assert item[: len(old_item)] == old_item  # Fields may be added at the end.


def test_fields_from_a_later_release_are_ignored():
    assert m.decode_requests(msgspec.msgpack.encode([["close", 1, "new"]])) == [m.Close(1)]
