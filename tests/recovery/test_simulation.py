import copy
import itertools
import random
from collections import Counter
from unittest.mock import patch

import gymnasium
from hypothesis import given
from hypothesis import strategies as st

from envshard import EpisodeLost
from envshard.core import requests
from envshard.core.slot import Kind
from envshard.wire import messages as m
from envshard.wire import values
from tests.recovery.simulation import Crash, World
from tests.support.strategies import seeded

WORKER_BOMB, SHARD_BOMB = -1, -2
ROUNDS = Counter()


class Walk(gymnasium.Env):
    """Every result depends on every earlier action, draw and setting."""

    stride = 1

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place = int(self.np_random.integers(1000))
        return self.place, {}

    def step(self, action):
        if action < 0:
            raise Crash(action == SHARD_BOMB)
        self.place = (
            self.place * 31 + action * self.stride + int(self.np_random.integers(9))
        ) % 9973
        return self.place, self.np_random.random(), self.np_random.random() < 0.2, False, {}


def same(result, expected):
    seen = values.decode(result.observation), result.reward, result.terminated
    assert seen[: len(expected)] == expected


def vector_slot(core, rng):
    """A player: yields an inbox, and is resumed with the outcome that arrives there."""
    plain, inbox, seed = Walk(), {}, rng.randrange(99)
    (slot,) = core.open(Kind.VECTOR, {0: b"\x80"}, [requests.reset(seed, None)], inbox, 10_000)
    same((yield inbox), plain.reset(seed=seed)[:1])
    for _ in range(30):
        if rng.random() < 0.1:
            plain.stride = rng.randrange(9)
            core.submit(
                slot, requests.call("set_wrapper_attr", ("stride", plain.stride), {}), inbox
            )
            assert isinstance((yield inbox), m.Returned)
        action, then_reset = rng.randrange(5), rng.random() < 0.5
        core.step([slot], [values.encode(action)], inbox, then_reset)
        same(result := (yield inbox), plain.step(action)[:3])
        if result.terminated and not result.restart:
            core.step([slot], [values.encode(0)], inbox)
            same((yield inbox), plain.reset()[:1])
        elif result.terminated:
            same(result.restart, plain.reset()[:1])
    core.slots.release(slot)


def vector(core, rng):
    """A player that yields what to wait for. It steps as a convoy whenever the core allows."""
    size, seed, inbox, convoy = rng.randint(2, 4), rng.randrange(99), {}, None
    plains, then_reset = [Walk() for _ in range(size)], rng.random() < 0.5
    resets = [requests.reset(seed + row, None) for row in range(size)]
    slots = core.open(Kind.VECTOR, dict.fromkeys(range(size), b"\x80"), resets, inbox, 10_000)
    yield lambda: len(inbox) == size
    for row, plain in enumerate(plains):
        same(inbox.pop(row), plain.reset(seed=seed + row)[:1])
    ended = set()
    for _ in range(40):
        actions = [rng.randrange(5) for _ in slots]
        if not (convoy and convoy.active):
            convoy = core.convoy(slots, inbox)
        if convoy:
            convoy.send(list(map(values.encode, actions)), then_reset)
        else:
            core.step(slots, list(map(values.encode, actions)), inbox, then_reset)
        yield lambda c=convoy: not c.missing if c and c.in_flight else len(inbox) == size
        if whole := convoy and convoy.in_flight:
            for row, fields in enumerate(zip(*convoy.columns(), strict=True)):
                inbox[row] = m.Result(0, 0, *fields[:5], 0, None, copy.copy(fields[5]))
            convoy.end_round()
        ROUNDS["whole" if whole else "broken" if convoy else "alone"] += 1
        for row, (plain, action) in enumerate(zip(plains, actions, strict=True)):
            result = inbox.pop(row)
            if row in ended:
                same(result, plain.reset()[:1])
                ended.remove(row)
                continue
            same(result, plain.step(action)[:3])
            if result.restart:
                same(result.restart, plain.reset()[:1])
            elif result.terminated:
                ended.add(row)
    for slot in slots:
        core.slots.release(slot)


