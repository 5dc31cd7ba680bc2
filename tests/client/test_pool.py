import os
import subprocess
import sys

import gymnasium
import psutil
import pytest

import envshard
from envshard.targets.parsing import parse_target
from tests.support.envs import ANY, Gate, Puppet
from tests.support.shards import ENVIRON, free_port, is_gone, local_shard, wait_until

PUPPET = "tests.support.envs:Puppet"


def test_import_loads_no_server_and_no_trainer():
    code = "import sys, envshard, envshard.rollout; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"fastapi", "kopf", "kubernetes", "torch", "envpod"} & set(loaded)


@pytest.mark.parametrize(
    "target",
    ["", "localhost:8000", "k8s://cartpole", "k8s://a/b/c", "k8s://a/../b", "dns://host", "ftp://x",
     "http://x:port", "http://u:secret@x", "http://x,k8s://a/b", "http://[::1", "http://a b", []],
)  # fmt: skip
def test_a_bad_target_is_refused_at_once(target):
    with pytest.raises(ValueError, match="target") as caught:
        parse_target(target)
    assert "secret" not in str(caught.value)


def test_a_shard_that_is_not_there_is_named():
    port = free_port()
    with pytest.raises(envshard.Unavailable, match=f"0 of 1 .*127.0.0.1:{port}.*refused"):
        envshard.connect(f"http://127.0.0.1:{port}", timeout=1)


def test_urls_dns_kwargs_and_capacity(shards, monkeypatch):
    flags = "--slots", 4, "--client-kwargs", "length"
    servers = [shards.start(PUPPET, *flags, token="t") for _ in range(2)]
    monkeypatch.setenv("ENVSHARD_TOKEN", "t")
    with envshard.connect(", ".join(each.url for each in servers), min_shards=2) as pool:
        with pytest.raises(ValueError, match=r"\['journal'\].*clientKwargs"):
            pool.vector(1, kwargs={"journal": "x"})
        envs = pool.vector(3, kwargs=[{"length": 1}, None, {"length": 3}])
        assert envs.get_attr("length") == (1, None, 3)
        with envshard.connect([each.url for each in servers], timeout=2) as other:
            with pytest.raises(envshard.CapacityError, match="6 slots wanted, 5 free on 2 shards"):
                other.vector(6)
            assert sorted(shard.used for shard in other.shards) == [1, 2]
            del envs  # Dropped unclosed.
            wait_until(lambda: not any(shard.used for shard in other.shards))
            assert other.vector(8).num_envs == 8
    wait_until(lambda: servers[0].metric("slots_used") == 0)
    with envshard.connect(f"dns://127.0.0.1:{servers[0].port}") as pool:
        assert [shard.url for shard in pool.shards] == [servers[0].url]
    with pytest.raises(envshard.EnvShardError, match="closed"):
        pool.vector(1)


@pytest.mark.parametrize(
    ("env", "cause"), [("CartPol-v1", "Did you mean"), ("no_such_module:make", "no_such_module")]
)
def test_the_cause_of_a_bad_env_reaches_the_caller(env, cause):
    with pytest.raises(envshard.EnvError, match=cause):
        envshard.local(env, shards=1)


def test_local_takes_a_lambda_or_an_id_registered_here(tmp_path, monkeypatch):
    journal = tmp_path / "journal"
    with envshard.local(
        lambda length: Puppet(length, journal), shards=1, kwargs={"length": 5}
    ) as pool:
        env = pool.env()
        assert env.get_wrapper_attr("length") == 5
        supervisor = local_shard(pool)
    assert is_gone(supervisor)
    assert journal.read_text().split() == ["closed", "closed"]  # With the one made at the start.
    spec = gymnasium.envs.registration.EnvSpec("Mine-v0", PUPPET, kwargs={"length": 7})
    monkeypatch.setitem(gymnasium.registry, "Mine-v0", spec)
    with envshard.local("Mine-v0", shards=1) as pool:
        assert pool.vector(1).get_attr("length") == (7,)


TRAINER = f"""
import os, sys, envshard
pool = envshard.local("{ANY}", shards=1)
env = pool.env(kwargs={{"id": "Puppet"}})
env.reset()
if not os.fork():
    sys.exit()
os.wait()
assert env.step(("spawn",))[0] == 1 and pool.stats == envshard.Stats()
if not os.fork():
    sys.stdin.read()  # A data loader that outlives the trainer.
    os._exit(0)
print("ready", flush=True)
env.step(("hang",))
"""


def test_forks_leave_local_shards_alone_and_a_killed_parent_takes_them_along():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", TRAINER], env=ENVIRON, **pipes) as trainer:
        assert trainer.stdout.readline() == b"ready\n"
        family = psutil.Process(trainer.pid).children(recursive=True)
        ours = [each for each in family if TRAINER not in each.cmdline()]
        assert len(ours) == 5  # A supervisor, a worker, its guard, and the env's two children.
        trainer.kill()
        wait_until(lambda: all(map(is_gone, ours)))


def test_probes_answer_while_the_env_is_being_made(shards):
    gate = Gate()
    shard = shards.start("tests.support.envs:gated", "--kwargs", f'{{"port": {gate.action[1]}}}')
    gate.wait_for(1)
    assert '"serving":false' in shard.get("/healthz")
    with pytest.raises(OSError, match="503"):
        shard.get("/readyz")
    gate.release()
    assert shard.ready().metric("slots") == 1024


def test_the_envs_of_a_shard_for_each_cpu_may_use_every_cpu():
    class Looks(gymnasium.Env):
        def reset(self, **_):
            return sorted(os.sched_getaffinity(0)), {}

        def __len__(self):
            raise AssertionError("nothing may ask whether an env is true")

    with envshard.local(Looks) as pool:
        seen, _ = pool.vector(len(pool.shards)).reset()
    assert list(seen) == [sorted(os.sched_getaffinity(0))] * len(os.sched_getaffinity(0))
