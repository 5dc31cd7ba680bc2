import pytest

from envshard_operator.diagnosis import Problem, Workload
from envshard_operator.objects import manifests
from envshard_operator.status import Findings, derive, event
from tests.operator.sets import DEFAULTS, SECRET, shard_set

CRASH = {"terminated": {"exitCode": 1, "reason": "Error", "message": "No module named 'x'\n"}}
BACKOFF = {"waiting": {"reason": "CrashLoopBackOff", "message": "back-off 10s"}}


def deployment(wanted=2, **status):
    made = manifests.shards(shard_set(shards=wanted), SECRET, DEFAULTS)[0]
    made["metadata"]["generation"] = 3
    counts = dict.fromkeys(("replicas", "updatedReplicas", "readyReplicas"), wanted)
    return made | {"status": {"observedGeneration": 3, **counts, **status}}


def pod(name="pong-a", field="containerStatuses", **container):
    metadata = deployment()["spec"]["template"]["metadata"] | {"name": name}
    container = {"name": "envpod", "image": "i:1", "ready": False, **container}
    return {"metadata": metadata, "status": {field: [container]}}


def short_of(*pods, **status):
    return Workload(deployment(readyReplicas=1, **status), pods)


def verdict(found, **spec):
    conditions = derive(shard_set(**spec), found, "now")["conditions"]
    (true,) = [each for each in conditions if each["status"] == "True"]
    return true["type"], true["reason"], true["message"]


def test_a_set_is_ready_when_all_its_shards_are():
    found = Findings(Workload(deployment()))
    assert verdict(found) == ("Ready", "ShardsReady", "2 shards ready, 2 wanted")
    status = derive(shard_set(), found, "now")
    assert (status["shards"], status["readyShards"], status["observedGeneration"]) == (2, 2, 1)
    assert status["selector"] == "envshard.dev/set=pong"


@pytest.mark.parametrize(
    "status",
    [
        {"observedGeneration": 2},
        {"updatedReplicas": 1},
        {"replicas": 3},
        {"readyReplicas": 1},
        {"replicas": 3, "updatedReplicas": 3, "readyReplicas": 3},
    ],
)
def test_stale_old_missing_or_surplus_shards_are_not_ready(status):
    assert verdict(Findings(Workload(deployment(**status))))[0] == "Progressing"


def test_a_wanted_gateway_must_be_ready_too_unless_there_are_no_shards():
    on = {"gateway": {"enabled": True}}
    shards, crashed = Workload(deployment()), short_of(pod(state=CRASH))
    assert verdict(Findings(shards), **on)[:2] == ("Progressing", "WaitingForGateway")
    assert verdict(Findings(shards, crashed), **on)[:2] == ("Degraded", "Crashed")
    assert verdict(Findings(shards, Workload(deployment(1))), **on)[0] == "Ready"
    empty = Findings(Workload(deployment(0)), crashed)
    assert verdict(empty, shards=0, **on)[:2] == ("Ready", "ScaledToZero")


def test_a_spec_that_was_not_applied_is_degraded_however_well_the_old_pods_are():
    found = Findings(Workload(deployment()), blocked=Problem("ApplyRefused", "why"))
    assert verdict(found) == ("Degraded", "ApplyRefused", "why")


@pytest.mark.parametrize(
    ("sick", "reason", "ending"),
    [
        (pod(state=CRASH), "Crashed", "exited with code 1: No module named 'x'"),
        (pod(state=BACKOFF, lastState=CRASH), "Crashed", "No module named 'x'"),
        (pod(state={"running": {}}, lastState=CRASH), "Crashed", "No module named 'x'"),
        (pod(field="initContainerStatuses", state=CRASH), "Crashed", "No module named 'x'"),
        (pod(state={"terminated": {"exitCode": 137, "reason": "OOMKilled"}}), "Crashed", "Killed"),
        (pod(state={"waiting": {"reason": "ErrImagePull"}}), "ImagePullFailed", "ErrImagePull"),
    ],
)
def test_a_pods_trouble_is_the_sets(sick, reason, ending):
    problem = short_of(sick).problem()
    assert problem.reason == reason
    assert problem.message.startswith("pod pong-a")
    assert problem.message.endswith(ending)


def test_a_long_log_keeps_its_end():
    end = {"terminated": {"exitCode": 1, "message": "noise\n" * 600 + "the cause"}}
    assert verdict(Findings(short_of(pod(state=end))))[2].endswith("the cause")


def test_pods_that_are_old_leaving_evicted_recovered_or_starting_are_no_trouble():
    old, leaving, evicted = (pod(state=CRASH) for _ in range(3))
    old["metadata"]["annotations"] = {}
    leaving["metadata"]["deletionTimestamp"] = "soon"
    evicted["status"]["phase"] = "Failed"
    recovered = pod(ready=True, lastState=CRASH)
    starting = pod(state={"waiting": {"reason": "ContainerCreating"}})
    assert short_of(old, leaving, evicted, recovered, starting).problem() is None


def test_a_failure_of_the_former_spec_is_not_held_against_the_fix():
    refused = [{"type": "ReplicaFailure", "status": "True", "message": "quota"}]
    assert short_of(updatedReplicas=1, conditions=refused).problem() == Problem(
        "PodsRefused", "quota"
    )
    assert short_of(conditions=refused, observedGeneration=2).problem() is None


def test_a_rollout_past_its_deadline_is_stalled():
    late = [{"type": "Progressing", "status": "False", "reason": "ProgressDeadlineExceeded"}]
    assert short_of(conditions=late).problem().reason == "Stalled"


def test_the_same_findings_later_give_the_same_status_and_only_a_flip_is_dated():
    parent, ready = shard_set(), Findings(Workload(deployment()))
    parent["status"] = derive(parent, ready, "then")
    assert derive(parent, ready, "now") == parent["status"]
    conditions = derive(parent, Findings(short_of()), "now")["conditions"]
    times = {each["type"]: each["lastTransitionTime"] for each in conditions}
    assert times == {"Ready": "now", "Progressing": "now", "Degraded": "then"}


def test_trouble_is_announced_once_for_each_spec():
    parent = shard_set()

    def announce(name):
        status = derive(parent, Findings(short_of(pod(name, state=CRASH))), "now")
        news, parent["status"] = event(parent, status, "now"), status
        return news and (news["type"], news["reason"])

    assert announce("pong-a") == ("Warning", "Crashed")
    assert announce("pong-b") is None
    parent["metadata"]["generation"] += 1
    assert announce("pong-c") == ("Warning", "Crashed")


def test_a_container_that_was_killed_for_memory_says_so_in_spite_of_its_log():
    killed = {"terminated": {"exitCode": 137, "reason": "OOMKilled", "message": "serving\n"}}
    assert "OOMKilled" in verdict(Findings(short_of(pod(state=BACKOFF, lastState=killed))))[2]


@pytest.mark.parametrize(
    ("refused", "state"), [("pong-new-x", "Degraded"), ("pong-old-x", "Progressing")]
)
def test_only_the_newest_replica_sets_refusal_counts(refused, state):
    conditions = [
        {"type": "Progressing", "message": 'ReplicaSet "pong-new" is progressing.'},
        {"type": "ReplicaFailure", "status": "True", "message": f'pods "{refused}" is forbidden'},
    ]
    assert verdict(Findings(short_of(conditions=conditions, updatedReplicas=1)))[0] == state
