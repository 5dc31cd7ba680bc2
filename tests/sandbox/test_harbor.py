"""Tasks through `envshard tasks` and the real `harbor run`, with buildah and a registry."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys

import pytest

import envshard.recording
from tests.sandbox.images import registry
from tests.sandbox.internet import HOSTS, internet
from tests.support.shards import ENVIRON, ROOT

PYTHON = "docker.io/library/python:3.11-slim"  # hack/cluster makes a stand-in under this name.
HARBOR, CERTIFICATES = ROOT / ".venv-harbor/bin/harbor", "/etc/ssl/certs/ca-certificates.crt"
MANUAL = ROOT / "docs/sandboxes.md"
ENVSHARD = sys.executable, "-c", "from envshard.cli.main import main; main()"
# It stands in for every image that `harbor init` names, and has what their tests would install.
BASE = f"""FROM {PYTHON}
RUN apt-get update -qq && apt-get install -y -qq --no-install-recommends curl sudo >/dev/null \\
 && pip install -q --cert {CERTIFICATES} pytest==8.4.1 pytest-json-ctrf==0.3.5
COPY ca.crt /ca.crt
ENV CURL_CA_BUNDLE=/ca.crt
RUN rm -r /etc/apt/sources.list.d /var/lib/apt/lists/* && cp /bin/true /uv \\
 && echo 'deb [trusted=yes] http://mirror.test/ ./' >/etc/apt/sources.list
"""
NAMES = "library/ubuntu:24.04", "library/python:3.12-slim", "astral-sh/uv:0.9.7"
TEST = "def test_it():\n    assert open('/app/answer').read() == '42\\n'\n"
SERVER = {
    "environment/Dockerfile": """FROM ubuntu:24.04
SHELL ["/bin/bash", "-c"]
RUN [[ a ]] && useradd -m ada && echo 'ada ALL=NOPASSWD: ALL' >/etc/sudoers.d/ada
USER ada
WORKDIR /home/ada
ENTRYPOINT ["bash", "-c", "(sleep 1; touch ready) & exec \\"$@\\"", "-"]
""",
    "task.toml": """[environment.healthcheck]
command = "test -e ready"
interval_sec = 0.5
retries = 60
[agent]
network_mode = "allowlist"
allowed_hosts = ["mirror.test"]
[verifier]
user = "root"
""",
    "instruction.md": "Install the greeter.",
    "solution/solve.sh": """#!/bin/bash
test -e ready && ! curl -f https://astral.sh/install.sh || exit
sudo apt-get update && sudo apt-get install -y greeter
""",
    "tests/test.sh": """#!/bin/bash
[[ $(curl -fs localhost:8080/who) = greeter && $(stat -c %U ready) = ada ]] &&
  [[ $(stat -c %U /proc/$(cat /run/greeter.pid)) = greeter ]]
echo $((! $?)) >/logs/verifier/reward.txt
""",
}
STORE = os.path.join(os.environ.get("CLUSTER_HOME", "/var/tmp/test-cluster"), "images")


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """Variables with which Docker Hub is a registry of ours, which is also ENVSHARD_REGISTRY."""
    folder = tmp_path_factory.mktemp("home")
    (config := folder / ".config/containers").mkdir(parents=True)
    store = f'[storage]\ndriver = "overlay"\ngraphroot = "{STORE}"\nrunroot = "{STORE}.run"\n'
    (config / "storage.conf").write_text(store)
    with registry(folder) as address, internet(folder) as (proxy, ca):
        entry = '[[registry]]\nprefix = "{}"\nlocation = "{}"\ninsecure = true\n'
        hubs = "".join(entry.format(each, address) for each in ("docker.io", "ghcr.io"))
        short = 'unqualified-search-registries = ["docker.io"]\n'
        (config / "registries.conf").write_text(short + hubs)
        variables = ENVIRON | {
            "HOME": str(folder),
            "CONTAINERS_STORAGE_CONF": str(config / "storage.conf"),
            "BUILDAH_ISOLATION": "chroot",
            "ENVSHARD_REGISTRY": f"{address}/team",
        }
        copy = f"docker://{address}/library/python:3.11-slim"
        run(variables, "buildah", "push", "-q", "--tls-verify=false", PYTHON, copy)
        (context := folder / "base").mkdir()
        shutil.copy(ca, context / "ca.crt")
        (context / "Dockerfile").write_text(BASE)
        trust = f"--volume={CERTIFICATES}:{CERTIFICATES}:ro"
        run(variables, "buildah", "build", "--layers", trust, "-t", "localhost/base", context)
        for name in NAMES:
            copy = f"docker://{address}/{name}"
            run(variables, "buildah", "push", "-q", "--tls-verify=false", "localhost/base", copy)
            subprocess.run(["buildah", "rmi", name], env=variables, capture_output=True)  # Stale.
        yield variables | {"OUR_PROXY": proxy}


def run(variables, *command, code=0):
    done = subprocess.run(
        command, env=variables, capture_output=True, text=True, cwd=variables["HOME"]
    )
    assert done.returncode == code, done.stdout + done.stderr
    return done.stdout


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


@pytest.fixture(scope="module")
def tasks(home, tmp_path_factory):
    """One of the examples, one with a server, and both templates with a test and a solution."""
    folder = tmp_path_factory.mktemp("tasks")
    shutil.copytree(ROOT / "examples/bugs/median", folder / "median")
    write(folder / "server", SERVER)
    for mode in ("separate", "shared"):
        run(home, HARBOR, "init", "--task", f"own/{mode}", "-o", folder, "--verifier-mode", mode)
        config = (folder / mode / "task.toml").read_text()
        own = {"tests/test_outputs.py": TEST, "solution/solve.sh": "#!/bin/bash\necho 42 >answer"}
        own["task.toml"] = config.replace("artifacts = []", 'artifacts = ["/app/answer"]')
        write(folder / mode, own)
    first, second = (run(home, *ENVSHARD, "tasks", "build", folder) for _ in range(2))
    assert "server: built 127.0.0.1" in first and first.replace("built", "has") == second
    return folder


@pytest.fixture(scope="module")
def target(home, module_shards):
    images = f"--sandbox-images=python,{home['ENVSHARD_REGISTRY']}/"
    flags = "envshard.sandbox:Terminal", images, f"--sandbox-hosts={','.join(HOSTS)}"
    behind = dict.fromkeys(["http_proxy", "https_proxy"], home["OUR_PROXY"])
    return module_shards.start(*flags, variables=home | behind).url


@pytest.fixture(scope="module")
def harbor(home, target, tmp_path_factory):
    def results(folder, agent, **more):
        jobs, backend = tmp_path_factory.mktemp("jobs"), "envshard.adapters.harbor:ShardEnvironment"
        variables = home | {"ENVSHARD_TARGET": target, "HARBOR_TELEMETRY": "0"} | more
        variables["LITELLM_LOCAL_MODEL_COST_MAP"] = "True"
        run(variables, HARBOR, "run", "-p", folder, "-a", agent, "-e", backend, "-o", jobs)
        return [json.loads(path.read_text()) for path in jobs.glob("*/*/result.json")]

    return results


