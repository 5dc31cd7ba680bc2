"""A researcher who has the researcher role, and nothing else, works from a folder."""

import json
import random
import re
import subprocess
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

import envshard
from envshard.formats import RELEASE
from tests.cluster.kube import Namespace, eventually, kubeconfig, shard_set
from tests.cluster.project import GAME, Project
from tests.cluster.relay import relay
from tests.support import api_server

NAME = "game-env-game"


@pytest.fixture(scope="module")
def project(namespace, tmp_path_factory):
    made = Project(tmp_path_factory.mktemp("project"))
    made.require_a_wheel()
    made.write({"assets/noise": random.Random(0).randbytes(2**20), ".env": "KEY=secret"})
    config = namespace.kubeconfig_of(
        "researcher", tmp_path_factory.mktemp("config"), "envshard-researcher"
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("KUBECONFIG", config)
        assert made.deploy("--shards=2") == namespace.target(NAME)
        yield made


def config_maps(namespace):
    listed = namespace.kubectl("get", "configmaps", "-l", "envshard.dev/code-of", "-o", "name")
    return {line.partition("/")[2] for line in listed.split()}


def settled_pods(namespace):
    namespace.ready(NAME)
    return eventually("two pods", lambda: len(pods := namespace.pods(NAME)) == 2 and pods)


def test_the_folder_is_served_and_its_output_is_in_the_logs_as_text(namespace, project):
    target = namespace.target(NAME)
    with (
        project.start("logs", target, "-f", stdout=subprocess.PIPE) as following,
        ExitStack() as end,
    ):
        end.callback(following.terminate)
        with envshard.connect(target, min_shards=2) as pool:
            envs = pool.vector(2)
            envs.reset()
            assert envs.step([0, 7])[1].tolist() == [3, 3]
            assert "2  " in project.run("status", target)[1].partition("client")[2]
        line = next(line for line in following.stdout if "lucky" in line)
    assert re.fullmatch(
        rf"\[{namespace.pods(NAME)[1]} slot 1] \[\w+-1] lucky seven \\x1b\[2J\n", line
    )
    code, log, _ = project.run("logs", target)
    assert code == 0 and line in log and "Successfully installed dice-1" in log
    assert ".env" not in namespace.kubectl("exec", f"deployment/{NAME}", "--", "ls", "-a")


def test_the_same_folder_rolls_nothing(namespace, project):
    pods, generation = (
        settled_pods(namespace),
        namespace.get(f"ess/{NAME}")["metadata"]["generation"],
    )
    (project.folder / "game/env.py").touch()
    project.deploy()
    assert namespace.get(f"ess/{NAME}")["metadata"]["generation"] == generation
    assert namespace.pods(NAME) == pods


@pytest.mark.parametrize(
    ("file", "text", "cause"),
    [
        ("rules/scores.py", "VERSION = oops", "NameError: name 'oops' is not defined"),
        (
            "game/env.py",
            GAME.replace("return 0, {}", "return {}['x']"),
            "Raised at game/env.py:18, in reset",
        ),
        ("requirements.txt", "--no-index\nabsent", "No matching distribution found for absent"),
    ],
    ids=["import", "reset", "requirement"],
)
def test_a_broken_edit_prints_its_cause_and_the_shards_go_on(namespace, project, file, text, cause):
    pods, before = settled_pods(namespace), (project.folder / file).read_text()
    project.write({file: text})
    code, target, progress = project.run("deploy", "game.env:Game")
    project.write({file: before})
    assert (code, target) == (1, "") and cause in progress and "back as it was" in progress
    assert settled_pods(namespace) == pods


def test_two_broken_deploys_that_overlap_go_back_to_the_last_that_worked(
    namespace, project, tmp_path
):
    pods, spec = settled_pods(namespace), namespace.get(f"ess/{NAME}")["spec"]
    slow, broken = Project(tmp_path / "slow"), Project(tmp_path / "broken")
    slow.write({"rules/scores.py": "import time; time.sleep(600); oops"})
    broken.write({"rules/scores.py": "oops"})
    with slow.start("deploy", "game.env:Game", stderr=subprocess.PIPE) as first:
        assert any("RollingOut" in line for line in first.stderr)
        code, _, progress = broken.run("deploy", "game.env:Game")
        assert "someone else" in first.stderr.read()
    assert code == 1 and "back as it was" in progress
    assert namespace.get(f"ess/{NAME}")["spec"] == spec and settled_pods(namespace) == pods


def test_a_deploy_outlives_errors_of_the_api_and_fits_a_quota_that_it_had_filled(
    namespace, tmp_path, monkeypatch
):
    own, project = Namespace("envshard-test-quota").create(), Project(tmp_path / "project")
    own.kubectl("create", "quota", "small", "--hard=limits.cpu=3,limits.memory=8Gi")
    flags = f"--namespace={own.name}", "--cpu=10m", "--memory=100Mi", "--memory-limit=1Gi"
    with relay() as between, ThreadPoolExecutor() as threads:
        monkeypatch.setenv("KUBECONFIG", api_server.kubeconfig(tmp_path / "config", between.url))
        between.fail_with(429)
        deploying = threads.submit(project.deploy, *flags, "--cpu-limit=2")
        eventually("a refusal", lambda: between.refused)
        between.fail_with(None)
        deploying.result()
    monkeypatch.setenv("KUBECONFIG", kubeconfig())
    own.kubectl("scale", f"ess/{NAME}", "--replicas=2")
    own.wait("condition=Degraded", f"ess/{NAME}")
    assert "exceeded quota" in json.dumps(own.get(f"ess/{NAME}")["status"])
    project.deploy(*flags, "--cpu-limit=500m")
    assert own.get(f"ess/{NAME}")["status"]["readyShards"] == 2
    own.remove()


def test_no_batch_mixes_versions_before_the_warning_and_old_code_is_removed(namespace, project):
    with (
        envshard.connect(namespace.target(NAME), min_shards=2) as pool,
        ThreadPoolExecutor() as threads,
        warnings.catch_warnings(record=True) as warned,
    ):
        envs, versions, former = pool.vector(8), set(), config_maps(namespace)
        envs.reset()
        project.write({"rules/scores.py": "VERSION = 2"})
        deploying = threads.submit(project.deploy)

        def is_all_new():
            nonlocal versions
            versions = set(envs.step([0] * 8)[4].get("version", ())) - {0}
            assert versions <= {1} or "the shards now have" in str(warned[0].message)
            return versions == {2} and deploying.done()

        eventually("the new code", is_all_new)
        assert deploying.result() and len(warned) == 1 and not pool.stats.lost
    wanted = set(namespace.get(f"ess/{NAME}")["spec"]["code"]["configMaps"])
    assert len(wanted) == 2 and wanted.isdisjoint(former)
    eventually("the old code to go", lambda: config_maps(namespace) == wanted)


def test_a_first_deploy_that_fails_leaves_no_set(namespace, project):
    code, _, progress = project.run("deploy", "game.env:Gaem")
    assert code == 1 and "did you mean Game?" in progress
    assert namespace.get("ess/game-env-gaem") is None


def test_it_takes_over_no_set_that_it_did_not_make(namespace, project):
    namespace.apply(shard_set("theirs"))
    code, _, progress = project.run("deploy", "game.env:Game", "--name=theirs")
    assert code == 1 and "not made by `envshard deploy`" in progress
    assert namespace.get("ess/theirs")["metadata"]["generation"] == 1


def test_delete_takes_the_code_along_and_a_trainer_is_told(namespace, project):
    with envshard.connect(namespace.target(NAME)) as pool:
        assert project.run("delete", namespace.target(NAME))[0] == 0
        eventually("the rest to go", lambda: not (config_maps(namespace) or namespace.pods(NAME)))
        with pytest.raises(envshard.Unavailable, match="has been deleted"):
            pool.env()
    code, _, error = project.run("logs", namespace.target(NAME))
    assert code == 1 and "there is no EnvShardSet" in error


CRASHING = """
import os, tempfile

class Game:
    def reset(self, seed=None):
        return tempfile.mkdtemp(), {}

    def step(self, action):
        self.held = b"x" * 2**28 if action == "swell" else None
        return os._exit(1) if action == "exit" else os.path.exists(action), 0.0, False, False, {}
"""


def test_isolated_instances_fail_alone_in_a_restricted_pod(namespace, project, tmp_path):
    (own := Project(tmp_path)).write({"game/env.py": CRASHING})
    flags = "--name=apart", "--isolation=process", "--instance-memory=100Mi", "--no-replay"
    with envshard.connect(own.deploy(*flags)) as pool:
        envs = pool.vector(3)
        folders = envs.reset()[0]
        with pytest.warns(RuntimeWarning, match="is lost"):
            observations, *_, info = envs.step(["exit", "swell", folders[2]])
        assert info["envshard_lost_cause"].tolist() == ["crash", "memory", None] and observations[2]
        eventually("a removed folder", lambda: not envs.step([folders[0]] * 3)[0][2])
        assert pool.stats.recreated_workers == 0
    namespace.kubectl("delete", "ess/apart")


def test_a_deploy_cuts_off_no_trainer_and_takes_no_colleagues_set_unasked(
    namespace, project, tmp_path, monkeypatch
):
    flags, kwargs = ("--name=shared", "--gateway"), '--kwargs={"work": 0.0}'
    target = project.deploy(*flags, kwargs)
    with envshard.connect(target) as pool, pool.env():
        assert repr(pool.env_info.kwargs) == "{'work': 0.0}"
        code, _, progress = project.run("deploy", "game.env:Game", *flags)
        assert code == 1 and 'env.kwargs: {"work": 0.0} -> {}' in progress
        assert "would cut its trainers off" in progress and "--replace" in progress
    config = namespace.kubeconfig_of("colleague", tmp_path, "envshard-researcher")
    monkeypatch.setenv("KUBECONFIG", config)
    code, _, progress = project.run("deploy", "game.env:Game", *flags, kwargs)
    assert code == 1 and "was deployed by system:serviceaccount" in progress
    project.deploy(*flags, kwargs, "--replace")
    (row,) = [
        each for each in json.loads(project.run("list", "--json")[1]) if each["target"] == target
    ]
    assert (row["release"], row["state"]) == (RELEASE, "ShardsReady")
    assert row["deployed_by"].endswith(":colleague") and target in project.run("list")[1]
    assert namespace.pods("shared", "gateway") and project.run("delete", target)[0] == 0
