"""64 players of CartPole at the gateway HOST, who compare with Gymnasium.

They retry a broken connection only with a second argument. For each line of input it waits until
each has finished another game, and reports any failures.
"""

import http.client
import json
import os
import sys
import threading
import time
import uuid

import gymnasium
import numpy as np

PLAYERS, LENGTH = 64, 10
HEADERS = {
    "Authorization": f"Bearer {os.environ['ENVSHARD_TOKEN']}",
    "Content-Type": "application/json",
}
finished, failures = [0] * PLAYERS, []


def play(player):
    connection = http.client.HTTPConnection(sys.argv[1], 8000, timeout=10 if sys.argv[2:] else 100)
    local = gymnasium.make("CartPole-v1", max_episode_steps=LENGTH)

    def post(path, **body):
        headers = HEADERS | {"Idempotency-Key": str(uuid.uuid4())}
        while True:
            try:
                connection.request("POST", path, json.dumps(body), headers)
                reply = json.load(response := connection.getresponse())
                break
            except (OSError, http.client.HTTPException):
                if not sys.argv[2:]:
                    raise
                connection.close()
                time.sleep(0.5)
        if player % 2:  # The others keep their connection for as long as they may.
            connection.close()
        assert response.status < 300, (response.status, reply)
        return reply

    while True:
        seed = player + PLAYERS * finished[player]
        obs, _ = local.reset(seed=seed)
        path = f"/v1/episodes/{post('/v1/episodes', seed=seed)['id']}/step"
        for _ in range(LENGTH):
            time.sleep(0.4 + player / 200)  # A model, generating.
            action = int(obs[2] + obs[3] > 0)  # Keeps the pole up.
            got = post(path, action=action)
            obs, *wanted, _ = local.step(action)
            assert np.array_equal(np.float32(got["observation"]), obs)
            assert [got["reward"], got["terminated"], got["truncated"]] == wanted
        finished[player] += 1


threading.excepthook = lambda failure: failures.append(repr(failure.exc_value))
for number in range(PLAYERS):
    threading.Thread(target=play, args=(number,), daemon=True).start()
while sys.stdin.readline():
    before = finished.copy()
    while not (failures or all(now > then for now, then in zip(finished, before, strict=True))):
        time.sleep(0.1)
    print(json.dumps(failures))
