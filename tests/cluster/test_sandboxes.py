"""Sandboxes in baseline pods, with an image from a registry that the test starts."""

import asyncio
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
OWN = kube.Namespace("envshard-sandboxes")
SUM = "{ wget -qO- 127.0.0.1/page; cat log folder/*; stat -c %u folder/*; } | md5sum | cut -c-8"
TASK = {
    "tests": {"test.sh": f"echo $((0x$({SUM}))) >/logs/verifier/reward.txt"},
    "keep_processes": True,
}


@pytest.fixture(scope="module")
def image(namespace, tmp_path_factory):
    """An image in the registry, and a template that trusts the registry."""
    folder = tmp_path_factory.mktemp("registry")
    ca, port = issue(folder, f"IP:{HERE}"), free_port()
    files = {"certificate": str(folder / "tls.crt"), "key": str(folder / "tls.key")}
    OWN.create("baseline").kubectl("create", "configmap", "registry", f"--from-file={ca}")
    container = {
        "name": "envpod",
        "env": [{"name": "SSL_CERT_DIR", "value": "/etc/registry"}],
        "volumeMounts": [{"name": "ca", "mountPath": "/etc/registry"}],
    }
    volume = {"name": "ca", "configMap": {"name": "registry"}}
    with registry(folder, port, http={"addr": f":{port}", "tls": files}):
        push(busybox_image(folder / "image", WorkingDir="/app"), name := f"{HERE}:{port}/task")
        yield name, {"spec": {"containers": [container], "volumes": [volume]}}
    OWN.remove()


def command(number, turn):
    """Most print something else each time, so no replay could stand in for the files."""
    if turn == 1:
        return f"echo {number} >page; httpd -u web -h /app"
    if turn % 4 == 3:
        return "wget -qO- 127.0.0.1/page | tee -a log"
    copy = f"mkdir -p folder; cp log folder/{turn % 3}; chown {1000 + turn} folder/{turn % 3}"
    return f"echo {number}.{turn} >>log; {copy}; echo $RANDOM"


def undisturbed(number, folder):
    """The reward, from the same commands in a plain shell, which reads the page as a file."""
    folder.mkdir()
    script = "\n".join([*(command(number, turn) for turn in range(KILLS)), SUM])
    script = script.replace("wget -qO- 127.0.0.1/", "cat ").replace("httpd", "true")
    return int(subprocess.check_output(["bash", "-c", script], cwd=folder).split()[-1], 16)


def test_episodes_go_through_killed_pods_and_a_drain(namespace, image, tmp_path):
    remote, template = image
    env = {"id": "envshard.sandbox:Terminal"}
    sandbox = {"enabled": True, "images": [remote]}
    kube.helm("upgrade")
    namespace.apply(shard_set(NAME, 2, env, sandbox=sandbox, podTemplate=template))
    namespace.wait("jsonpath={.status.conditions[2].reason}=SandboxNotAllowed", f"ess/{NAME}")
    kube.allow_sandboxes()
    namespace.wait("jsonpath={.status.conditions[2].reason}=PodsRefused", f"ess/{NAME}")
    assert "`baseline`" in namespace.get(f"ess/{NAME}")["status"]["conditions"][2]["message"]
    namespace.kubectl("delete", f"ess/{NAME}")
    (namespace := OWN).apply(shard_set(NAME, 2, env, sandbox=sandbox, podTemplate=template))

    def kill(pod):
        namespace.crash(pod)
        namespace.kubectl("delete", f"pod/{pod}", "--wait=false")  # Or it would back off.

    def drain(pod):
        namespace.kubectl("delete", f"pod/{pod}")

    async def play():
        async with envshard.aio.connect(namespace.target(NAME), min_shards=2) as pool:
            options = {"task": json.dumps(TASK | {"image": remote})}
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
    own = namespace.kubectl("exec", f"deployment/{NAME}", "--", "cat", "/proc/self/status")
    assert "Uid:\t10001" in own and "CapPrm:\t0000000000000000" in own
    rewards, stats = asyncio.run(play())
    assert stats.lost == 0 and stats.recreated_workers >= KILLS and stats.moved
    assert rewards == [undisturbed(number, tmp_path / str(number)) for number in range(EPISODES)]
    assert len(set(rewards)) == EPISODES
    namespace.kubectl("delete", f"ess/{NAME}")
    eventually("its pods to leave", lambda: not namespace.pods(NAME))
