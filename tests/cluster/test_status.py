"""A set that can't run says why, and recovers when the fix is applied."""

import json

import pytest

import envshard
from tests.cluster.kube import Namespace, eventually, shard_set


def pod_spec(**fields):
    return {"podTemplate": {"spec": fields}}


ABSENT_SECRET = {"name": "envpod", "envFrom": [{"secretRef": {"name": "absent"}}]}
# A set's name: its fault, the reason, and part of the message.
FAULTS = {
    "misspelt": ({"env": "CartPol-v1"}, "Crashed", "`CartPol` doesn't exist"),
    "no-module": ({"env": "absent:make"}, "Crashed", "No module named 'absent'"),
    "no-image": ({"image": "localhost/absent:1"}, "ImagePullFailed", "localhost/absent:1"),
    "too-big": ({"resources": {"requests": {"cpu": 9999}}}, "Unschedulable", "Insufficient cpu"),
    "no-secret": (pod_spec(containers=[ABSENT_SECRET]), "StartFailed", '"absent" not found'),
    "not-allowed": (pod_spec(securityContext={"runAsUser": 0}), "PodsRefused", "PodSecurity"),
    "bad-field": (pod_spec(nodeSelecter={"a": "b"}), "ApplyRefused", "nodeSelecter"),
    "bad-value": (pod_spec(restartPolicy="Never"), "ApplyRefused", "restartPolicy"),
}


@pytest.fixture(scope="module")
def broken(namespace):
    namespace.apply(*(shard_set(name, 1, **fault) for name, (fault, _, _) in FAULTS.items()))
    yield namespace
    namespace.kubectl("delete", "ess", *FAULTS, "--ignore-not-found")


def assert_degraded(namespace, name, reason, cause):
    """Its pod may first be unschedulable, while the pods of an earlier test are leaving."""

    def described():
        conditions, _, events = namespace.kubectl("describe", f"ess/{name}").partition("\nEvents:")
        return reason in conditions and reason in events and (conditions, events)

    conditions, events = eventually(f"the reason {reason}", described)
    assert cause in conditions and cause in events and "Warning" in events
    ready = namespace.get(f"ess/{name}")["status"]["conditions"][0]
    assert (ready["type"], ready["status"]) == ("Ready", "False")


@pytest.mark.parametrize("name", FAULTS)
def test_kubectl_describe_shows_the_cause(broken, name):
    assert_degraded(broken, name, *FAULTS[name][1:])


def test_a_client_that_waits_in_vain_is_told_the_cause(broken):
    broken.wait("condition=Degraded", "ess/bad-field")
    with pytest.raises(envshard.Unavailable, match=r"ApplyRefused.*nodeSelecter"):
        envshard.connect(broken.target("bad-field"), timeout=10)


def test_an_unhealthy_pod_can_be_evicted(broken):
    broken.wait("condition=Degraded", "ess/no-module")
    (pod,) = broken.pods("no-module")
    broken.evict(pod)
    eventually("the pod to go", lambda: pod not in broken.pods("no-module"))


def test_applying_the_fix_recovers(broken):
    broken.wait("condition=Degraded", "ess", *FAULTS)
    broken.apply(*(shard_set(name, 1) for name in FAULTS))
    broken.ready(*FAULTS)
    for name in FAULTS:
        status = broken.get(f"ess/{name}")["status"]
        assert (status["readyShards"], status["observedGeneration"]) == (1, 2)
    broken.kubectl("delete", "ess", *FAULTS)  # Their requests would leave the node nearly full.


def test_a_quotas_refusal_is_shown_until_the_set_fits():
    limited = Namespace("envshard-test-quota").create()
    try:
        limited.kubectl("create", "quota", "small", "--hard=requests.memory=300Mi")
        limited.wait("jsonpath={.status.used}", "quota/small")
        limited.apply(shard_set("greedy", 1, resources={"requests": {"memory": "1Gi"}}))
        assert_degraded(limited, "greedy", "PodsRefused", "exceeded quota: small")
        limited.apply(shard_set("greedy", 1, resources={"requests": {"memory": "128Mi"}}))
        limited.ready("greedy")
    finally:
        limited.remove()


def test_a_bad_edit_is_not_ready_although_the_old_shard_still_serves(namespace):
    namespace.apply(shard_set("serving", 1))
    namespace.ready("serving")
    (pod,) = namespace.pods("serving")
    namespace.apply(shard_set("serving", 1, image="localhost/absent:1"))
    assert_degraded(namespace, "serving", "ImagePullFailed", "localhost/absent:1")
    assert namespace.get("ess/serving")["status"]["readyShards"] == 1
    namespace.apply(shard_set("serving", 1))
    namespace.ready("serving")
    assert pod in namespace.pods("serving")
    namespace.kubectl("delete", "ess/serving")


def test_a_spec_that_is_nested_as_deep_as_kubernetes_allows_stops_no_other_set(namespace):
    deep = json.dumps(shard_set("deep", 0, {"id": "a", "kwargs": {"a": "HERE"}}))
    deep = deep.replace('"HERE"', "[" * 3000 + "]" * 3000)
    path = f"/apis/envshard.dev/v1alpha1/namespaces/{namespace.name}/envshardsets"
    namespace.kubectl("create", "--raw", path, "-f", "-", stdin=deep)
    try:
        namespace.wait("jsonpath={.status.conditions[2].reason}=InvalidSpec", "ess/deep")
        namespace.apply(shard_set("shallow"))
        namespace.ready("shallow")
    finally:
        namespace.kubectl("delete", "ess/deep", "ess/shallow", "--ignore-not-found")
