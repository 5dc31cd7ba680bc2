"""Plays 64 games of CartPole through the gateway at URL, and compares each step with Gymnasium's.

The first line of input starts them. The second is a shard's address: they go on once it is dead.
"""

import json
import os
import socket
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from urllib.request import Request, urlopen

import gymnasium
import numpy as np

GAMES, LENGTH = 64, 30


def post(path, **body):
    headers = {
        "Authorization": f"Bearer {os.environ['ENVSHARD_TOKEN']}",
        "Content-Type": "application/json",
    }
    with urlopen(
        Request(sys.argv[1] + path, json.dumps(body).encode(), headers), None, 150
    ) as reply:
        return json.load(reply)


class Game:
    def __init__(self, seed):
        self.local = gymnasium.make("CartPole-v1", max_episode_steps=LENGTH)
        self.obs, _ = self.local.reset(seed=seed)
        self.done = False
        start = post("/v1/episodes", seed=seed)
        assert np.array_equal(np.float32(start["observation"]), self.obs)
        self.id = start["id"]

    def play(self, steps):
        for _ in range(steps):
            action = int(self.obs[2] + self.obs[3] > 0)  # Keeps the pole up.
            got = post(f"/v1/episodes/{self.id}/step", action=action)
            self.obs, *wanted, _ = self.local.step(action)
            assert np.array_equal(np.float32(got["observation"]), self.obs)
            assert [got["reward"], got["terminated"], got["truncated"]] == wanted
            self.done = got["terminated"] or got["truncated"]
        return self.done


def answers(address):
    try:
        socket.create_connection((address, 8000), timeout=2).close()
    except OSError:
        return False
    return True


with ThreadPoolExecutor(GAMES) as threads:

    def play_half():
        finished = sum(threads.map(lambda game: game.play(LENGTH // 2), games))
        print(json.dumps({"finished": finished}))

    input()
    games = list(threads.map(Game, range(GAMES)))
    play_half()
    victim = input()
    while answers(victim):
        time.sleep(0.1)
    play_half()
