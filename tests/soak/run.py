"""Thirteen sets of shards, each with its trainers, suffer their faults side by side."""

import ctypes
import gc
import math
import random
import signal
import threading
import time
from collections import Counter
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from contextlib import suppress
from itertools import takewhile

import psutil

from tests.soak.places import Place
from tests.soak.trainers import (
    DuelTrainer,
    EpisodeTrainer,
    HttpTrainer,
    LiveTrainer,
    TerminalTrainer,
    VectorTrainer,
)
from tests.support.dice import DICE_OR_GYMNASIUM
from tests.support.envs import ANY, any_env, normalized_rewards
from tests.support.shards import Shards, wait_until
from tests.support.stateful import Course

TERMINAL = "envshard.sandbox:Terminal"
STATEFUL = "tests.support.stateful"
CROWD = 12
# How many of each in 16. A shard's restart costs over a second of CPU, and the others little.
FAULTS = Counter(shard=1, sigterm=1, worker=2, sigstop=2, cut=5, restore=3, signal=2)


class Set:
    def __init__(self, shards, arguments, count, make_trainers, is_spared=False):
        """A set that `is_spared` keeps its worker from start to end, so that a leak would show."""
        self.is_spared = is_spared
        self.places = [Place(shards, arguments) for _ in range(count)]
        self.trainers = make_trainers([place.url for place in self.places])

    def wait_until_calm(self, check):
        """So that no fault hits the retry of a step that the last one interrupted."""
        before = {trainer: trainer.steps.copy() for trainer in self.trainers}

        def is_calm(trainer):
            has_stepped = all(n > before[trainer][key] + 1 for key, n in trainer.steps.items())
            return has_stepped and trainer.has_all_shards

        wait_until(lambda: check() or all(map(is_calm, self.trainers)), timeout=120)

    def suffer(self, fault, rng):
        if fault == "restore":
            (trainer := rng.choice(self.trainers)).wants_restore = True
            wait_until(lambda: not trainer.wants_restore or trainer.stop.is_set())
        elif fault == "signal":
            self.trainers[0].interrupt()
        else:
            rng.choice(self.places).suffer(fault, rng, lambda: not self.trainers[0].has_all_shards)


def make_sets(shards, players):
    def mixed(urls):
        vectors = [VectorTrainer(urls, any_env, mode) for mode in ("NextStep", "SameStep")]
        return [*vectors, EpisodeTrainer(urls, players, id="Dice")]

    def episodes(urls):
        return [EpisodeTrainer(urls, players)]

    def both(urls):
        return [VectorTrainer(urls, any_env), EpisodeTrainer(urls, 4, id="Dice")]

    def crowd(urls):
        return [EpisodeTrainer(urls, 1, id="Dice") for _ in range(CROWD)]

    isolated = "--isolation", "process", "--concurrency", 4, "--no-reuse"
    waiting = "tests.support.waiting"
    return [
        Set(shards, [ANY], 3, mixed),
        Set(shards, [f"{waiting}:AsyncDice"], 2, episodes),
        Set(shards, [f"{waiting}:SlowDice", "--concurrency", 64], 2, episodes),
        Set(
            shards,
            ["tests.support.envs:normalized_rewards"],
            2,
            lambda urls: [VectorTrainer(urls, normalized_rewards)],
        ),
        Set(shards, ["CartPole-v1", "--vectorized"], 2, lambda u: [VectorTrainer(u)]),
        Set(shards, [f"{STATEFUL}:Course"], 2, lambda urls: [VectorTrainer(urls, Course)]),
        Set(shards, [f"{STATEFUL}:Duel"], 2, lambda urls: [DuelTrainer(urls, 4)]),
        Set(shards, [ANY], 1, crowd),
        Set(shards, [TERMINAL], 2, lambda urls: [TerminalTrainer(urls, 4)]),
        Set(shards, [TERMINAL, "--sandbox-runtime", "gvisor"], 2, lambda u: [LiveTrainer(u, 1)]),
        Set(shards, [ANY], 2, lambda urls: [HttpTrainer(urls, 4, shards)]),
        Set(shards, [DICE_OR_GYMNASIUM, *isolated], 2, both),
        Set(shards, [DICE_OR_GYMNASIUM, *isolated], 1, both, is_spared=True),
    ]


def measure(spared):
    """The proxies' threads come and go, and glibc would keep what each of them had freed."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    own, found = psutil.Process(), Counter()
    # Of the shards' processes the largest counts, since a sum would only say how many are up.
    groups = {"trainers'": [own], "a shard's": own.children(recursive=True)}
    found["the spared worker's children"] = len(spared.children())
    for whose, processes in (groups | {"the spared worker's": [spared]}).items():
        for process in processes:
            with suppress(psutil.Error):
                mib, threads = process.memory_info().rss / 2**20, process.num_threads()
                held = {"MiB": mib, "threads": threads, "descriptors": process.num_fds()}
                found |= Counter({f"{whose} {name}": count for name, count in held.items()})
    return found


def soak(faults, seed, players=16, minutes=math.inf):
    deadline = time.monotonic() + 60 * minutes
    rng, kinds = random.Random(seed), [*FAULTS.elements()]
    done, samples, has_failed = Counter(), [], threading.Event()
    with (
        Shards() as shards,
        ThreadPoolExecutor(64) as threads,
    ):
        sets = make_sets(shards, players)
        main, *others = trainers = [trainer for each in sets for trainer in each.trainers]
        plans = {each: [] for each in sets}
        for fault in rng.sample((kinds * faults)[:faults], faults):
            able = [each for each in sets if fault in ("cut", "restore") or not each.is_spared]
            weights = [1 if each is sets[0] else 2 for each in able]
            plans[sets[0] if fault == "signal" else rng.choices(able, weights)[0]].append(fault)

        def check():
            assert not has_failed.is_set(), "something else has failed"

        def disturb(victim, own_rng):
            for fault in takewhile(lambda _: time.monotonic() < deadline, plans[victim]):
                victim.wait_until_calm(check)
                victim.suffer(fault, own_rng)
                done[fault] += 1
                if (count := done.total()) % 250 == 0:
                    print(count, "faults", flush=True)
                if count % 10 == 0:
                    samples.append(measure(spared))
            victim.wait_until_calm(check)

        def start(job, *arguments):
            future = threads.submit(job, *arguments)
            future.add_done_callback(lambda _: future.exception() and has_failed.set())
            return future

        def stop_when_done():
            wait(disturbing, return_when=FIRST_EXCEPTION)
            for trainer in trainers:
                trainer.stop.set()

        for place in (place for each in sets for place in each.places):
            place.server.ready()
        spared = sets[-1].places[0].server.worker
        training = [start(trainer.run) for trainer in others]
        disturbing = [start(disturb, each, random.Random(rng.random())) for each in sets]
        start(stop_when_done)
        before = signal.signal(signal.SIGUSR1, main.on_signal)
        try:
            main.run()
        except BaseException:
            has_failed.set()
            raise
        finally:
            errors = [error for future in training + disturbing if (error := future.exception())]
            signal.signal(signal.SIGUSR1, before)
        if errors:
            raise ExceptionGroup("the soak failed", errors)
        assert spared.is_running()
        for place in (place for each in sets for place in each.places):
            wait_until(lambda server=place.server: not server.metric("slots_used"), 70)
            place.proxy.close()
        stats = sum((trainer.stats for trainer in trainers), Counter())
    steps = sum(trainer.steps.total() for trainer in trainers)
    return {"faults": dict(done), "steps": steps, "stats": stats, "samples": samples}
