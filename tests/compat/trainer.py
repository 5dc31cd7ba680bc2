"""A trainer that either release's client can run: `python -m tests.compat.trainer URL PID`."""

import asyncio
import sys
from types import SimpleNamespace

import gymnasium
from gymnasium import spaces
from gymnasium.vector import AutoresetMode

import envshard
from envshard import aio
from tests.support.compare import Twins, assert_same
from tests.support.shards import kill_worker

NESTED = spaces.Dict(
    z=spaces.Box(0, 1, (2, 3)), a=spaces.Tuple([spaces.Discrete(4), spaces.Discrete(9)])
)
KINDS = [
    {"id": "CartPole-v1"},
    {"id": "Pendulum-v1", "max_episode_steps": 9},
    {"id": "Blackjack-v1"},
    {"id": "FrozenLake-v1"},
    {"id": "Sampler", "space": NESTED},
    {"id": "Sampler", "space": spaces.Text(5)},
]


def all_twins(pool):
    return [Twins(pool, 3, kwargs, mode) for kwargs in KINDS for mode in AutoresetMode]


async def play_episodes(url, disturb):
    async with aio.connect(url) as pool, pool.group(3, seed=4) as (first, second, _):
        plain = gymnasium.make("CartPole-v1")
        assert_same((first.observation, first.info), plain.reset(seed=4))
        assert_same(await first.step(1), plain.step(1))
        await second.step(1)
        disturb()
        async with first.fork() as branch:
            steps = await asyncio.gather(*(each.step(0) for each in (first, second, branch)))
        assert_same(steps, [plain.step(0)] * 3)


def train(url, pid):
    def disturb():
        kill_worker(SimpleNamespace(pid=int(pid)))

    with envshard.connect(url) as pool:
        vectors, puppet = all_twins(pool), pool.env(kwargs={"id": "Puppet"})
        vectors[0].both("set_attr", "gravity", [3.0, 9.0, 30.0])
        puppet.reset()
        for _ in range(2):
            for twins in vectors:
                twins.play(episodes=2)
            assert puppet.step(("info", {"a": (1, 2.5)}))[4] == {"a": (1, 2.5)}
            disturb()
        try:
            puppet.step(("fail",))
        except envshard.EnvError as error:
            print(error.actions[-1], pool.stats.lost, pool.stats.replayed > len(vectors) * 3)
    asyncio.run(play_episodes(url, disturb))


if __name__ == "__main__":
    train(*sys.argv[1:])