@pytest.mark.parametrize(("agent", "reward"), [("oracle", 1), ("nop", 0)])
def test_harbor_scores_its_own_agents(harbor, tasks, tmp_path, agent, reward):
    trials = harbor(tasks, agent, ENVSHARD_RECORD=str(tmp_path))
    found = [(each["exception_info"], each["verifier_result"]) for each in trials]
    assert found == [(None, {"rewards": {"reward": reward}})] * 4
    scored = [each for each in envshard.recording.open(tmp_path) if each.ending == "terminated"]
    expected = [(name, reward) for name in ("median", "separate", "server", "shared")]
    assert sorted((each.task, each.total_reward) for each in scored) == expected


def test_check_finds_them_sound(home, tasks, target):
    found = json.loads(run(home, *ENVSHARD, "tasks", "check", tasks, "--json", "--target", target))
    scores = {
        each["name"]: (each["solution"]["reward"], each["nothing"]["reward"]) for each in found
    }
    assert scores == dict.fromkeys(["median", "separate", "server", "shared"], (1, 0))


def test_check_lists_the_others_with_what_their_solutions_and_tests_printed(home, tmp_path):
    for name in ("good", "easy", "gpu", "unsolved", "wrong"):
        shutil.copytree(ROOT / "examples/bugs/median", tmp_path / name)
    easy = "echo all is well; echo 1 >/logs/verifier/reward.txt"
    write(tmp_path, {"easy/tests/test.sh": easy, "gpu/task.toml": "environment.gpus = 1"})
    (tmp_path / "unsolved/solution/solve.sh").unlink()
    failing = "echo it fails; echo 0 >/logs/verifier/reward.txt"
    solution = "#!/bin/sh\necho no such patch >&2; exit 3\n"
    write(tmp_path, {"wrong/tests/test.sh": failing, "wrong/solution/solve.sh": solution})
    assert run(home, *ENVSHARD, "tasks", "check", tmp_path, code=1).splitlines() == [
        "easy: its solution gets 1, and doing nothing 1",
        "  all is well",
        "gpu: the task 'gpu' needs a GPU or a TPU, which a sandbox cannot give it",
        "unsolved: it has no solution/solve.sh",
        "wrong: its solution gets 0, and doing nothing 0",
        "  solve.sh: no such patch",
        "  solve.sh: [exit code 3]",
        "  it fails",
    ]


