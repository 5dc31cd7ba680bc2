"""The settings of `spec.env` that say how an env is run and saved."""

import subprocess

import pytest

import envshard
from tests.cluster.kube import ROOT, eventually, shard_set
from tests.cluster.test_status import assert_degraded

PPO = ROOT / ".venv-trainers/bin/python", ROOT / "examples/ppo.py"


def test_vectorized_and_concurrency_reach_the_shards(namespace):
    settings = {"native": {"vectorized": True}, "threaded": {"concurrency": 8}}
    namespace.apply(*(shard_set(n, 1, {"id": "CartPole-v1", **s}) for n, s in settings.items()))
    namespace.ready(*settings)
    for name in settings:
        with envshard.connect(namespace.target(name)) as pool:
            envs, info = pool.vector(16), pool.env_info
            envs.reset(seed=0)
            assert envs.step(envs.action_space.sample())[1].tolist() == [1] * 16
            assert (bool(info.native_autoreset_mode), info.concurrency) == (
                (True, 1) if name == "native" else (False, 8)
            )
    namespace.kubectl("delete", "ess", *settings)


def test_a_named_key_outlives_the_set_and_so_do_its_checkpoints(namespace):
    env = {"id": "CartPole-v1", "snapshots": "EveryStep"}
    manifest = shard_set("keyed", 1, env, snapshotKeySecret="lasting")
    namespace.apply(manifest)
    assert_degraded(namespace, "keyed", "SnapshotKeyMissing", "lasting")
    namespace.kubectl("create", "secret", "generic", "lasting", "--from-literal=key=k3y")
    namespace.ready("keyed")
    with envshard.connect(namespace.target("keyed")) as pool, pool.env() as env:
        env.reset()
        data, expected = env.save(), env.step(1)[0].tolist()
    namespace.kubectl("delete", "ess/keyed", "--cascade=foreground")
    namespace.apply(manifest)
    namespace.ready("keyed")
    with envshard.connect(namespace.target("keyed")) as pool:
        assert pool.restore(data).step(1)[0].tolist() == expected
    namespace.kubectl("delete", "ess/keyed")


def test_a_set_that_is_made_again_has_the_key_that_it_had(namespace):
    def key(name):
        namespace.apply(shard_set(name, 1, {"id": "CartPole-v1"}))
        namespace.ready(name)
        found = namespace.get(f"secret/{name}-snapshot-key")["data"]["key"]
        namespace.kubectl("delete", f"ess/{name}", "--cascade=foreground")
        return found

    assert key("again") == key("again") != key("other")


@pytest.mark.timeout(600)
def test_ppo_is_killed_and_resumed_on_new_pods_and_ends_with_the_same_weights(namespace, tmp_path):
    namespace.apply(shard_set("ppo", 2, {"id": "CartPole-v1"}))
    namespace.ready("ppo")
    assert namespace.get("secret/ppo-snapshot-key")["data"]["key"]
    command, output = [*PPO, namespace.target("ppo")], {"stdout": subprocess.PIPE, "text": True}
    with (
        subprocess.Popen(PPO, cwd=tmp_path, **output) as unbroken,
        subprocess.Popen(command, cwd=tmp_path, **output) as preempted,
    ):
        assert preempted.stdout.readline().startswith("update 1 ")
        preempted.terminate()
        assert "go on with --resume" in preempted.communicate()[0]
        before = set(namespace.pods("ppo"))
        namespace.kubectl("delete", "pods", *before)
        eventually("new pods", lambda: len(set(namespace.pods("ppo")) - before) == 2)
        namespace.wait("condition=Ready", "pods", "-l", "envshard.dev/set=ppo")
        resumed = subprocess.run([*command, "--resume"], cwd=tmp_path, check=True, **output)
        last = unbroken.communicate()[0].splitlines()[-1]
    assert last.startswith("weights") and resumed.stdout.splitlines()[-1] == last
    namespace.kubectl("delete", "ess/ppo")
