"""Each trainer compares every result with that of a local env, which no fault reaches."""

import asyncio
import random
import signal
import threading
from collections import Counter
from contextlib import suppress
from types import SimpleNamespace

import gymnasium
import httpx
import numpy as np
from gymnasium.vector import SyncVectorEnv

import envshard
from envshard import aio
from tests.support.compare import assert_same
from tests.support.envs import Dice
from tests.support.shards import free_port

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

    @property
    def stats(self):
        return Counter(vars(self.pool.stats))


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


class LiveTrainer(DuelTrainer):
    """The pieces exist only in the memory of a background process."""

    COMMAND = """[ -p in ] || {
        mkfifo in out; while read <in; do all+="$RANDOM "; echo $all >out; done &
    }; echo >in; cat out"""

    async def _go_on(self, episode):
        return (await episode.call("bash", self.COMMAND)).split()


class HttpTrainer(Trainer):
    """Its players retry, as HTTP clients do. In place of a restore, its gateway is replaced."""

    has_all_shards = True  # Only the gateway knows.

    def __init__(self, urls, players, shards):
        super().__init__(urls)
        self._shards, self._port, self._replaced = shards, free_port(), 0
        self.steps.update(dict.fromkeys(range(players), 0))
        self._start_gateway()

    @property
    def stats(self):
        return Counter(gateways=self._replaced, lost=self._gateway.metric("gateway_lost_total"))

    def run(self):
        async def play_all():
            async with httpx.AsyncClient(
                base_url=self._gateway.url, timeout=120, trust_env=False
            ) as self._http:
                await asyncio.gather(self._replace(), *map(self._play, list(self.steps)))

        asyncio.run(play_all())

    def _start_gateway(self):
        # An episode whose id never reached its player must expire before the soak's last check.
        places = [SimpleNamespace(url=url) for url in self.urls]
        self._gateway = self._shards.gateway(places, "--idle", 45, port=self._port).ready()

    async def _replace(self):
        while not self.stop.is_set():
            if self.wants_restore:
                self._gateway.process.send_signal(
                    [signal.SIGKILL, signal.SIGTERM][self._replaced % 2]
                )
                await asyncio.to_thread(self._gateway.process.wait, 60)
                self._shards.forget(self._gateway)
                await asyncio.to_thread(self._start_gateway)
                self._replaced, self.wants_restore = self._replaced + 1, False
            await asyncio.sleep(0.05)

    async def _post(self, path, key="", **body):
        async with asyncio.timeout(120):
            while True:
                with suppress(httpx.TransportError):
                    reply = await self._http.post(path, json=body, headers={"Idempotency-Key": key})
                    if reply.status_code != 503:
                        assert reply.is_success, reply.text
                        return reply.json()
                await asyncio.sleep(0.1)

    async def _play(self, player):
        while not self.stop.is_set():
            seed = (player + self.steps[player]) % SEEDS
            begun = await self._post(
                "/v1/episodes", seed=seed, kwargs={"id": "Dice", "length": LENGTH}
            )
            assert begun["observation"] == EXPECTED[seed][0]
            for turn in range(LENGTH):
                result = await self._post(
                    f"/v1/episodes/{begun['id']}/step", str(turn), action=turn
                )
                assert (*result.values(),)[:3] == EXPECTED[seed][turn + 1]
                self.steps[player] += 1
                await asyncio.sleep(0.15)
