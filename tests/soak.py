"""`make soak`: trainers play through random faults, and must see what a fault-free run shows."""

import argparse
import asyncio
import ctypes
import gc
import logging
import random
import signal
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import psutil
from gymnasium.vector import AutoresetMode

import envshard
from envshard import aio
from tests.support.compare import Twins
from tests.support.envs import ANY, Dice
from tests.support.proxy import Proxy
from tests.support.shards import Shards, free_port, wait_until

FAULTS = ["worker", "shard", "sigterm", "sigstop", "cut", "cut"]
SEEDS, LENGTH = 50, 20
# Each set of shards: how many, what they serve, and how its episodes ask for a game of `Dice`.
SETS = {
    "serial": (4, [ANY], {"id": "Dice"}),
    "loop": (2, ["tests.support.waiting:AsyncDice"], {}),
    "threads": (2, ["tests.support.waiting:SlowDice", "--concurrency", 64], {}),
}


def reference(seed):
    random.seed(seed)
    np.random.seed(seed)
    game = Dice(LENGTH)
    return [game.reset()[0]] + [game.step(turn)[:3] for turn in range(LENGTH)]


def mib_in_use():
    """The proxies' threads come and go, and glibc would keep what each of them had freed."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    return psutil.Process().memory_info().rss / 2**20


class Place:
    """A shard behind a proxy, at an address that outlives both."""

    def __init__(self, shards, arguments):
        self._shards, self._arguments, self._port = shards, arguments, free_port()
        self.url = f"http://127.0.0.1:{self._port}"
        self._start()

    def _start(self):
        self.server = self._shards.start(*self._arguments, "--client-kwargs", "*")
        self.proxy = Proxy(self.server.port, self._port)

    def suffer(self, fault, rng, given_up):
        if fault == "worker":
            self.server.kill_worker()
        elif fault == "cut":
            cuts = self.proxy.cuts
            self.proxy.cut_after(rng.randrange(300), rng.choice(["up", "down"]))
            wait_until(lambda: self.proxy.cuts > cuts)
        elif fault == "sigstop":
            self.server.signal_all(signal.SIGSTOP)
            if rng.random() < 0.15:
                wait_until(given_up, timeout=30)
            else:
                time.sleep(rng.random() / 2)  # The length of the fault.
            self.server.signal_all(signal.SIGCONT)
        else:
            self.server.kill() if fault == "shard" else self.server.process.terminate()
            self.server.process.wait(60)
            self.proxy.close()
            self._start()
        self.server.ready()

    def close(self):
        self.proxy.close()


def soak(faults, seed, players=200):
    rng, stop, progress, pools = random.Random(seed), threading.Event(), Counter(), {}
    expected = [reference(each) for each in range(SEEDS)]

    def vector(mode, urls):
        with envshard.connect(urls, min_shards=4) as pool, Twins(pool, 8, mode=mode) as twins:
            pools[mode] = pool
            while not stop.is_set():
                twins.step()
                progress[mode] += 1
                stop.wait(0.005)  # Leaves the CPU to shards that are starting.

    async def player(pool, number, kwargs):
        while not stop.is_set():
            seed = (number + progress[number]) % SEEDS
            async with pool.episode(seed=seed, kwargs={**kwargs, "length": LENGTH}) as episode:
                assert episode.observation == expected[seed][0]
                for turn in range(LENGTH):
                    assert (await episode.step(turn))[:3] == expected[seed][turn + 1]
                    progress[number] += 1
                    await asyncio.sleep(0.1)  # A model, generating.

    async def episodes(name, numbers):
        count, _, kwargs = SETS[name]
        async with aio.connect(urls[name], min_shards=count) as pools[name]:
            await asyncio.gather(*(player(pools[name], number, kwargs) for number in numbers))

    def is_whole(name):
        return len(pools[name].shards) == SETS.get(name, SETS["serial"])[0]

    def all_have_stepped_twice():
        """So that no fault hits the retry of a step that the last one interrupted."""
        before = progress.copy()

        def stepped():
            for trainer in trainers:
                assert not trainer.done(), trainer.result()
            names = [*modes, *range(players)]
            moved = all(progress[name] > before[name] + 1 for name in names)
            return moved and all(map(is_whole, pools))

        wait_until(stepped, timeout=90)

    modes, done, memory = [AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP], Counter(), []
    with Shards() as shards, ThreadPoolExecutor(len(modes) + len(SETS)) as threads:
        places = {
            Place(shards, arguments): name
            for name, (count, arguments, _) in SETS.items()
            for _ in range(count)
        }
        urls = {name: [place.url for place in places if places[place] == name] for name in SETS}
        trainers = [threads.submit(vector, mode, urls["serial"]) for mode in modes]
        for first, name in enumerate(SETS):
            numbers = range(first, players, len(SETS))
            trainers.append(threads.submit(asyncio.run, episodes(name, numbers)))
        try:
            kinds = FAULTS * (faults // len(FAULTS) + 1)
            for fault in rng.sample(kinds[:faults], faults):
                all_have_stepped_twice()
                place, name = rng.choice([*places.items()])
                place.suffer(fault, rng, lambda name=name: not is_whole(name))
                done[fault] += 1
                memory.append(mib_in_use())
            all_have_stepped_twice()
        finally:
            stop.set()
        for trainer in trainers:
            trainer.result()
        for place in places:
            with closing(place):
                wait_until(lambda server=place.server: not server.metric("slots_used"), 70)
    stats = sum((Counter(vars(pool.stats)) for pool in pools.values()), Counter())
    return {"faults": dict(done), "steps": progress.total(), **stats, "memory": memory}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=204)
    parser.add_argument("--seed", type=int, default=0)
    logging.getLogger("envshard").setLevel(logging.ERROR)
    report = soak(**vars(parser.parse_args()))
    memory = report.pop("memory")
    early, late = memory[len(memory) // 4], memory[-1]
    print(report, f"trainer's memory: {early:.0f} MiB after a quarter, {late:.0f} MiB at the end")
    assert "lost" not in report
    assert late < 1.1 * early
