"""Envs that draw from torch's global generator."""

import pytest
import torch

import envshard
from tests.support.shards import kill_worker, local_shard, wait_until


class Noisy:
    def __init__(self):
        self.model = torch.nn.Linear(2, 2)

    def bias(self):
        return self.model.bias[0].item()

    def reset(self, seed=None):
        if seed is not None:
            torch.manual_seed(seed)
        return 0, {}

    def step(self, action):
        return torch.rand(()).item() if action else 0, 0.0, False, False, {}


def test_threads_that_share_it_get_one_warning_that_names_isolation(recwarn):
    with envshard.local(Noisy, shards=2, concurrency=2) as pool:
        envs = pool.vector(4)
        envs.reset(), envs.step([0] * 4), envs.step([0] * 4)
        assert not recwarn.list
        wait_until(lambda: envs.step([1] * 4) and recwarn.list)
    (warning,) = recwarn.list
    assert 'isolation="process"' in str(warning.message)


@pytest.mark.parametrize("snapshots", ["never", "step"])
@pytest.mark.parametrize("isolation", ["none", "process"])
def test_each_draws_what_it_would_alone_through_a_kill(snapshots, isolation):
    expected = []
    for seed in range(2):
        torch.manual_seed(seed)
        expected.append([torch.rand(()).item() for _ in range(5)])
    with envshard.local(Noisy, shards=1, isolation=isolation, snapshots=snapshots) as pool:
        envs = pool.vector(2)
        envs.reset(seed=0)
        for turn, draws in enumerate(zip(*expected, strict=True)):
            if turn == 4:
                kill_worker(local_shard(pool))
            assert envs.step([1, 1])[0] == draws
            envs.reset()


def test_a_model_made_in_the_constructor_follows_the_trainers_seed():
    def weights(seed):
        torch.manual_seed(seed)
        with envshard.local(Noisy, shards=1) as pool:
            return pool.vector(2).call("bias")

    first = weights(1)
    assert first == weights(1) and len({*first, *weights(2)}) == 4
