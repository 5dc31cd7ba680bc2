"""These tests need the env libraries, which `make test-libraries` installs."""

import asyncio

import pytest

from envshard import aio
from tests.support.compare import assert_same
from tests.support.shards import kill_worker, local_shard


@pytest.fixture
def compare():
    """Plays seeded episodes on a shard, with a kill in each, against the same played directly.

    `direct(seed)` is a generator. It yields the reset's options and first observation, and then
    each action with the observation, reward and doneness that it led to.
    """

    async def play(env, direct, **arguments):
        async with aio.local(env, shards=1, **arguments) as pool:
            for seed in (1, 2):
                (options, first), *steps = direct(seed)
                async with pool.episode(seed=seed, options=options) as episode:
                    assert_same(episode.observation, first)
                    for turn, (action, *expected) in enumerate(steps):
                        if seed == 2 and turn == len(steps) // 2:
                            kill_worker(local_shard(pool))
                        observation, reward, *_ = await episode.step(action)
                        assert_same([observation, reward, episode.done], expected)
                    assert episode.done
            assert (pool.stats.replayed, pool.stats.lost) == (1, 0)

    return lambda *args, **kwargs: asyncio.run(play(*args, **kwargs))
