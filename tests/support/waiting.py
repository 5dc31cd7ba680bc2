"""Envs that wait: `Puppet` and `Dice` as async envs, and two that keep a connection."""

import asyncio
import gc
import random
import sqlite3
import threading
import time
from inspect import isawaitable

import numpy as np

from tests.support.envs import Dice, Puppet


class AsyncPuppet(Puppet):
    async def reset(self, *, seed=None, options=None):
        await self._obey_later((options or {}).get("do"))
        return super().reset(seed=seed)

    async def step(self, action):
        self._write(action)
        info = await self._obey_later(action)
        self.steps += 1
        return self.steps, 1.0 + self.level, self.steps == self.length, False, info or {}

    async def _obey_later(self, action):
        return await done if isawaitable(done := self._obey(action)) else done

    async def meet(self, port):
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        try:
            await reader.read(1)
        finally:
            writer.close()

    async def sleep(self, seconds):
        await asyncio.sleep(seconds)

    async def after(self, seconds, *action):
        await asyncio.sleep(seconds)
        return await self._obey_later(action)

    async def in_thread(self, *action):
        await asyncio.to_thread(getattr(Puppet, action[0]), self, *action[1:])

    def cancel(self):
        raise asyncio.CancelledError

    def census(self):
        return {**census(), "tasks": len(asyncio.all_tasks())}


class ThreadPuppet(Puppet):
    def after(self, seconds, *action):
        time.sleep(seconds)
        return self._obey(action)

    def in_thread(self, *action):
        helper = threading.Thread(target=self._obey, args=[action])
        helper.start(), helper.join()

    def cancel(self):
        raise asyncio.CancelledError

    def census(self):
        return {**census(), "threads": threading.active_count()}


def census():
    gc.collect()
    return {"instances": sum(isinstance(each, Puppet) for each in gc.get_objects())}


class AsyncDice(Dice):
    """Draws after a wait, in a task of its own and in a thread, and gives what `Dice` gives."""

    async def reset(self, seed=None):
        await asyncio.sleep(0)
        return super().reset()

    async def step(self, action):
        await asyncio.sleep(0.001)
        if self.turn % 2:
            return await asyncio.to_thread(super().step, action)
        return await asyncio.create_task(self._step(action))

    async def _step(self, action):
        await asyncio.sleep(0)
        return super().step(action)


class SlowDice(Dice):
    def _roll(self):
        time.sleep(0.001)  # Lets other threads draw in between.
        return super()._roll()


class Fetcher:
    """Keeps one HTTP connection, which only works if all its calls share a loop."""

    def __init__(self, url):
        import httpx

        self.loop, self.client = asyncio.get_running_loop(), httpx.AsyncClient(base_url=url)

    def reset(self, seed=None):
        return "", {}

    async def step(self, path):
        return await self.fetch(path), 0.0, False, False, {}

    async def fetch(self, path):
        assert asyncio.get_running_loop() is self.loop
        return (await self.client.get(path)).text

    async def close(self):
        await self.fetch("/closing")
        await self.client.aclose()


def fetcher(url):
    return Fetcher(url)


def async_puppet(**kwargs):
    return AsyncPuppet(**kwargs)


async def awaited_puppet(**kwargs):
    await asyncio.sleep(0)
    return AsyncPuppet(**kwargs)


class Ledger:
    """SQLite refuses a connection's use on any thread but the one that opened it."""

    def __init__(self, path):
        self.db = sqlite3.connect(path, timeout=60, isolation_level=None)
        self.db.execute("create temp table amounts (amount)")

    def reset(self, seed=None):
        self.db.execute("delete from amounts")
        return 0, {}

    def step(self, amount):
        self.db.execute("insert into amounts values (?)", [amount])
        return self.total(), 0.0, False, False, {}

    def total(self):
        return self.db.execute("select sum(amount) from amounts").fetchone()[0]

    def close(self):
        self.db.execute("insert into closed values (?)", [self.total()])
        self.db.close()


def alone(seed, actions, length=6):
    """What `Dice` gives in a process of its own."""
    random.seed(seed)
    np.random.seed(seed % 2**32)
    game = Dice(length)
    return [game.reset()[0]] + [game.step(action)[:2] for action in actions]
