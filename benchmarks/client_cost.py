"""Prints the calling thread's CPU time for a step, in µs, for each case that it reads."""

import os
import sys
import time
from contextlib import ExitStack
from functools import cache
from typing import Any

import numpy as np

import envshard


@cache
def pool(shards: int) -> envshard.Pool:
    return stack.enter_context(envshard.local("envs:make", shards=shards, slots=4096))


@cache
def vector(shards: int, count: int, nested: bool) -> Any:
    envs = pool(shards).vector(count, kwargs={"nested": nested})
    envs.reset()
    return envs


def microseconds(shards: int, count: int, way: str) -> float:
    envs, actions, rows = (
        vector(shards, count, way == "dict"),
        np.zeros(count, int),
        np.arange(count),
    )
    steps = max(10, 6400 // count)
    began = time.thread_time()
    for _ in range(steps):
        if way == "send":
            envs.send(actions, env_id=rows)
            envs.recv()
        else:
            envs.step(actions)
    return (time.thread_time() - began) / steps * 1e6


if __name__ == "__main__":
    os.chdir(os.path.dirname(__file__))  # In the project's root, shards would import today's code.
    with ExitStack() as stack:
        for shards, count, way in map(str.split, sys.stdin):
            print(microseconds(int(shards), int(count), way), flush=True)
