"""What the operator does to a set's children. No set here has shards, so no test waits for pods."""

import pytest

from tests.cluster.kube import eventually, shard_set


def template(namespace, name):
    return namespace.get(f"deployment/{name}")["spec"]["template"]


def variable(namespace, name, wanted):
    variables = template(namespace, name)["spec"]["containers"][0]["env"]
    return next(each["value"] for each in variables if each["name"] == wanted)


def test_the_last_of_several_quick_edits_holds(namespace):
    namespace.apply(*(shard_set("quick", slotsPerShard=slots) for slots in range(1, 6)))
    namespace.ready("quick")
    assert namespace.get("ess/quick")["status"]["observedGeneration"] == 5
    assert "--slots=5" in template(namespace, "quick")["spec"]["containers"][0]["command"]


def test_children_that_are_edited_or_deleted_are_put_back(namespace):
    namespace.apply(shard_set("tamper"))
    namespace.ready("tamper")
    namespace.kubectl("rollout", "restart", "deployment/tamper")
    namespace.kubectl("set", "env", "deployment/tamper", "ENVSHARD_ENV=Other-v0")
    namespace.patch("service/tamper", spec={"selector": {"app": "other"}})
    namespace.patch("pdb/tamper", spec={"maxUnavailable": 0})
    namespace.wait("jsonpath={.spec.maxUnavailable}=25%", "pdb/tamper")
    namespace.wait(r"jsonpath={.spec.selector.envshard\.dev/set}=tamper", "service/tamper")
    eventually("the env", lambda: variable(namespace, "tamper", "ENVSHARD_ENV") == "CartPole-v1")
    assert namespace.get("service/tamper")["spec"]["selector"] == {"envshard.dev/set": "tamper"}
    kept = template(namespace, "tamper")["metadata"]["annotations"]
    assert "kubectl.kubernetes.io/restartedAt" in kept

    for child in ("deployment/tamper", "service/tamper", "pdb/tamper"):
        before = namespace.get(child)
        namespace.kubectl("delete", child, "--wait=false")
        namespace.wait("create", child)
        assert namespace.get(child)["metadata"]["uid"] != before["metadata"]["uid"]


def test_an_edited_token_is_kept_a_deleted_one_is_made_anew_and_both_roll_the_pods(namespace):
    namespace.apply(shard_set("edited"), shard_set("deleted"), shard_set("emptied"))
    namespace.ready("edited", "deleted", "emptied")
    before = {name: template(namespace, name) for name in ("edited", "deleted", "emptied")}
    old_token = namespace.token("deleted")

    namespace.patch("secret/edited-token", stringData={"token": "my-own"})
    namespace.patch("secret/emptied-token", data=None)
    namespace.kubectl("delete", "secret/deleted-token", "--wait=false")

    eventually("a rollout", lambda: template(namespace, "edited") != before["edited"])
    assert namespace.token("edited") == "my-own"
    eventually("a rollout", lambda: template(namespace, "deleted") != before["deleted"])
    assert namespace.token("deleted") != old_token
    namespace.wait("condition=Degraded", "ess/emptied")
    assert "TokenMissing" in namespace.kubectl("get", "ess/emptied")
    assert template(namespace, "emptied") == before["emptied"]


@pytest.mark.parametrize(
    ("name", "child", "create"),
    [
        ("a", "deployment/a", ["deployment", "a", "--image=localhost/none", "--replicas=0"]),
        ("b", "service/b", ["service", "clusterip", "b", "--tcp=80"]),
        ("c", "secret/c-token", ["secret", "generic", "c-token", "--from-literal=token=theirs"]),
        ("d", "service/d-gateway", ["service", "clusterip", "d-gateway", "--tcp=80"]),
    ],
)
def test_a_strangers_object_is_left_alone_and_the_status_says_why(namespace, name, child, create):
    namespace.kubectl("create", *create)
    namespace.apply(shard_set(name, gateway={"enabled": name == "d"}))
    namespace.wait("condition=Degraded", f"ess/{name}")
    complaint = f"{child.replace('/', ' ')} exists and is not this set's"
    assert complaint in namespace.kubectl("get", f"ess/{name}", "-o", "wide").lower()
    assert "envshard-operator" not in namespace.kubectl(
        "get", child, "--show-managed-fields", "-o", "yaml"
    )
    namespace.kubectl("delete", child)
    namespace.ready(name)


def test_the_longest_name_gets_all_its_children_and_they_go_with_it(namespace):
    name = "n" * 52
    namespace.apply(shard_set(name, gateway={"enabled": True}))
    namespace.wait("create", f"service/{name}-gateways")

    def children():
        listed = namespace.kubectl("get", "deployments,services,secrets,pdb", "-o", "name")
        return {line.replace(name, "NAME") for line in listed.split() if name in line}

    own = {
        "deployment.apps/NAME",
        "service/NAME",
        "secret/NAME-token",
        "secret/NAME-tls",
        "secret/NAME-snapshot-key",
        "poddisruptionbudget.policy/NAME",
    }
    assert children() == own | {
        "deployment.apps/NAME-gateway",
        "service/NAME-gateway",
        "service/NAME-gateways",
    }
    namespace.patch(f"ess/{name}", spec={"gateway": {"enabled": False}})
    eventually("the gateway to go", lambda: children() == own)
    namespace.kubectl("delete", f"ess/{name}")
    eventually("the children to go", lambda: not children())
