import pytest

import envshard
from tests.support.envs import ANY


@pytest.fixture(scope="session")
def pool():
    with envshard.local(ANY, shards=3) as opened:
        yield opened
