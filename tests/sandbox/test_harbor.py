"""The example's tasks, through the real `harbor run`, buildah and a registry."""

import json
import os
import re
import shutil
import subprocess
import sys

import pytest

from tests.sandbox.images import registry
from tests.support.shards import ENVIRON, ROOT

PYTHON = "docker.io/library/python:3.11-slim"  # hack/cluster makes a stand-in under this name.
STORE = os.path.join(os.environ.get("CLUSTER_HOME", "/var/tmp/test-cluster"), "images")


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """Variables with which Docker Hub is a registry of ours, which is also ENVSHARD_REGISTRY."""
    folder = tmp_path_factory.mktemp("home")
    (config := folder / ".config/containers").mkdir(parents=True)
    store = f'[storage]\ndriver = "overlay"\ngraphroot = "{STORE}"\nrunroot = "{STORE}.run"\n'
    (config / "storage.conf").write_text(store)
    with registry(folder) as address:
        hub = f'[[registry]]\nprefix = "docker.io"\nlocation = "{address}"\ninsecure = true\n'
        (config / "registries.conf").write_text(hub)
        variables = ENVIRON | {
            "HOME": str(folder),
            "CONTAINERS_STORAGE_CONF": str(config / "storage.conf"),
            "BUILDAH_ISOLATION": "chroot",
            "ENVSHARD_REGISTRY": f"{address}/team",
        }
        copy = f"docker://{address}/library/python:3.11-slim"
        run(variables, "buildah", "push", "-q", "--tls-verify=false", PYTHON, copy)
        yield variables


def run(variables, *command):
    done = subprocess.run(
        command, env=variables, capture_output=True, text=True, cwd=variables["HOME"]
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def tasks(home, tmp_path_factory):
    """One of them is given a Dockerfile, and built."""
    folder = shutil.copytree(ROOT / "examples/bugs", tmp_path_factory.mktemp("all") / "tasks")
    (folder / "median/task.toml").write_text("[agent]\ntimeout_sec = 60\n")
    (folder / "median/environment/Dockerfile").write_text(
        f"FROM {PYTHON}\nWORKDIR /app\nCOPY *.py ."
    )
    build = sys.executable, "-c", "from envshard.cli.main import main; main()", "tasks", "build"
    first, second = (run(home, *build, folder) for _ in range(2))
    assert "median: built 127.0.0.1" in first and first.replace("built", "has") == second
    return folder


@pytest.fixture(scope="module")
def harbor(home, module_shards, tmp_path_factory):
    allowed = f"--sandbox-images=python,{home['ENVSHARD_REGISTRY']}/"
    flags = "envshard.sandbox:Terminal", allowed
    target = module_shards.start(*flags, variables=home).url

    def results(folder, agent):
        jobs, backend = tmp_path_factory.mktemp("jobs"), "envshard.adapters.harbor:ShardEnvironment"
        variables = home | {"ENVSHARD_TARGET": target, "HARBOR_TELEMETRY": "0"}
        variables["LITELLM_LOCAL_MODEL_COST_MAP"] = "True"
        program = ROOT / ".venv-harbor/bin/harbor"
        run(variables, program, "run", "-p", folder, "-a", agent, "-e", backend, "-o", jobs)
        return [json.loads(path.read_text()) for path in jobs.glob("*/*/result.json")]

    return results


@pytest.mark.parametrize(("agent", "reward"), [("oracle", 1), ("nop", 0)])
def test_harbor_scores_its_own_agents(harbor, tasks, agent, reward):
    found = [(each["exception_info"], each["verifier_result"]) for each in harbor(tasks, agent)]
    assert found == [(None, {"rewards": {"reward": reward}})] * 3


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
