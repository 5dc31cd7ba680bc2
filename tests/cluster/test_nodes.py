"""A node is cut off, drained and killed, under four kinds of players. -s shows their stalls."""

import json
import subprocess
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime
from itertools import groupby

import pytest

from tests.cluster import kube
from tests.cluster.kube import ROOT, SYSTEM, Namespace, eventually, shard_set
from tests.cluster.programs import Script, trainer_pod

OWN = Namespace("envshard-test-nodes")  # It is not restricted, since the ledger needs a hostPath.
SETS = "poles", "boxes", "ledger"


def node(verb, number):
    subprocess.run([ROOT / "hack/cluster", "node", verb, str(number)], check=True)


def pods_on(name):
    listed = OWN.kubectl("get", "pods", f"--field-selector=spec.nodeName={name}", "-ojson")
    return {each["metadata"]["name"] for each in json.loads(listed)["items"]}


def make_sets(ledger):
    def apart(name, **pod):
        term = {
            "labelSelector": {"matchLabels": {"envshard.dev/set": name}},
            "topologyKey": "kubernetes.io/hostname",
        }
        affinity = {"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [term]}}
        return {"spec": {"affinity": affinity, **pod}}

    source = ROOT / "tests/cluster/scripts/ledger.py"
    OWN.kubectl("create", "configmap", "code", f"--from-file={source}")
    volumes = [
        {"name": "code", "configMap": {"name": "code"}},
        {"name": "ledger", "hostPath": {"path": str(ledger)}},
    ]
    container = {
        "name": "envpod",
        "env": [{"name": "PYTHONPATH", "value": "/code"}],
        "volumeMounts": [{"name": each, "mountPath": f"/{each}"} for each in ("code", "ledger")],
    }
    terminal = {"id": "envshard.sandbox:Terminal", "snapshots": "EveryStep"}
    unique = {"id": "ledger:Ledger", "snapshots": "EveryStep", "replayable": False}
    OWN.apply(
        shard_set("poles", 2, podTemplate=apart("poles"), tls={"enabled": True}),
        shard_set("boxes", 2, terminal, podTemplate=apart("boxes"), sandbox={"enabled": True}),
        shard_set(
            "ledger",
            2,
            unique,
            podTemplate=apart("ledger", containers=[container], volumes=volumes),
        ),
    )


@pytest.fixture(scope="module")
def ledger(tmp_path_factory):
    (folder := tmp_path_factory.mktemp("ledger")).chmod(0o777)
    return folder / "lines"


@pytest.fixture(scope="module")
def players(namespace, ledger):
    """Each set has a shard on the second node and on the third. The trainer is on the first."""
    OWN.kubectl("create", "namespace", OWN.name)
    OWN.kubectl("label", f"namespace/{OWN.name}", "envshard.dev/allow-pod-overrides=true")
    kube.allow_sandboxes()
    try:
        with trainer_pod(OWN, "all", "researcher") as python, ThreadPoolExecutor() as threads:
            [*threads.map(node, ["start"] * 2, [2, 3])]
            OWN.kubectl("cordon", "node")
            make_sets(ledger.parent)
            OWN.ready(*SETS)
            OWN.kubectl("uncordon", "node")
            with Script(python, "survivor", OWN.name) as script:
                yield script
    finally:
        OWN.kubectl("uncordon", "node")
        for number in (2, 3):
            subprocess.run(
                [ROOT / "hack/cluster", "node", "kill", str(number)], capture_output=True
            )
        OWN.kubectl("delete", "node/node2", "node/node3", "--ignore-not-found")
        OWN.remove()


@pytest.fixture
def suffer(players, ledger):
    """Waits until all use the node, does the harm, and returns what it changed in their reports."""

    def until_all(holds):
        return eventually(
            "the players", lambda: all(map(holds, (r := players.ask()).values())) and r
        )

    def run(name, harm):
        pods = pods_on(name)
        before = until_all(lambda each: not pods.isdisjoint(each["own"]))
        harm()
        stalls = {kind: round(each["stall"], 1) for kind, each in players.ask().items()}
        after = until_all(lambda each: pods.isdisjoint(each["own"]))
        print(f"stalls in seconds: {stalls}")
        counts = "replayed", "moved", "lost"
        return {kind: {n: after[kind][n] - before[kind][n] for n in counts} for kind in after}

    yield run
    by_env = defaultdict(list)
    for name, count, pod in map(str.split, ledger.read_text().splitlines()):
        by_env[name].append((int(count), pod))
    for lines in by_env.values():
        counts, owners = zip(*lines, strict=True)
        assert counts == tuple(range(1, len(counts) + 1))
        assert len([*groupby(owners)]) == len(set(owners))  # None gets it back from its successor.


def assert_recovered(changes):
    assert changes.pop("ledger")["lost"] > 0
    assert all(each["replayed"] and not each["lost"] for each in changes.values()), changes


def test_a_node_is_cut_off_and_comes_back(suffer, players):
    assert_recovered(suffer("node2", lambda: node("cut", 2)))
    node("mend", 2)
    pods = pods_on("node2")
    eventually("its shards", lambda: all(pods & {*each["own"]} for each in players.ask().values()))


def test_a_node_is_drained(suffer):
    OWN.ready(*SETS)
    options = "--delete-emptydir-data", "--pod-selector=envshard.dev/set", "--timeout=120s"
    changes = suffer("node2", lambda: OWN.kubectl("drain", "node2", *options))
    assert changes["vector"]["moved"] and not any(each["lost"] for each in changes.values())


def acting_operator():
    holder = SYSTEM.get("lease/envshard-operator")["spec"].get("holderIdentity")
    return holder and SYSTEM.get(f"pod/{holder}")


def move_the_acting_operator_to_the_third_node():
    """The two prefer different nodes, and the second is cordoned."""

    def is_there():
        if not (pod := acting_operator()):
            return False
        if pod["spec"]["nodeName"] != "node3":
            SYSTEM.kubectl("delete", f"pod/{pod['metadata']['name']}")
            SYSTEM.kubectl("rollout", "status", kube.OPERATOR)
        return pod["spec"]["nodeName"] == "node3"

    eventually("the operator to move", is_there)


def test_a_node_is_killed_and_nobody_waits_for_kubernetes(suffer):
    def kill():
        node("kill", 3)
        OWN.apply(shard_set("later"))

    move_the_acting_operator_to_the_third_node()
    OWN.ready(*SETS)
    pods = pods_on("node3")
    assert_recovered(suffer("node3", kill))
    OWN.ready("later")
    assert not any("deletionTimestamp" in OWN.get(f"pod/{each}")["metadata"] for each in pods)
    made = OWN.get("ess/later"), OWN.get("deployment/later")
    asked, served = (datetime.fromisoformat(each["metadata"]["creationTimestamp"]) for each in made)
    print(f"the other operator took over after {served - asked}")


def test_the_init_of_a_node_refuses_to_run_outside_its_namespaces():
    for verb in (["init"], ["init_node", "2"]):
        # In throwaway namespaces all the same, but not as their first process.
        command = "unshare", "--mount", "--net", ROOT / "hack/cluster", *verb
        ran = subprocess.run(
            command,
            capture_output=True,
            text=True,
            env={"PATH": "/usr/bin:/bin", "CLUSTER_HOME": "/nowhere"},
        )
        assert ran.returncode == 1 and "runs only in the namespaces" in ran.stderr
