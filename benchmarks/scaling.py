"""More shards, more envs, uneven steps and a slower link."""

import sys
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path

import numpy as np

import envshard
from benchmarks.measure import (
    compare,
    python,
    race,
    rate,
    row,
    running,
    serving,
    stepper,
)


def shards() -> None:
    with serving(64) as urls:
        for count, target in ((8, "95%"), (64, "80%")):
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


def cpu() -> None:
    """The client's own time."""
    script = Path(__file__).with_name("client_cost.py")
    with running(sys.executable, script, ends_with_input=True) as client:

        def ask(*case: object) -> float:
            print(*case, file=client.stdin, flush=True)
            return float(client.stdout.readline())

        sizes = (1, 64), (8, 64), (8, 640), (8, 6400)
        cases = {(*size, "plain"): 0 for size in sizes}
        cases |= {(*size, way): 0 for size in sizes[1:3] for way in ("send", "dict")}
        costs = race({case: partial(ask, *case) for case in cases})

    for unit, low, high, span in (
        ("env", (8, 640), (8, 6400), 5760),
        ("shard", (1, 64), (8, 64), 7),
    ):
        slope = (np.array(costs[*high, "plain"]) - costs[*low, "plain"]) / span
        row("idle envs", f"client's CPU time for a step, for each {unit}", slope, "{:.3g} µs")
    for size in sizes[1:3]:
        for way, name in (("send", "by `send(env_id=...)` and `recv`"), ("dict", "with a Dict")):
            ratios = np.divide(costs[*size, way], costs[*size, "plain"])
            work = f"{size[1]} idle envs on 8 shards"
            row(
                work, f"client's CPU time {name}, against plain", ratios, "{:.2f}x", "at most 1.25x"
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
            envshard.connect(urls, token=pool._session.driver.source.token, min_shards=2)
        )
        for count in (64, 640):
            with closing(far.vector(count)) as slow, closing(pool.vector(count)) as near:
                rates = race({"delayed": stepper(slow), "no delay": stepper(near)})
            compare(f"CartPole, {count} envs, 2 ms added to a round trip", rates, {})


SECTIONS = uneven, delay, shards, cpu