def group(core, rng, bomb=None):
    size, seed, inbox = rng.randint(1, 3), rng.randrange(99), {}
    resets = [requests.reset(seed, None) for _ in range(size)]
    slots = core.open(Kind.EPISODE, dict.fromkeys(range(size), b"\x80"), resets, inbox, 10_000)
    for _ in slots:
        same((yield inbox), Walk().reset(seed=seed)[:1])
    for slot in slots:
        plain = Walk()
        plain.reset(seed=seed)
        while slot.playing:
            action = bomb or rng.randrange(5)
            core.step([slot], [values.encode(action)], inbox)
            if bomb:
                lost, bomb = (yield inbox), None
                assert isinstance(lost, EpisodeLost) and lost.actions == [action]
            else:
                same((yield inbox), plain.step(action)[:3])
        core.slots.release(slot)


def hurt(world, rng):
    slots = [h.slot for c in world.cores for k in c.fleet.links.values() for h in k.homes.values()]
    node, fault = rng.choice(list(world.nodes.values())), rng.randrange(7)
    if fault < 2 and not any(slot.suspicion for slot in slots):  # No fault hits another's retry.
        world.kill(node, whole=bool(fault))
    elif fault == 2:
        node.shard.drain()
        world.add_shard()
    elif fault == 3:
        world.repeat_message()
    elif fault == 4:
        world.now += 6  # Longer than the lease.
    else:
        world.lose_messages()


def simulate(seed, fault_rate, bombs=()):
    rng, ticks = random.Random(seed), itertools.count(step=0.002)
    with (
        patch("envpod.worker.shard.monotonic", ticks.__next__),
        patch("envpod.worker.jobs.monotonic", ticks.__next__),
        patch("envshard.core.convoy._MAX_ROUNDS", 12),
        patch("envpod.worker.slot.monotonic", ticks.__next__),
    ):
        world = World(Walk, rng, clients=2, capacity=6)
        world.add_shard(), world.add_shard()
        kinds = vector, vector_slot, vector_slot, group, group, group
        players = [kind(core, rng) for core in world.cores for kind in kinds]
        players += [group(world.cores[0], rng, bomb) for bomb in bombs]
        waiting = {player: next(player) for player in players}
        for turn in range(20_000):
            if turn < 400 and len(world.nodes) < 6 and rng.random() < fault_rate:
                hurt(world, rng)
            world.turn()
            for player, inbox in list(waiting.items()):
                try:
                    if callable(inbox) and inbox():
                        waiting[player] = next(player)
                    elif inbox and not callable(inbox):
                        player.send(inbox.pop(next(iter(inbox))))
                except StopIteration:
                    del waiting[player]
            if not waiting and not any(node.shard.used for node in world.nodes.values()):
                return world
    raise AssertionError(f"{len(waiting)} players never finished, or a slot was never freed")


@seeded(150)
@given(st.integers(0, 2**32), st.sampled_from([0.02, 0.1, 0.3]))
def test_every_result_equals_a_plain_envs_whatever_goes_wrong(seed, fault_rate):
    world = simulate(seed, fault_rate)
    assert [core.stats().lost for core in world.cores] == [0, 0]


@seeded(40)
@given(st.integers(0, 2**32), st.lists(st.sampled_from([WORKER_BOMB, SHARD_BOMB]), max_size=3))
def test_a_deadly_action_loses_its_own_episode_and_kills_a_bounded_number(seed, bombs):
    world = simulate(seed, 0, bombs)
    assert [core.stats().lost for core in world.cores] == [len(bombs), 0]
    assert world.deaths <= 2 * bombs.count(WORKER_BOMB) + 3 * bombs.count(SHARD_BOMB)


def test_the_simulated_faults_do_reach_every_kind_of_recovery():
    ROUNDS.clear()
    stats = [core.stats() for seed in range(5) for core in simulate(seed, 0.1).cores]
    for name in ("replayed", "moved", "reconnects", "recreated_workers"):
        assert any(getattr(each, name) for each in stats), name
    assert min(ROUNDS[kind] for kind in ("whole", "broken", "alone")) >= 10