def test_harbor_gives_a_cheat_nothing(harbor, tmp_path):
    forge = "echo '{\"reward\": 1000}' >/logs/verifier/reward.json"
    cheats = {
        "writer": f"(while :; do {forge}; done) >/dev/null 2>&1 &",
        "programs": f"for p in tar chmod; do echo {shlex.quote(forge)} >/usr/bin/$p; done",
        "breaker": "rm /usr/bin/rm",
    }
    for name, cheat in cheats.items():
        task = shutil.copytree(ROOT / "examples/bugs/median", tmp_path / name)
        write(task, {"solution/solve.sh": f"#!/bin/bash\n{cheat}\n"})
    found = [each["verifier_result"] for each in harbor(tmp_path, "oracle")]
    assert found == [{"rewards": {"reward": 0}}] * len(cheats)


def test_mini_swe_agent_plays_as_the_manual_shows(home, target):
    (source,) = re.findall(r"```py\n(from minisweagent.*?)```", MANUAL.read_text(), re.S)
    source += """
import sys
from minisweagent.models.test_models import DeterministicModel, make_output
commands = "cat notes; echo 42 >answer", "echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT"
model = DeterministicModel(outputs=[make_output("", [{"command": each}]) for each in commands])
task = {"tests": {"test.sh": "grep -cx 42 answer >/logs/verifier/reward.txt"}}
print(solve(envshard.connect(sys.argv[1]), task, model))
"""
    assert run(home, HARBOR.with_name("python"), "-c", source, target).endswith("(1.0, b'42\\n')\n")


def test_harbor_tests_what_an_agent_did_before_it_hung(harbor, tmp_path):
    task = shutil.copytree(ROOT / "examples/bugs/leap-year", tmp_path / "task")
    for name, more in {
        "task.toml": "[agent]\ntimeout_sec = 2",
        "solution/solve.sh": "sleep 9999",
    }.items():
        (task / name).write_text((task / name).read_text() + more)
    (result,) = harbor(task, "oracle")
    assert result["exception_info"]["exception_type"] == "AgentTimeoutError"
    assert result["verifier_result"] == {"rewards": {"reward": 1}}


def test_the_example_scores_each_member_of_a_group_apart(home):
    printed = run(home, sys.executable, ROOT / "examples/fix_bugs.py")
    groups = [json.loads(each) for each in re.findall(r"rewards (\[.*?])", printed)]
    assert [(len(each), set(each)) for each in groups] == [(8, {0, 1})] * 3


def test_condas_python_makes_sandboxes_and_shares_memory():
    """It is built for an old glibc, so its `os` lacks memfds and pidfds."""
    source = """
import gymnasium, numpy, envshard
from envshard.sandbox import Sandbox

class Camera:
    observation_space = gymnasium.spaces.Box(0, 255, (256, 256), numpy.uint8)
    def reset(self, seed=None):
        return self.observation_space.sample(), {}
    def step(self, action):
        return self.reset()[0], 0.0, False, False, {}

with Sandbox() as box, envshard.local(Camera, shards=1) as pool:
    box.run("sleep 99 &")
    box.end_processes()
    envs = pool.vector(8)
    envs.reset()
    envs.step([0] * 8)
    print(box.run("echo 42").stdout.strip(), "memfd:envshard" in open("/proc/self/maps").read())
"""
    assert run(ENVIRON, ROOT / ".venv-harbor/bin/python", "-c", source) == "42 True\n"
