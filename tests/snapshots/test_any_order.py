"""Random sequences of all that makes or needs a copy. Each result is a plain env's, or a loss."""

import asyncio
import copy
import itertools
import random
import tempfile
import warnings
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest

import envshard
from envshard import aio
from tests.support.shards import free_port, until

pytestmark = pytest.mark.slow

TURNS = 300


class Workshop:
    """It depends on all that a copy must carry, and shows little of that before it is asked."""

    rate = 1  # A setting, which outlives a reset.

    def __init__(self, words, has_folder):
        self.words, self.has_folder = words, has_folder

    def reset(self, seed=None):
        self.state, self.coins, self.dice = np.zeros(4), 0, np.random.default_rng(seed)
        self.position, self.speed = self.state[:2], self.state[2:]
        self.file = open(self.words, encoding="utf-8")  # noqa: SIM115
        self.folder = self.has_folder and tempfile.TemporaryDirectory()
        return 0, {}

    def step(self, action):
        if action == "raise":
            self.buy()
        self.speed += self.dice.integers(3)
        self.position += self.speed
        if self.folder:
            Path(self.folder.name, str(len(self.files()))).touch()
        seen = {
            "view": self.state.tolist(),
            "file": self.file.readline(),
            "folder": self.files(),
            "call": self.coins,
            "setting": self.rate,
        }
        return seen[action], 0.0, False, False, {}

    def buy(self):
        self.coins += 1
        raise ValueError("out of stock")

    def deal(self):
        self.coins += 10
        return object()

    def files(self):
        return sorted(each.name for each in Path(self.folder.name).iterdir()) if self.folder else []

    def close(self):
        if getattr(self, "folder", None):
            self.folder.cleanup()


class Twin:
    """A remote env, and what has been done to it, from which a plain one is made."""

    def __init__(self, remote, kwargs, history):
        self.remote, self.kwargs, self.history = remote, kwargs, []
        self.plain = Workshop(**kwargs)
        for entry in history:
            self.do(*entry)

    def do(self, name, *arguments):
        self.history.append((name, *arguments))
        with suppress(ValueError):
            if name == "set":
                return setattr(self.plain, *arguments)
            return getattr(self.plain, name)(*arguments)


class Run:
    def __init__(self, shards, flags, words, seed):
        self.shards, self.flags, self.words, self.rng = shards, flags, words, random.Random(seed)
        self.servers = [shards.start(*flags, port=free_port()) for _ in range(2)]
        self.twins, self.saved, self.wrong, self.compared = [], [], set(), 0

    async def play(self):
        urls = [each.url for each in self.servers]
        weights = {self.step: 50, self.call: 10, self.begin: 6, self.group: 3, self.single: 3}
        weights |= {self.reset: 4, self.set_attr: 4, self.fork: 5, self.save: 4, self.restore: 4}
        weights |= {self.close: 6, self.kill: 2, self.drain: 1}
        with envshard.connect(urls, min_shards=2) as self.blocking:
            async with aio.connect(urls, min_shards=2) as self.pool:
                for move in self.rng.choices([*weights], [*weights.values()], k=TURNS):
                    twin = self.rng.choice(self.twins) if self.twins else None
                    try:
                        await (move if twin else self.begin)(twin)
                    except envshard.EpisodeLost:
                        if move in (self.step, self.call, self.set_attr):
                            await self.close(twin)

    def new_kwargs(self):
        return {"words": str(self.words), "has_folder": self.rng.random() < 0.25}

    async def ask(self, twin, name, *arguments):
        result = getattr(twin.remote, name)(*arguments)
        return await result if isinstance(twin.remote, aio.Episode) else result

    async def begin(self, _, count=1):
        kwargs, seed = self.new_kwargs(), self.rng.randrange(100)
        for episode in await self.pool.group(count, seed=seed, kwargs=kwargs):
            self.twins.append(Twin(episode, kwargs, [("reset", seed)]))

    async def group(self, _):
        await self.begin(None, 3)

    async def single(self, _):
        env = self.blocking.env(kwargs=(kwargs := self.new_kwargs()))
        env.reset(seed=0)
        self.twins.append(Twin(env, kwargs, [("reset", 0)]))

    async def step(self, twin):
        for kind in self.rng.sample(["view", "file", "folder", "call", "setting"], 2):
            try:
                got = (await self.ask(twin, "step", kind))[0]
            except envshard.EnvError as error:
                got = error
            self.compared += 1
            if got != twin.do("step", kind)[0]:
                self.wrong.add(kind)
                return await self.close(twin)

    async def call(self, twin):
        with pytest.raises(envshard.EnvError):
            await self.ask(twin, "call", name := self.rng.choice(["buy", "deal"]))
        twin.do(name)

    async def set_attr(self, twin):
        await self.ask(twin, "call", "set_wrapper_attr", "rate", rate := self.rng.randrange(2, 9))
        twin.do("set", "rate", rate)

    async def reset(self, twin):
        """After a step that raises, whose change the env must still show."""
        if isinstance(twin.remote, aio.Episode):
            return
        try:
            with pytest.raises(envshard.EnvError):
                twin.remote.step("raise")
            twin.do("step", "raise")
            with suppress(envshard.EpisodeLost), self.blocking.restore(twin.remote.save()) as env:
                self.wrong |= {"failed step"} if env.call("coins") != twin.plain.coins else set()
            twin.remote.call("rate")
        except envshard.EpisodeLost:
            return await self.close(twin)
        twin.remote.reset(seed=(seed := self.rng.randrange(100)))
        twin.do("reset", seed)

    async def fork(self, twin):
        if isinstance(twin.remote, aio.Episode):
            self.twins.append(Twin(await twin.remote.fork(), twin.kwargs, twin.history))

    async def save(self, twin):
        pool = self.pool if isinstance(twin.remote, aio.Episode) else self.blocking
        self.saved.append(
            (pool, await self.ask(twin, "save"), twin.kwargs, copy.copy(twin.history))
        )

    async def restore(self, _):
        if self.saved:
            pool, data, kwargs, history = self.rng.choice(self.saved)
            remote = await pool.restore(data) if pool is self.pool else pool.restore(data)
            self.twins.append(Twin(remote, kwargs, history))

    async def close(self, twin):
        self.twins.remove(twin)
        await self.ask(twin, "close")

    async def kill(self, _):
        server = self.rng.choice(self.servers)
        server.kill_worker()
        await asyncio.to_thread(server.ready)

    async def drain(self, _):
        old = self.servers.pop(self.rng.randrange(2))
        old.process.terminate()
        await until(lambda: old.process.poll() is not None)
        self.servers.append(self.shards.start(*self.flags, port=old.port))
        await asyncio.to_thread(self.servers[-1].ready)


@pytest.mark.parametrize(
    ("mode", "replay"),
    [("auto", ()), *itertools.product(["never", "periodic", "step"], [(), ("--no-replay",)])],
)
def test_each_result_is_the_plain_envs_or_a_reported_loss(shards, tmp_path, mode, replay):
    (words := tmp_path / "words").write_bytes("café\r\nnaïve\r\n日本\r\nend\r\n".encode() * 200)
    flags = f"{__name__}:Workshop", "--client-kwargs", "*", "--drain", 1, "--snapshots", mode
    run = Run(shards, (*flags, *replay), words, seed=f"{mode}{replay}")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        asyncio.run(run.play())
    assert run.wrong == set() and run.compared > TURNS // 2
