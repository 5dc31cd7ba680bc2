"""The release is narrowed to one namespace, uninstalled and installed again, and rolled back."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.cluster import kube
from tests.cluster.kube import SYSTEM, Namespace, Refused, eventually, image, shard_set
from tests.cluster.relay import relay


@pytest.fixture(scope="module")
def unwatched(namespace, cartpole):
    """A namespace that the release's operator leaves alone."""
    kube.helm("upgrade", f"watchNamespaces={{{namespace.name},{cartpole.name}}}")
    made = Namespace("envshard-test-unwatched").create()
    yield made
    made.remove()
    kube.helm("upgrade")


@pytest.fixture(scope="module")
def relayed(unwatched, tmp_path_factory):
    """The relay through which a second operator, on this machine, serves that namespace."""
    with relay() as between:
        config = {
            "current-context": "relay",
            "contexts": [{"name": "relay", "context": {"cluster": "relay", "user": "relay"}}],
            "clusters": [{"name": "relay", "cluster": {"server": between.url}}],
            "users": [{"name": "relay", "user": {"token": "unused"}}],
        }
        path = tmp_path_factory.mktemp("relay") / "config"
        path.write_text(json.dumps(config))
        program = Path(sys.executable).with_name("envshard-operator")
        command = [program, "--shard-image", image(), "--namespace", unwatched.name]
        variables = os.environ | {"KUBECONFIG": str(path)}
        variables.pop("KUBERNETES_SERVICE_HOST", None)
        with subprocess.Popen(command, env=variables) as operator:
            try:
                unwatched.apply(shard_set("calm"))
                unwatched.ready("calm")
                yield between
            finally:
                operator.terminate()
        assert operator.returncode == 0


def test_an_operator_for_listed_namespaces_has_no_rights_in_others(namespace, unwatched):
    namespace.apply(shard_set("listed"))
    namespace.ready("listed")
    with pytest.raises(Refused, match="Forbidden"):
        unwatched.kubectl("get", "ess", SYSTEM.impersonation("envshard-operator"))


def test_an_unchanged_set_causes_no_writes(unwatched, relayed):
    def reconcile_thrice(phase):
        for round_ in range(3):
            relayed_before = len(relayed.passed)
            unwatched.kubectl("annotate", "--overwrite", "ess/calm", f"nudge={phase}-{round_}")
            eventually(
                "a reconcile",
                lambda start=relayed_before: any(
                    path.endswith("/services/calm-gateway") for _, path in relayed.passed[start:]
                ),
            )

    reconcile_thrice("settling")
    relayed.passed.clear()
    reconcile_thrice("settled")
    assert {method for method, _ in relayed.passed} == {"GET"}


@pytest.mark.parametrize("code", [429, 500])
def test_the_operator_catches_up_after_errors_and_expired_watches(unwatched, relayed, code):
    relayed.refused.clear()
    relayed.fail_with(code)
    unwatched.patch("ess/calm", spec={"slotsPerShard": code})
    unwatched.apply(shard_set(f"during-{code}"))
    eventually(
        "the operator to be refused twice",
        lambda: sum(path.endswith("/envshardsets") for path in relayed.refused) >= 2,
    )
    assert unwatched.get(f"deployment/during-{code}") is None
    relayed.fail_with(None)
    unwatched.ready("calm", f"during-{code}")


def test_sets_outlive_the_release_and_can_be_edited_and_deleted_without_it(namespace, cartpole):
    pods = cartpole.pods("cartpole")
    kube.helm("upgrade")
    doomed = Namespace("envshard-test-doomed").create()
    doomed.apply(shard_set("doomed"))
    namespace.apply(shard_set("kept"), shard_set("dropped"))
    doomed.ready("doomed")
    namespace.ready("kept", "dropped")

    kube.uninstall()
    SYSTEM.wait("delete", "pods", "--all")
    try:
        doomed.remove()
        namespace.kubectl("delete", "ess/dropped")
        namespace.patch("ess/kept", spec={"slotsPerShard": 7})
        namespace.wait("delete", "deployment/dropped", "secret/dropped-token")
        assert namespace.get("ess/kept")["status"]["observedGeneration"] == 1
        doomed.wait("delete", f"namespace/{doomed.name}")
    finally:
        kube.helm("install")
    namespace.ready("kept")
    assert "--slots=7" in namespace.kubectl("get", "deployment/kept", "-ojson")
    cartpole.ready("cartpole")
    assert cartpole.pods("cartpole") == pods


def test_an_upgrade_that_keeps_an_older_image_is_refused(namespace):
    before = SYSTEM.get(kube.OPERATOR)["spec"]
    with pytest.raises(Refused, match="image-must-be"):
        kube.helm("upgrade", f"image.tag={image('-earlier').rpartition(':')[2]}", reuse=True)
    assert SYSTEM.get(kube.OPERATOR)["spec"] == before


def test_the_last_release_upgrades_whole_and_a_rollback_to_it_changes_nothing(namespace, tmp_path):
    kinds = "crd,deployments,clusterroles,clusterrolebindings,serviceaccounts"

    def of_the_release():
        listed = SYSTEM.kubectl("get", kinds, "-l", "envshard.dev/schema", "-ojson")
        return [
            {k: v for k, v in e.items() if k not in ("metadata", "status")}
            for e in json.loads(listed)["items"]
        ]

    def helm(*arguments):
        return kube.run("helm", *arguments, "--namespace", SYSTEM.name)

    def is_guarded():
        try:
            SYSTEM.kubectl("label", "--dry-run=server", kube.OPERATOR, "envshard.dev/schema-")
        except Refused:
            return True

    # As docs/install.md says to go back.
    SYSTEM.kubectl("delete", "validatingadmissionpolicybinding/envshard-no-downgrade")
    eventually("the policy to lapse", lambda: not is_guarded())
    kube.helm("upgrade", chart=kube.chart_of("c2e5d42", tmp_path))
    revision = json.loads(helm("history", "envshard", "-ojson"))[-1]["revision"]
    env = {"id": "CartPole-v1", "snapshots": "Periodic", "reuse": False}
    namespace.apply(shard_set("stored", 0, env, code={"digest": "0" * 64, "configMaps": ["a"]}))
    spec = namespace.get("ess/stored")["spec"]

    kube.helm("upgrade")
    assert namespace.get("ess/stored")["spec"] == spec
    eventually("the policy", is_guarded)
    namespace.patch("ess/stored", spec={"tls": {"enabled": True}})
    before = of_the_release()
    with pytest.raises(Refused, match="would drop fields"):
        helm("rollback", "envshard", str(revision))
    assert of_the_release() == before and len(before) >= 6
    with pytest.raises(Refused, match="last rollback was refused") as stopped:
        helm("upgrade", "envshard", "charts/envshard", "--reuse-values", "--set=logLevel=debug")
    helm(*re.search(r"`helm (rollback envshard \d+)", str(stopped.value))[1].split())
    kube.helm("upgrade", reuse=True)
    assert namespace.get("ess/stored")["spec"] == spec | {"tls": {"enabled": True}}
