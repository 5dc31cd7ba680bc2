"""Sandboxes in pods, with an image from a registry that the test starts."""

import asyncio
import http.server
import json
import os
import re
import subprocess
import threading
from glob import glob
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest

import envshard
from tests.cluster import kube
from tests.cluster.kube import eventually, shard_set
from tests.sandbox.images import busybox_image, push, registry
from tests.sandbox.test_harbor import HARBOR, write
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


def for_terminus():
    """This machine's bash and tmux, and a file that is not root's."""
    programs = ["/usr/bin/bash", "/usr/bin/tmux"]
    paths = programs + re.findall(
        r"\s(/\S+) \(", subprocess.check_output(["ldd", *programs], text=True)
    )
    paths += *glob("/usr/lib/locale/C.utf8/LC_CTYPE"), *glob("/lib/terminfo/[stx]/*")
    return {path[1:]: Path(path).read_bytes() for path in paths} | {"owned": {"uid": 33}}


@pytest.fixture(scope="module")
def image(namespace, tmp_path_factory):
    """An image in the registry, and a template that trusts the registry."""
    folder = tmp_path_factory.mktemp("registry")
    ca, port = issue(folder, f"IP:{HERE}"), free_port()
    files = {"certificate": str(folder / "tls.crt"), "key": str(folder / "tls.key")}
    for each in (namespace, OWN.create("baseline")):
        each.kubectl("create", "configmap", "registry", f"--from-file={ca}")
    container = {
        "name": "envpod",
        "env": [{"name": "SSL_CERT_DIR", "value": "/etc/registry"}],
        "volumeMounts": [{"name": "ca", "mountPath": "/etc/registry"}],
    }
    volume = {"name": "ca", "configMap": {"name": "registry"}}
    with registry(folder, port, http={"addr": f":{port}", "tls": files}):
        built = busybox_image(folder / "image", for_terminus(), WorkingDir="/app")
        push(built, name := f"{HERE}:{port}/task")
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


# The shell draws a secret, so that only its own memory can give the reward.
TURNS = "x=$RANDOM$RANDOM; echo $x >first; n=$(stat -c %u /owned)", "n=$((n * 3))", "n=$((n + 1))"
TURNS += ("echo $x >last; echo $n >answer",)
TEST = """#!/bin/sh
for _ in $(seq 300); do [ -s answer ] || sleep 0.1; done
cmp first last && cp answer /logs/verifier/reward.txt
"""


def play_terminus(target, task, before_turn):
    """Returns the trial's rewards. The model has `TURNS` for its script."""

    class Model(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            asked = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            before_turn(turn := len(asked["messages"]) // 2)
            keys = [{"keystrokes": f"{each}\n", "duration": 0.1} for each in TURNS[turn : turn + 1]]
            said = {"analysis": "", "plan": "", "commands": keys, "task_complete": not keys}
            message = {"role": "assistant", "content": json.dumps(said)}
            self.send_response(200)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps({"choices": [{"message": message}]}).encode())

    with http.server.HTTPServer(("127.0.0.1", 0), Model) as model, TemporaryDirectory() as jobs:
        threading.Thread(target=model.serve_forever, daemon=True).start()
        variables = os.environ | {"ENVSHARD_TARGET": target, "HARBOR_TELEMETRY": "0"}
        variables |= {"LITELLM_LOCAL_MODEL_COST_MAP": "True", "OPENAI_API_KEY": "none"}
        agent = "-a", "terminus-2", "-m", "openai/gpt-4o", "--ak", "record_terminal_session=false"
        agent += "--ak", f"api_base=http://127.0.0.1:{model.server_port}"
        backend = "-e", "envshard.adapters.harbor:ShardEnvironment"
        subprocess.run([HARBOR, "run", "-p", task, *agent, *backend, "-o", jobs], env=variables)
        model.shutdown()
        (result,) = (json.loads(each.read_text()) for each in Path(jobs).glob("*/*/result.json"))
    assert result["exception_info"] is None
    return result["verifier_result"]["rewards"]


def test_terminus_plays_on_gvisor_through_killed_restricted_pods(namespace, image, tmp_path):
    remote, template = image
    settings = f'[environment]\ndocker_image = "{remote}"\nnetwork_mode = "no-network"\n'
    write(tmp_path, {"task.toml": settings, "instruction.md": "Count.", "tests/test.sh": TEST})
    (tmp_path / "environment").mkdir()
    sandbox = {"enabled": True, "images": [remote], "runtime": "GVisor"}
    kube.allow_sandboxes()
    env = "envshard.sandbox:Terminal"
    namespace.apply(shard_set("live", 2, env, sandbox=sandbox, podTemplate=template))
    namespace.ready("live")
    killed = []

    def kill_the_busy_pod(turn):
        if 0 < turn < len(TURNS):
            namespace.wait("condition=Ready", "pods", *(pods := eventually("two pods", others)))
            (busy,) = (pod for pod in pods if namespace.metric(pod, "slots_used"))
            namespace.crash(busy)
            namespace.kubectl("delete", f"pod/{busy}", "--wait=false")
            killed.append(busy)

    def others():
        return len(pods := {*namespace.pods("live")} - {*killed}) == 2 and pods

    for fault in (lambda turn: None, kill_the_busy_pod):
        assert play_terminus(namespace.target("live"), tmp_path, fault) == {"reward": 100}
    assert len(killed) == 3
    namespace.kubectl("delete", "ess/live")
