"""What the chart's roles allow, and what they don't."""

from pathlib import Path

import pytest

import envshard
from tests.cluster import kube
from tests.cluster.kube import SYSTEM, Namespace, Refused, shard_set


@pytest.fixture(scope="module")
def target(namespace):
    namespace.apply(shard_set("shared", 1))
    kube.helm("upgrade", "remoteTrainerSets={shared}")
    namespace.ready("shared")
    yield namespace.target("shared")
    namespace.kubectl("delete", "ess", "shared")


@pytest.fixture
def become(namespace, target, monkeypatch, tmp_path: Path):
    """Points KUBECONFIG at a new account that has these roles."""

    def switch(account, *roles):
        monkeypatch.setenv("KUBECONFIG", namespace.kubeconfig_of(account, tmp_path, *roles))

    return switch


def test_without_a_role_the_error_names_the_permission_and_the_role(become, target):
    become("nobody")
    with pytest.raises(envshard.AuthError, match=r"get envshardsets.*trainer role"):
        envshard.connect(target)


def test_the_trainer_role_grants_neither_the_token_nor_the_proxy(namespace, become, target):
    become("plain", "envshard-trainer")
    with pytest.raises(Refused, match="Forbidden"):
        namespace.kubectl("get", "secret/shared-token", namespace.impersonation("plain"))
    with pytest.raises(envshard.AuthError, match=r"pods/proxy.*remote-trainer role"):
        envshard.connect(target, token=namespace.token("shared"))


def test_the_remote_role_adds_both_for_the_listed_sets_only(namespace, become, target, slow_set):
    become("remote", "envshard-trainer", "envshard-remote-trainer")
    with envshard.connect(target) as pool:
        assert pool.env().reset(seed=0)[0].shape == (4,)
    namespace.ready(slow_set)
    with pytest.raises(envshard.AuthError, match=f"{slow_set}-token"):
        envshard.connect(namespace.target(slow_set))


@pytest.mark.parametrize(
    "request_",
    [
        ["get", "secrets"],
        ["patch", "secret/slow-token", "--patch", "{}"],
        ["delete", "secret/slow-token", "--dry-run=server"],
        ["delete", "ess/slow", "--dry-run=server"],
    ],
)
def test_the_operator_lists_and_changes_no_secret_and_deletes_no_set(namespace, request_):
    namespace.wait("create", "secret/slow-token")
    with pytest.raises(Refused, match="Forbidden"):
        namespace.kubectl(*request_, SYSTEM.impersonation("envshard-operator"))


def test_the_charts_options_reach_the_operator_and_each_set():
    options = "networkPolicy.enabled=true", "networkPolicy.limitEgress=true", "logLevel=debug"
    options += "shardRequests.cpu=10m", "platformAssignsUser=true", "podAnnotations.team=rl"
    scoped = Namespace("envshard-test-options").create()
    kube.helm("upgrade", *options, f"watchNamespaces={{{scoped.name}}}")  # Or every set would roll.
    try:
        scoped.apply(shard_set("fenced", gateway={"enabled": True}))
        scoped.wait("create", "networkpolicy/fenced-gateway")
        policy = scoped.get("networkpolicy/fenced")["spec"]
        assert (
            policy["policyTypes"] == ["Ingress", "Egress"]
            and len(policy["ingress"][0]["from"]) == 3
        )
        pod = scoped.get("deployment/fenced")["spec"]["template"]["spec"]
        assert pod["containers"][0]["resources"] == {"requests": {"cpu": "10m", "memory": "256Mi"}}
        assert "runAsUser" not in pod["securityContext"]
        operator = SYSTEM.get(kube.OPERATOR)["spec"]["template"]
        assert operator["metadata"]["annotations"]["team"] == "rl"
        assert "--log-level=debug" in operator["spec"]["containers"][0]["args"]
    finally:
        scoped.remove()
        kube.helm("upgrade", "networkPolicy.enabled=false")
