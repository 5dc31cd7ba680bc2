"""Each trainer compares every result with that of a local env, which no fault reaches."""

import asyncio
import random
import signal
import threading
from collections import Counter

import gymnasium
import numpy as np
from gymnasium.vector import SyncVectorEnv

import envshard
from envshard import aio
from tests.support.compare import assert_same
from tests.support.envs import Dice

SEEDS, LENGTH, ENVS = 50, 20, 8


class Alarm(Exception):
    pass


class Trainer:
    def __init__(self, urls):
        self.urls, self.pool = urls, None
        self.steps = Counter()  # By player.
        self.stop, self.wants_restore = threading.Event(), False

    @property
    def has_all_shards(self):
        return self.pool is not None and len(self.pool.shards) == len(self.urls)


class NativeShares:
    """What two shards' native CartPoles give, side by side."""

    def __init__(self):
        self._halves = [gymnasium.make_vec("CartPole-v1", ENVS // 2) for _ in range(2)]

    def reset(self, seed):
        starts = [half.reset(seed=seed + at * ENVS // 2)[0] for at, half in enumerate(self._halves)]
        return np.concatenate(starts), {}

    def step(self, actions):
        pairs = zip(self._halves, np.split(actions, 2), strict=True)
        results = zip(*(half.step(own)[:4] for half, own in pairs), strict=True)
        return *map(np.concatenate, results), {}


class VectorTrainer(Trainer):
    def __init__(self, urls, make=None, mode="NextStep"):
        super().__init__(urls)
        self._mode, self._is_armed, self.alarms = mode, False, 0
        self._local = SyncVectorEnv([make] * ENVS, autoreset_mode=mode) if make else NativeShares()
        self.steps[0] = 0

    def run(self):
        with envshard.connect(self.urls, min_shards=len(self.urls)) as self.pool:
            envs, rng = self.pool.vector(ENVS, autoreset_mode=self._mode), np.random.default_rng(0)
            assert_same(envs.reset(seed=0), self._local.reset(seed=0))
            while not self.stop.wait(0.02):  # The pause leaves the CPU to shards that start.
                actions = rng.integers(2, size=ENVS)
                assert_same(self._step(envs, actions), self._local.step(actions))
                self.steps[0] += 1
                if self.wants_restore:
                    data = envs.save()
                    envs.close()
                    envs, self.wants_restore = self.pool.restore(data), False

    def on_signal(self, *_):
        if self._is_armed:
            self._is_armed = False
            raise Alarm

    def interrupt(self):
        """From another thread, for the trainer on the main one."""
        before = self.alarms
        while self.alarms == before and not self.stop.wait(random.random() / 500):
            signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)

    def _step(self, envs, actions):
        batch = None
        while batch is None:
            try:
                self._is_armed = True
                batch = envs.step(actions)
                self._is_armed = False
            except Alarm:
                try:
                    if batch is None:
                        batch = envs.recv()
                        del batch[4]["env_id"]
                except RuntimeError as error:  # No env has moved, so the step is taken again.
                    assert "nothing is in flight" in str(error)
                self.alarms += 1
        return batch


def reference(seed):
    random.seed(seed)
    np.random.seed(seed)
    game = Dice(LENGTH)
    return [game.reset()[0]] + [game.step(turn)[:3] for turn in range(LENGTH)]


EXPECTED = [reference(seed) for seed in range(SEEDS)]


class EpisodeTrainer(Trainer):
    def __init__(self, urls, players, **kwargs):
        super().__init__(urls)
        self._kwargs = kwargs | {"length": LENGTH}
        self.steps.update(dict.fromkeys(range(players), 0))

    def run(self):
        async def play_all():
            async with aio.connect(self.urls, min_shards=len(self.urls)) as self.pool:
                await asyncio.gather(*map(self._play, list(self.steps)))

        asyncio.run(play_all())

    async def _play(self, player):
        while not self.stop.is_set():
            seed = (player + self.steps[player]) % SEEDS
            episode = await self.pool.episode(seed=seed, kwargs=self._kwargs)
            assert episode.observation == EXPECTED[seed][0]
            for turn in range(LENGTH):
                if self.wants_restore:
                    self.wants_restore, data = False, await episode.save()
                    await episode.close()
                    episode = await self.pool.restore(data)
                assert (await episode.step(turn))[:3] == EXPECTED[seed][turn + 1]
                self.steps[player] += 1
                await asyncio.sleep(0.15)  # A model, generating.


class DuelTrainer(EpisodeTrainer):
    """Each answer is the last one and a random piece more, which no replay could give back."""

    async def _play(self, player):
        while not self.stop.is_set():
            episode, before = await self.pool.episode(), None
            for turn in range(LENGTH):
                if self.wants_restore:
                    self.wants_restore, data = False, await episode.save()
                    await episode.close()
                    episode = await self.pool.restore(data)
                pieces = await self._go_on(episode)
                assert len(pieces) == turn + 1 and before in (None, pieces[:-1])
                before = pieces
                self.steps[player] += 1
                await asyncio.sleep(0.15)
            await episode.close()

    async def _go_on(self, episode):
        return (await episode.step("move"))[0][2::2]


class TerminalTrainer(DuelTrainer):
    async def _go_on(self, episode):
        return (await episode.call("bash", "echo $RANDOM >>log; cat log")).splitlines()
