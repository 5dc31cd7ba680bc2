"""Envs that outlive their trainer."""

import asyncio
import gc
import pickle
import subprocess
import sys
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode

import envshard
from envshard import aio
from envshard.formats import checkpoints
from envshard.rollout import Collector, View
from tests.support.compare import Twins, assert_same
from tests.support.envs import ANY
from tests.support.shards import ENVIRON, kill_worker, local_shard, wait_until
from tests.support.stateful import stateful

pytestmark = pytest.mark.slow

STATEFUL, DUEL = "tests.support.stateful:stateful", "tests.support.stateful:Duel"
STORED = Path(__file__).parents[1] / "surface"


@pytest.fixture(scope="module")
def pools():
    with envshard.local(ANY, shards=2) as one, envshard.local(ANY, shards=1) as other:
        yield one, other


@pytest.fixture(scope="module")
def data(pools):
    with pools[0].env() as env:
        env.reset(seed=0), env.step(1)
        return env.save()


@pytest.mark.parametrize("mode", AutoresetMode)
def test_a_vector_goes_on_exactly_on_other_shards_from_any_step(pools, mode):
    with Twins(pools[0], 3, {"max_episode_steps": 5}, mode) as twins:
        twins.both("set_attr", "gravity", [3.0, 9.0, 30.0])
        for turn in range(14):
            twins.step()
            data, _ = twins.remote.save(), twins.remote.close()
            twins.remote = pools[turn % 2].restore(data)
        twins.both("reset", options={"reset_mask": np.array([False, True, False])})
        kill_worker(local_shard(pools[1]))
        twins.play(episodes=2)


def test_results_in_flight_are_saved_for_recv(pools):
    envs = pools[0].vector(3, kwargs={"id": "Puppet", "length": 1}, autoreset_mode="SameStep")
    envs.reset()
    envs.send([0, 0], env_id=[0, 2])
    restored = pools[1].restore(envs.save())
    assert_same(restored.recv(), envs.recv())


def test_a_single_env_goes_on_as_often_as_it_is_restored(pools, data):
    plain = gymnasium.make("CartPole-v1")
    plain.reset(seed=0), plain.step(1)
    expected = plain.step(0)
    for pool in pools:
        with pool.restore(data) as env:
            assert_same(env.step(0), expected)


def test_a_collector_goes_on_with_its_views(pools):
    def collector(envs):
        return Collector(
            envs, views={"past": View("obs", "-2:0"), "last": View("action", -1)}, seed=0
        )

    def policy(inputs):
        return (inputs["past"][:, 0, 2] > 0).astype(int)

    first = collector(envs := pools[0].vector(4))
    first.collect(policy, 37)
    data, state = pickle.loads(pickle.dumps((envs.save(), first.state_dict())))
    second = collector(pools[1].restore(data))
    with pytest.raises(ValueError, match="these envs and views"):
        Collector(envs).load_state_dict(state)
    second.load_state_dict(state)
    assert_same(*(vars(each.collect(policy, 80)) for each in (second, first)))


SAVE_A_DUEL = f"""
import asyncio, sys, envshard
async def main():
    async with envshard.aio.local("{DUEL}", shards=1, snapshots="step") as pool:
        episode = await pool.episode(seed=3)
        await episode.step("a")
        sys.stdout.buffer.write(await episode.save())
asyncio.run(main())
"""


def test_an_episode_saved_in_one_process_goes_on_in_another():
    async def main():
        async with aio.local(DUEL, shards=1, snapshots="step") as pool:
            for _ in range(2):
                async with pool.restore(data) as episode:
                    before = episode.observation
                    assert (episode.seed, before[1]) == (3, "a")
                    assert (await episode.step("b"))[0][:-2] == before

    data = subprocess.check_output([sys.executable, "-c", SAVE_A_DUEL], env=ENVIRON)
    asyncio.run(main())


