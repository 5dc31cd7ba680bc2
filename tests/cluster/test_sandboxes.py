"""Sandboxes in restricted pods, with an image from a registry that the test starts."""

import asyncio
import hashlib
import json
import subprocess

import pytest

import envshard
from tests.cluster import kube
from tests.cluster.kube import eventually, shard_set
from tests.sandbox.images import busybox_image, push, registry
from tests.support.certificates import issue
from tests.support.shards import free_port, until

NAME, EPISODES, KILLS = "tasks", 64, 10
HERE = "192.168.77.2"  # Where hack/cluster's pods reach this process.
TESTS = {
    "test.sh": "echo $((0x$(cat log folder/* | md5sum | cut -c-8))) >/logs/verifier/reward.txt"
}


@pytest.fixture(scope="module")
def image(namespace, tmp_path_factory):
    """An image in the registry, and a template that trusts the registry."""
    folder = tmp_path_factory.mktemp("registry")
    ca, port = issue(folder, f"IP:{HERE}"), free_port()
    files = {"certificate": str(folder / "tls.crt"), "key": str(folder / "tls.key")}
    namespace.kubectl("create", "configmap", "registry", f"--from-file={ca}")
    container = {
        "name": "envpod",
        "env": [{"name": "SSL_CERT_DIR", "value": "/etc/registry"}],
        "volumeMounts": [{"name": "ca", "mountPath": "/etc/registry"}],
    }
    volume = {"name": "ca", "configMap": {"name": "registry"}}
    with registry(folder, port, http={"addr": f":{port}", "tls": files}):
        push(busybox_image(folder / "image", WorkingDir="/app"), name := f"{HERE}:{port}/task")
        yield name, {"spec": {"containers": [container], "volumes": [volume]}}


def command(number, turn):
    """Its output differs each time, so no replay could stand in for the files."""
    return f"echo {number}.{turn} >>log; mkdir -p folder; cp log folder/{turn % 3}; echo $RANDOM"


def undisturbed(number, folder):
    """The reward, from the same commands in a plain shell."""
    folder.mkdir()
    for turn in range(KILLS):
        subprocess.run(command(number, turn), shell=True, cwd=folder, capture_output=True)
    files = folder / "log", *sorted(folder.glob("folder/*"))
    return int(hashlib.md5(b"".join(each.read_bytes() for each in files)).hexdigest()[:8], 16)


def test_episodes_go_through_killed_pods_and_a_drain(namespace, image, tmp_path):
    remote, template = image
    env = {"id": "envshard.sandbox:Terminal"}
    sandbox = {"enabled": True, "images": [remote]}
    kube.helm("upgrade")
    namespace.apply(shard_set(NAME, 2, env, sandbox=sandbox, podTemplate=template))
    namespace.wait("jsonpath={.status.conditions[2].reason}=SandboxNotAllowed", f"ess/{NAME}")
    kube.allow_sandboxes()

    def kill(pod):
        namespace.crash(pod)
        namespace.kubectl("delete", f"pod/{pod}", "--wait=false")  # Or it would back off.

    def drain(pod):
        namespace.kubectl("delete", f"pod/{pod}")

    async def play():
        async with envshard.aio.connect(namespace.target(NAME), min_shards=2) as pool:
            options = {"task": json.dumps({"image": remote, "tests": TESTS})}
            episodes = await asyncio.gather(
                *(pool.episode(options=options) for _ in range(EPISODES))
            )
            for turn in range(KILLS + 1):
                while not (
                    busy := [each for each in pool.shards if each.used and not each.draining]
                ):
                    await asyncio.sleep(0.1)
                victim = max(busy, key=lambda each: each.used).name
                calls = [
                    each.call(*(("bash", command(at, turn)) if turn < KILLS else ("get_reward",)))
                    for at, each in enumerate(episodes)
                ]
                fault = asyncio.to_thread(kill if turn < KILLS else drain, victim)
                deaths = pool.stats.recreated_workers
                _, *results = await asyncio.gather(fault, *calls)
                if turn < KILLS:  # Or the next victim could be this one again.
                    await until(lambda seen=deaths: pool.stats.recreated_workers > seen)
            return results, pool.stats

    namespace.ready(NAME)
    rewards, stats = asyncio.run(play())
    assert stats.lost == 0 and stats.recreated_workers >= KILLS and stats.moved
    assert rewards == [undisturbed(number, tmp_path / str(number)) for number in range(EPISODES)]
    assert len(set(rewards)) == EPISODES
    namespace.kubectl("delete", f"ess/{NAME}")
    eventually("its pods to leave", lambda: not namespace.pods(NAME))
