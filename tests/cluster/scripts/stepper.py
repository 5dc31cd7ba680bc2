"""For each line of input, steps 64 envs on TARGET for 3 s and prints env steps a second."""

import sys
import time

import envshard

with envshard.connect(sys.argv[1], min_shards=int(sys.argv[2])) as pool:
    envs = pool.vector(64)
    envs.reset(seed=0)
    actions = [envs.action_space.sample() for _ in range(100)]
    while sys.stdin.readline():
        start, steps = time.monotonic(), 0
        while time.monotonic() - start < 3:
            for batch in actions:
                envs.step(batch)
            steps += len(actions) * envs.num_envs
        print(steps / (time.monotonic() - start))