def test_a_restore_that_would_not_be_exact_raises_and_holds_no_slot(pools):
    envs = pools[0].vector(2, kwargs=[{"id": "Puppet"}, {"id": "Entropy"}])
    envs.reset(), envs.step([0, 0])
    wait_until(lambda: gc.collect() >= 0 and not pools[1].shards[0].used)
    with pytest.raises(envshard.EpisodeLost, match="restored env 1 is not exact") as error:
        pools[1].restore(envs.save())
    wait_until(lambda: not pools[1].shards[0].used)
    del error  # Its traceback kept the collector from freeing the slots for us.


def changed(data, **fields):
    checkpoint = checkpoints.decode(data)
    for name, value in fields.items():
        setattr(checkpoint, name, value)
    return checkpoints.encode(checkpoint)


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda data: data[:-1], "cut short"),
        (lambda data: data[:5], "cut short"),
        (lambda data: data[:60] + bytes([data[60] ^ 1]) + data[61:], "altered"),
        (lambda data: data + b"\n", "altered"),
        (lambda data: pickle.dumps(data), "no EnvShard checkpoint"),
        (lambda data: data[:9] + b"\x02" + data[10:], "format 2.*upgrade"),
        (lambda data: changed(data, env="Pong-v5"), "another env: it is of 'Pong-v5'"),
        (lambda data: changed(data, kwargs=b"\x81\xa1a\x01"), "another env: its kwargs"),
    ],
)
def test_a_bad_checkpoint_says_what_is_wrong_and_holds_no_slot(pools, data, spoil, words):
    wait_until(lambda: gc.collect() >= 0 and not pools[1].shards[0].used)
    with pytest.raises(ValueError, match=words) as error:
        pools[1].restore(spoil(data))
    assert not pools[1].shards[0].used, error


def test_a_snapshot_is_not_unpickled_unless_this_key_signed_it_for_this_env(tmp_path, monkeypatch):
    def spoiled(change):
        checkpoint = checkpoints.decode(data)
        change(checkpoint.slots[0], checkpoint.slots[0].marks[0])
        return checkpoints.encode(checkpoint)

    def unsigned(_, mark):
        mark.snapshot = mark.snapshot[32:]

    def altered(_, mark):
        mark.snapshot = mark.snapshot.replace(b"journal", b"journaL")

    def for_other_kwargs(slot, _):
        slot.kwargs = b"\x81\xa6length\x09"

    kwargs, mark = {"id": "Tripwire", "journal": str(tmp_path / "j")}, tmp_path / "unpickled"
    with envshard.local(STATEFUL, shards=1, kwargs=kwargs, snapshots="step") as pool:
        env = pool.env()
        env.reset(), env.step(("set_level", 1))
        data = env.save()
        monkeypatch.setenv("ENVSHARD_SNAPSHOT_KEY", "another")
        with envshard.local(STATEFUL, shards=1, kwargs=kwargs, snapshots="step") as stranger:
            attempts = [(pool, spoiled(how)) for how in (unsigned, altered, for_other_kwargs)]
            for target, bad in [*attempts, (stranger, data)]:
                with pytest.raises(envshard.EpisodeLost, match="signature"):
                    target.restore(bad)
        assert not mark.exists()
        assert pool.restore(data).step(0)[0] == 2 and mark.exists()


@pytest.mark.filterwarnings("ignore:the env's code was")
@pytest.mark.parametrize("snapshots", ["never", "step"])
def test_a_checkpoint_of_release_0_2_opens(snapshots):
    """Each file is a vector of three, after `reset(seed=0)`, `set_attr` and 5 steps of 1."""
    env, kwargs = STATEFUL, {"id": "Counter", "length": 10}
    with (
        envshard.local(env, shards=1, snapshots=snapshots) as pool,
        Twins(pool, 3, kwargs, make=stateful) as twins,
    ):
        twins.both("set_attr", "level", 2)
        twins.step(5, [1, 1, 1])
        twins.remote = pool.restore((STORED / f"checkpoint-1-{snapshots}.bin").read_bytes())
        twins.play(episodes=2, actions=[1, 1, 1])
