import copy
import json

import pytest

from envshard_operator import names
from envshard_operator.objects import manifests
from envshard_operator.objects.pods import Defaults, gateway_template, shard_template
from tests.operator.sets import DEFAULTS, SECRET, shard_set


def template(secret=SECRET, **spec):
    return shard_template(shard_set(**spec), secret, DEFAULTS)


def variables(pod):
    listed = pod["spec"]["containers"][0]["env"]
    return {each["name"]: each.get("value", each.get("valueFrom")) for each in listed}


def with_container(**fields):
    custom = {"spec": {"containers": [{"name": "envpod", **fields}]}}
    return template(podTemplate=custom)["spec"]["containers"][0]


def test_every_setting_reaches_the_shard():
    pod = template(
        env={"id": "m:f", "kwargs": {"a": 1}, "clientKwargs": ["b", "c"], "replayable": False},
        slotsPerShard=1,
        startTimeoutSeconds=2,
        stepTimeoutSeconds=3,
        leaseSeconds=4,
        idleSeconds=5,
        drainSeconds=6,
    )
    assert {name: value for name, value in variables(pod).items() if "ENVSHARD" in name} == {
        "ENVSHARD_ENV": "m:f",
        "ENVSHARD_KWARGS": '{"a": 1}',
        "ENVSHARD_HOST": "0.0.0.0",
        "ENVSHARD_PORT": "8000",
        "ENVSHARD_NO_AUTH": "false",
        "ENVSHARD_TWO_TOKENS": "true",
        "ENVSHARD_SECOND_TOKEN": {
            "secretKeyRef": {"name": "pong-token", "key": "second-token", "optional": True}
        },
        "ENVSHARD_TOKEN": {"secretKeyRef": {"name": "pong-token", "key": "token"}},
        "ENVSHARD_NAME": {"fieldRef": {"fieldPath": "metadata.name"}},
        "ENVSHARD_TERMINATION_LOG": "/dev/termination-log",
    }
    assert " ".join(pod["spec"]["containers"][0]["command"]) == (
        "envpod serve --slots=1 --start-timeout=2 --step-timeout=3 --lease=4 --idle=5 --drain=6 "
        "--client-kwargs=b,c --no-replay"
    )
    assert pod["spec"]["terminationGracePeriodSeconds"] == 16


def test_dollars_are_kept_from_the_kubelet():
    found = variables(template(env={"id": "$(HOME)", "kwargs": {"a": "$$x$"}}))
    assert found["ENVSHARD_ENV"] == "$$(HOME)"
    assert found["ENVSHARD_KWARGS"] == '{"a": "$$$$x$$"}'


def test_without_auth_there_is_no_token():
    found = variables(template(None, auth={"mode": "None"}))
    assert found["ENVSHARD_NO_AUTH"] == "true"
    assert "ENVSHARD_TOKEN" not in found


@pytest.mark.parametrize("build", [shard_template, gateway_template])
def test_another_token_is_another_template_and_never_shows_in_it(build):
    remade = SECRET | {"metadata": {"name": "pong-token", "uid": "other"}}
    edited = SECRET | {"data": {"token": "b3RoZXI="}}
    texts = {json.dumps(build(shard_set(), each, DEFAULTS)) for each in (SECRET, remade, edited)}
    assert len(texts) == 3
    assert not any(SECRET["data"]["token"] in text for text in texts)


def test_scaling_or_a_gateway_restarts_no_shard():
    assert template(shards=9, gateway={"enabled": True}) == template()


def test_the_gateway_restarts_for_another_env_but_not_for_more_shards():
    def gateway(**spec):
        return gateway_template(shard_set(**spec), SECRET, DEFAULTS)

    assert gateway(shards=9, slotsPerShard=1) == gateway() != gateway(env={"id": "Other-v0"})


def test_the_sets_image_comes_before_the_default():
    assert template()["spec"]["containers"][0]["image"] == DEFAULTS.image
    assert template(image="mine")["spec"]["containers"][0]["image"] == "mine"


def test_the_operators_pull_secrets_are_joined_with_the_templates():
    custom = shard_set(podTemplate={"spec": {"imagePullSecrets": [{"name": "b"}]}})
    pod = shard_template(custom, SECRET, Defaults("image", ("a",)))
    assert pod["spec"]["imagePullSecrets"] == [{"name": "a"}, {"name": "b"}]


def test_every_child_is_owned_and_in_the_sets_namespace():
    parent = shard_set()
    children = [
        manifests.token_secret(parent, "x"),
        *manifests.shards(parent, SECRET, DEFAULTS),
        *manifests.gateway(parent, SECRET, DEFAULTS),
    ]
    assert all(names.owns(parent, child) for child in children)
    assert {child["metadata"]["namespace"] for child in children} == {"team"}
    namesake = parent | {"metadata": parent["metadata"] | {"uid": "later"}}
    assert not any(names.owns(namesake, child) for child in children)


def test_no_template_can_leave_its_namespace_or_change_its_selector():
    labels = {names.SET_LABEL: "other", names.GATEWAY_LABEL: "other", "mine": "kept"}
    custom = {"metadata": {"namespace": "other", "labels": labels}}
    parent = shard_set(podTemplate=custom, gateway={"podTemplate": custom})
    for build, label in (shard_template, names.SET_LABEL), (gateway_template, names.GATEWAY_LABEL):
        metadata = build(parent, SECRET, DEFAULTS)["metadata"]
        assert "namespace" not in metadata
        expected = {label: "pong", "mine": "kept", names.MANAGED_BY_LABEL: names.MANAGER}
        assert metadata["labels"] == expected


