"""A client and a shard of different protocols refuse each other, and say what to do."""

import re
import subprocess
import sys

import pytest

import envshard
from envshard.formats import RELEASE
from tests.support.shards import ENVIRON, release_0_4

pytestmark = pytest.mark.slow
WAY_OUT = r".*; install the shard's release beside the trainer, or restart the shards"
# A client that took the refusal for an outage would wait this long, and fail by the tests' limit.
FOR_EVER = 10_000


@pytest.fixture(scope="module")
def earlier(tmp_path_factory):
    return release_0_4(tmp_path_factory.mktemp("earlier"))


def test_todays_client_refuses_an_earlier_shard(shards, earlier):
    shard = shards.start("CartPole-v1", release=(sys.executable, earlier))
    both = rf"client is EnvShard {RELEASE} .* shard is EnvShard 0\.4\.0"
    with pytest.raises(envshard.ProtocolError, match=both + WAY_OUT):
        envshard.connect(shard.url, timeout=FOR_EVER)


def test_todays_shard_refuses_an_earlier_client(shards, earlier):
    shard = shards.start("CartPole-v1").ready()
    shard.kill_worker()  # So that its /healthz has a death, which that client must read too.
    code = f"import envshard; envshard.connect({shard.url!r}, timeout={FOR_EVER})"
    environ = ENVIRON | {"PYTHONPATH": str(earlier)}
    ran = subprocess.run(
        [sys.executable, "-c", code], cwd=earlier, env=environ, capture_output=True, text=True
    )
    both = rf"ProtocolError: .*client is EnvShard 0\.4\.0 or earlier .* shard is EnvShard {RELEASE}"
    assert re.search(both + WAY_OUT, ran.stderr)
