"""More shards, more envs, uneven steps and a slower link."""

import time
from contextlib import ExitStack, closing
from functools import partial

import numpy as np

import envshard
from benchmarks.measure import (
    compare,
    interleave,
    python,
    race,
    rate,
    row,
    running,
    serving,
    stepper,
)


def _client_microseconds(envs: envshard.RemoteVectorEnv) -> float:
    """The calling thread's own CPU time, in the kernel too."""
    actions, steps = np.zeros(envs.num_envs, int), max(10, 6400 // envs.num_envs)
    envs.reset()
    began = time.thread_time()
    for _ in range(steps):
        envs.step(actions)
    return (time.thread_time() - began) / steps * 1e6


def shards() -> None:
    with serving(64) as urls:
        for count, target in ((8, "95%"), (64, "85%")):
            with envshard.connect(urls[:count], min_shards=count) as pool:
                (rates,) = race({"": stepper(pool.vector(count, kwargs={"low": 0.02}))}).values()
            shares = [each / (50 * count) for each in rates]
            row(
                f"20 ms steps, one env on each of {count} shards",
                "share of the ideal",
                shares,
                "{:.1%}",
                target,
            )
        for count, n in ((1, 64), (8, 64), (64, 64), (8, 640), (8, 6400)):
            with envshard.connect(urls[:count], min_shards=count) as pool:
                (costs,) = interleave({"": partial(_client_microseconds, pool.vector(n))}).values()
            row(
                f"{n:,} idle envs on {count} shard{'s' * (count > 1)}",
                "client's CPU time for a step",
                costs,
                "{:,.0f} µs",
            )


def uneven() -> None:
    with envshard.local(
        "benchmarks.envs:make", shards=4, kwargs={"low": 0.001, "high": 0.02}
    ) as pool:
        envs, actions = pool.vector(4), np.zeros(4, int)

        def first_come() -> float:
            envs.send(actions)
            found = rate(lambda: envs.send(actions[:1], envs.recv(1)[4]["env_id"]))
            envs.recv()
            return found

        rates = race({"recv(1)": first_come, "lockstep `step`": stepper(envs)})
    compare("4 envs of 1 to 20 ms on 4 shards, `recv(1)`", rates, {"lockstep `step`": "1.4x"})


def delay() -> None:
    with envshard.local("CartPole-v1", shards=2) as pool, ExitStack() as stack:
        ports = [shard.url.rpartition(":")[2] for shard in pool.shards]
        relays = [stack.enter_context(running(*python("benchmarks.delay", port))) for port in ports]
        urls = [f"http://127.0.0.1:{int(relay.stdout.readline())}" for relay in relays]
        far = stack.enter_context(
            envshard.connect(urls, token=pool._session.driver._source.token, min_shards=2)
        )
        for count in (64, 640):
            with closing(far.vector(count)) as slow, closing(pool.vector(count)) as near:
                rates = race({"delayed": stepper(slow), "no delay": stepper(near)})
            compare(f"CartPole, {count} envs, 2 ms added to a round trip", rates, {})


SECTIONS = uneven, delay, shards
