import pytest
import torch

import envshard
from tests.support.envs import ANY

torch.set_num_threads(1)


@pytest.fixture(scope="module")
def pool():
    with envshard.local(ANY, shards=2) as opened:
        yield opened
