"""Walk right to the end of a corridor."""

import gymnasium


class Corridor(gymnasium.Env):
    def __init__(self, length=5):
        self.length = length
        self.observation_space = gymnasium.spaces.Discrete(length + 1)
        self.action_space = gymnasium.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position = 0
        return self.position, {}

    def step(self, action):
        self.position = max(0, self.position + (1 if action else -1))
        arrived = self.position == self.length
        return self.position, float(arrived), arrived, False, {}
