"""An OpenEnv env of the stored checkpoints. Never edit it: they hold its fingerprint."""

from openenv.core.env_server import Action, Environment, Observation, State


class Add(Action):
    number: int


class Sum(Observation):
    total: int


class Adding(Environment[Add, Sum, State]):
    def reset(self, seed=None, episode_id=None):
        self.total = 0
        return Sum(total=0)

    def step(self, action, timeout_s=None, **kwargs):
        self.total += action.number
        return Sum(total=self.total, reward=1, done=self.total > 9)

    @property
    def state(self):
        return State(episode_id="only", step_count=0)
