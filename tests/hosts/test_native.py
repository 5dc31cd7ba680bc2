"""Gymnasium's native vector envs. tests/peers has EnvPool."""

import asyncio
import copy

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv

import envshard
from envshard import aio
from envshard.core.history import journal
from tests.support.compare import assert_same, assert_same_through_a_reset_and_a_kill
from tests.support.envs import Entropy, Sampler
from tests.support.shards import kill_worker, local_shard

NESTED = spaces.Dict(a=spaces.Box(0, 1, (2,)), b=spaces.Tuple([spaces.Discrete(3), spaces.Text(2)]))


@pytest.fixture(scope="module")
def pool():
    with envshard.local("CartPole-v1", shards=2, vectorized=True, slots=16) as opened:
        yield opened


class Shares:
    """What two shards should do, done here."""

    def __init__(self, *widths):
        self.shares = [gymnasium.make_vec("CartPole-v1", width) for width in widths]
        self.cuts = np.cumsum(widths)[:-1]

    def reset(self, seed=None):
        seeds = [seed if seed is None else seed + int(row) for row in (0, *self.cuts)]
        results = [each.reset(seed=own) for each, own in zip(self.shares, seeds, strict=True)]
        return np.concatenate([each[0] for each in results]), {}

    def step(self, actions):
        parts = zip(self.shares, np.split(actions, self.cuts), strict=True)
        results = [share.step(own)[:4] for share, own in parts]
        return *map(np.concatenate, zip(*results, strict=True)), {}


def test_shares_are_seeded_by_their_first_row_and_go_on_exactly_after_a_kill(pool):
    envs, plain, before = pool.vector(7), Shares(4, 3), pool.stats.replayed
    assert (envs.num_envs, sorted(shard.used for shard in pool.shards)) == (7, [3, 4])
    assert envs.single_observation_space == plain.shares[0].single_observation_space
    assert_same(envs.reset(seed=5), plain.reset(5))
    assert_same_through_a_reset_and_a_kill(envs, plain, lambda: kill_worker(local_shard(pool)), 120)
    assert pool.stats.replayed == before + 1
    envs.close()


def test_send_and_recv_take_whole_shares(pool):
    envs, plain = pool.vector(4), Shares(2, 2)
    envs.reset(seed=0), plain.reset(0)
    with pytest.raises(ValueError, match=r"whole shares; they begin at the rows \[0, 2\]"):
        envs.send([0], env_id=[1])
    envs.send([1, 0], env_id=[2, 3])
    observations, *_, info = envs.recv(1)
    assert_same(observations, plain.shares[1].step(np.array([1, 0]))[0])
    assert info["env_id"].tolist() == [2, 3]
    envs.set_attr("gravity", [1.0, 2.0])
    assert envs.get_attr("gravity") == (1.0, 2.0)
    envs.close()


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda pool: pool.env(), ValueError, "no single envs"),
        (lambda pool: pool.vector(2, autoreset_mode="SameStep"), ValueError, "'NextStep'"),
        (lambda pool: pool.vector(2, kwargs=[{}, {}]), ValueError, "one dict of kwargs"),
        (lambda pool: pool.vector(2).reset(seed=[1, 2]), ValueError, "one seed"),
        (lambda pool: pool.vector(2).reset(options={"reset_mask": 1}), ValueError, "reset whole"),
        (lambda pool: pool.vector(2).step([0, 0]), RuntimeError, "reset them"),
        (lambda pool: pool.vector(2).step([0]), ValueError, "1 actions for 2"),
    ],
)
def test_what_a_native_vector_cannot_do_is_refused(pool, call, error, words):
    with pytest.raises(error, match=words):
        call(pool)


def test_each_row_takes_a_slot_and_there_are_no_episodes(shards):
    shard = shards.start("CartPole-v1", "--vectorized", "--slots", 4).ready()
    with (
        envshard.connect(shard.url, timeout=1) as pool,
        pytest.raises(envshard.CapacityError, match="5 slots wanted, 4 free"),
    ):
        pool.vector(5)

    async def main():
        async with aio.connect(shard.url) as pool:
            await pool.episode()

    with pytest.raises(ValueError, match="no single envs or episodes"):
        asyncio.run(main())


@pytest.mark.parametrize(
    ("env", "vectorized", "fix"),
    [
        (lambda num_envs: gymnasium.make_vec("CartPole-v1", num_envs), False, "set `vectorized`"),
        (lambda: gymnasium.make_vec("CartPole-v1", 2), False, "set `vectorized`"),
        ("FrozenLake-v1", True, "no vector_entry_point; drop `vectorized`"),
        (Entropy, True, "no `num_envs`.*drop `vectorized`"),
        (lambda **_: Entropy(), True, "no vector env; drop `vectorized`"),
    ],
)
def test_an_env_that_does_not_fit_the_setting_is_refused_at_start(env, vectorized, fix):
    with pytest.raises(envshard.EnvError, match=fix):
        envshard.local(env, shards=1, vectorized=vectorized)


def test_nested_spaces_and_infos_are_joined_as_one_vector_would_have_them():
    def make(num_envs):
        makers = [lambda: Sampler(copy.deepcopy(NESTED))] * num_envs
        return SyncVectorEnv(makers, autoreset_mode="SameStep")

    plain = make(5)
    with envshard.local(make, shards=2, vectorized=True) as pool:
        envs = pool.vector(5, autoreset_mode="SameStep")
        assert_same(envs.reset(seed=1), plain.reset(seed=1))
        for _ in range(20):
            actions = plain.action_space.sample()
            (*got, info), (*want, want_info) = envs.step(actions), plain.step(actions)
            assert_same(got, want)
            assert_same(dict(sorted(info.items())), dict(sorted(want_info.items())))


@pytest.mark.parametrize("mode", [AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP])
def test_a_share_is_lost_whole_once_its_journal_is_dropped(monkeypatch, mode):
    def make(num_envs):
        return gymnasium.make_vec("CartPole-v1", num_envs, "sync", {"autoreset_mode": mode})

    monkeypatch.setattr(journal, "MAX_ENTRIES", 5)
    with envshard.local(make, shards=1, vectorized=True, snapshots="never") as pool:
        envs, actions = pool.vector(2, autoreset_mode=mode), np.zeros(2, int)
        envs.reset(seed=0)
        with pytest.warns(RuntimeWarning, match="share 0 .* until a reset with a seed"):
            last = [envs.step(actions)[0] for _ in range(6)][-1]
        kill_worker(local_shard(pool))
        with pytest.warns(RuntimeWarning, match="share 0 is lost"):
            observations, rewards, _, truncated, info = envs.step(actions)
        assert_same(np.stack(info.get("final_obs", observations)), last)
        assert truncated.all() and info["envshard_lost"].all() and not rewards.any()
        assert "envshard_lost" not in envs.step(actions)[4]


def sync_vector(num_envs):
    return gymnasium.make_vec("CartPole-v1", num_envs, "sync")


def test_attributes_of_a_served_sync_vector_are_its_rows():
    with envshard.local(f"{__name__}:sync_vector", shards=2, vectorized=True) as pool:
        envs, plain = pool.vector(4), sync_vector(4)
        assert_same(envs.reset(seed=0), plain.reset(seed=0))
        for value in (1.0, [2.0, 3.0, 4.0, 5.0]):
            envs.set_attr("force_mag", value), plain.set_attr("force_mag", value)
            assert envs.get_attr("force_mag") == plain.get_attr("force_mag")
            assert_same(envs.step(np.ones(4, int)), plain.step(np.ones(4, int)))
        assert envs.get_attr("num_envs") == (2, 2)
