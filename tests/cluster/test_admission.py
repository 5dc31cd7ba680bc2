import json

import pytest

from tests.cluster.kube import SYSTEM, Namespace, Refused, eventually, shard_set

TOKEN = {"name": "t", "projected": {"sources": [{"serviceAccountToken": {"path": "t"}}]}}
OVERRIDES = [
    ({"serviceAccountName": "a"}, "name a service account"),
    ({"serviceAccount": "a"}, "name a service account"),
    ({"automountServiceAccountToken": True}, "token"),
    ({"automountServiceAccountToken": None}, "token"),
    ({"volumes": [TOKEN]}, "token"),
    ({"hostNetwork": True}, "host"),
    ({"volumes": [{"name": "h", "hostPath": {"path": "/"}}]}, "host"),
    ({"containers": [{"name": "envpod", "ports": [{"containerPort": 1, "hostPort": 1}]}]}, "host"),
    ({"initContainers": [{"name": "a", "securityContext": {"privileged": True}}]}, "host"),
]


def try_to_make(namespace, **spec):
    """Returns the refusal, if any."""
    try:
        made = json.dumps(shard_set("tried", **spec))
        namespace.kubectl("create", "--dry-run=server", "-f", "-", stdin=made)
    except Refused as error:
        return str(error)
    return ""


@pytest.fixture(scope="module")
def guarded(namespace):
    made = Namespace("envshard-test-guarded").create()
    label, template = "envshard.dev/allow-pod-overrides", {"spec": {"serviceAccountName": "a"}}
    made.kubectl("label", f"namespace/{made.name}", f"{label}=true")
    eventually("the label to count", lambda: not try_to_make(made, podTemplate=template))
    made.apply(shard_set("earlier", podTemplate=template))
    made.kubectl("label", f"namespace/{made.name}", f"{label}-")
    eventually("the policy", lambda: try_to_make(made, podTemplate={"spec": {"hostPID": True}}))
    yield made
    made.remove()


def test_a_template_that_reaches_beyond_its_pod_is_refused(guarded):
    for pod, said in OVERRIDES:
        assert said in try_to_make(guarded, podTemplate={"spec": pod})
        assert said in try_to_make(guarded, gateway={"podTemplate": {"spec": pod}})
    container = {"name": "envpod", "env": [{"name": "A", "value": "1"}]}
    usual = {
        "containers": [container],
        "volumes": [{"name": "e", "emptyDir": {}}],
        "hostPID": False,
    }
    assert try_to_make(guarded, podTemplate={"spec": usual}) == try_to_make(guarded) == ""
    nulls = {"name": "envpod", "ports": None, "securityContext": {"capabilities": None}}
    for pod in ({"volumes": None, "initContainers": None}, {"containers": [nulls]}):
        assert try_to_make(guarded, podTemplate={"spec": pod}) == ""


def test_an_earlier_set_may_change_all_but_its_template_unless_the_namespace_allows_it(guarded):
    guarded.patch("ess/earlier", spec={"leaseSeconds": 5})
    other = {"spec": {"serviceAccountName": "b"}}
    with pytest.raises(Refused, match="allow-pod-overrides"):
        guarded.patch("ess/earlier", spec={"podTemplate": other})
    guarded.kubectl("label", f"namespace/{guarded.name}", "envshard.dev/allow-pod-overrides=true")
    eventually("the label to count", lambda: not try_to_make(guarded, podTemplate=other))


def test_the_operator_gives_no_pod_its_own_account_even_where_overrides_are_allowed(guarded):
    SYSTEM.kubectl("label", f"namespace/{SYSTEM.name}", "envshard.dev/allow-pod-overrides=true")
    template = {"spec": {"serviceAccountName": "envshard-operator"}}
    eventually("the label to count", lambda: not try_to_make(SYSTEM, podTemplate=template))
    SYSTEM.apply(shard_set("thief", 1, podTemplate=template))
    SYSTEM.wait("jsonpath={.status.conditions[2].reason}=AccountNotAllowed", "ess/thief")
    assert SYSTEM.get("deployment/thief") is None
    SYSTEM.kubectl("delete", "ess/thief")