def test_the_gateway_finds_the_shards_by_dns():
    (container,) = gateway_template(shard_set(), SECRET, DEFAULTS)["spec"]["containers"]
    assert container["command"][:3] == ["envpod", "gateway", "dns://pong.team.svc:8000"]


def test_a_template_adds_to_the_container_and_may_add_another():
    containers = [{"name": "sidecar", "image": "s"}, {"name": "envpod", "workingDir": "/w"}]
    pod = template(podTemplate={"spec": {"containers": containers}})
    generated = template()["spec"]["containers"][0]
    assert pod["spec"]["containers"] == [generated | {"workingDir": "/w"}, containers[0]]


def test_a_variable_or_a_volume_of_the_same_name_is_replaced_whole():
    variable = {"name": "OMP_NUM_THREADS", "valueFrom": {"resourceFieldRef": {}}}
    found = with_container(env=[variable])["env"]
    assert [each for each in found if each["name"] == variable["name"]] == [variable]
    volume = {"name": "tmp", "persistentVolumeClaim": {"claimName": "big"}}
    assert template(podTemplate={"spec": {"volumes": [volume]}})["spec"]["volumes"][0] == volume


def test_a_volume_can_be_mounted_twice():
    mounts = with_container(volumeMounts=[{"name": "tmp", "mountPath": "/scratch"}])["volumeMounts"]
    assert [each["mountPath"] for each in mounts if each["name"] == "tmp"] == ["/tmp", "/scratch"]


def test_a_probe_can_be_tuned_or_given_another_action():
    assert "httpGet" in with_container(livenessProbe={"periodSeconds": 1})["livenessProbe"]
    assert "httpGet" not in with_container(livenessProbe={"exec": {}})["livenessProbe"]


def test_null_removes_a_field_and_other_lists_are_replaced():
    custom = {"spec": {"securityContext": {"runAsUser": None}, "topologySpreadConstraints": []}}
    spec = template(podTemplate=custom)["spec"]
    assert spec["securityContext"].keys() == {"runAsNonRoot", "runAsGroup", "seccompProfile"}
    assert spec["topologySpreadConstraints"] == []


@pytest.mark.parametrize("nonsense", ["text", {"name": "envpod"}, [1], [{"name": []}], [{}]])
def test_nonsense_in_a_template_is_left_for_the_api_server_to_refuse(nonsense):
    found = template(podTemplate={"spec": {"containers": nonsense}})["spec"]["containers"]
    assert (found[1:] if isinstance(nonsense, list) else found) == nonsense


def test_the_set_is_left_as_it_was():
    parent = shard_set(podTemplate={"spec": {"volumes": [{"name": "v"}]}})
    before = copy.deepcopy(parent)
    manifests.shards(parent, SECRET, DEFAULTS)
    assert parent == before


def test_settings_are_flags_so_that_an_image_refuses_those_that_it_lacks():
    env = {"id": "a", "concurrency": 8, "snapshots": "EveryStep", "reuse": False}
    key = {"metadata": {"name": "mine", "uid": "u"}, "data": {"key": "a2V5"}}
    pod = shard_template(shard_set(env=env), SECRET, DEFAULTS, key)
    flags = pod["spec"]["containers"][0]["command"][2:]
    assert flags[6:] == ["--concurrency=8", "--snapshots=step", "--no-reuse"]
    source = variables(pod)["ENVSHARD_SNAPSHOT_KEY"]
    assert source == {"secretKeyRef": {"name": "mine", "key": "key"}}


def test_switches_at_their_defaults_change_no_pod():
    defaults = {"vectorized": False, "reuse": True}
    assert template(env={"id": "a", **defaults}) == template(env={"id": "a"})


def test_default_requests_fill_only_what_the_set_leaves_open():
    defaults = Defaults("i", requests={"cpu": 1, "memory": "1Gi", "ephemeral-storage": "2Gi"})
    own = {"requests": {"cpu": 3}, "limits": {"memory": "500Mi"}}
    (container,) = shard_template(shard_set(resources=own), SECRET, defaults)["spec"]["containers"]
    assert container["resources"] == own | {"requests": {"cpu": 3, "ephemeral-storage": "2Gi"}}


def test_the_user_can_be_left_to_the_platform():
    pod = shard_template(shard_set(), SECRET, Defaults("i", platform_user=True))["spec"]
    assert pod["securityContext"].keys() == {"runAsNonRoot", "seccompProfile"}


def test_a_gateway_overlaps_with_its_successor():
    strategy = manifests.gateway(shard_set(), SECRET, DEFAULTS)[0]["spec"]["strategy"]
    assert strategy["rollingUpdate"] == {"maxSurge": 1, "maxUnavailable": 0}


def test_the_headless_port_is_declared_as_tcp_and_keeps_its_name():
    (port,) = manifests.shards(shard_set(), SECRET, DEFAULTS)[1]["spec"]["ports"]
    assert (port["name"], port["appProtocol"]) == ("http", "tcp")
