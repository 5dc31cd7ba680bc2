"""The chart's values. It is here, although it needs no cluster, because it needs helm."""

import pytest
import yaml

from tests.cluster.kube import Refused, run


def render(values, release="r", kubernetes="1.34.0"):
    options = "--values", "-", "--no-hooks", f"--kube-version={kubernetes}"
    text = run("helm", "template", release, "charts/envshard", *options, stdin=values)
    return [each for each in yaml.safe_load_all(text) if each]


def only(kind, values):
    (found,) = [each for each in render(values) if each["kind"] == kind]
    return found


def test_by_default_no_trainer_role_reads_secrets_and_there_is_no_pod_monitor():
    assert sorted((each["kind"], each["metadata"]["name"]) for each in render("")) == [
        ("ClusterRole", "r-operator"),
        ("ClusterRole", "r-researcher"),
        ("ClusterRole", "r-trainer"),
        ("ClusterRoleBinding", "r-operator"),
        ("CustomResourceDefinition", "envshardsets.envshard.dev"),
        ("Deployment", "r-operator"),
        ("Role", "r-operator-lease"),
        ("RoleBinding", "r-operator-lease"),
        ("ServiceAccount", "r-operator"),
        ("ValidatingAdmissionPolicy", "envshard-no-downgrade"),
        ("ValidatingAdmissionPolicy", "r-pod-templates"),
        ("ValidatingAdmissionPolicyBinding", "envshard-no-downgrade"),
        ("ValidatingAdmissionPolicyBinding", "r-pod-templates"),
    ]


def test_images_and_pull_secrets_reach_the_operator():
    values = """
        image: {repository: localhost/e, tag: 20260101}
        shardImage: localhost/s:1
        imagePullSecrets: [{name: own}]
        shardImagePullSecrets: [{name: theirs}]
    """
    pod = only("Deployment", values)["spec"]["template"]["spec"]
    assert pod["imagePullSecrets"] == [{"name": "own"}]
    (container,) = pod["containers"]
    assert container["image"] == "localhost/e:20260101"
    assert {"--shard-image=localhost/s:1", "--pull-secret=theirs"} < set(container["args"])


def test_the_pod_monitor_selects_the_shards_of_the_watched_namespaces():
    values = "{podMonitor: {enabled: true, labels: {release: p}}, watchNamespaces: [a]}"
    (monitor,) = [each for each in render(values) if each["metadata"]["name"] == "r-shards"]
    assert monitor["metadata"]["labels"]["release"] == "p"
    assert monitor["spec"]["namespaceSelector"] == {"matchNames": ["a"]}
    assert monitor["spec"]["selector"]["matchExpressions"][0]["key"] == "envshard.dev/set"


@pytest.mark.parametrize(
    ("values", "named"),
    [
        ("watchNamespace: [a]", "watchNamespace"),
        ("watchNamespaces: ['*']", "watchNamespaces"),
        ("image: {tag: 1.5}", "tag"),
        ("shardRequests: {memory: 1 GB}", "shardRequests"),
        ("logLevel: loud", "logLevel"),
        ("imagePullSecrets: [plain]", "imagePullSecrets"),
    ],
)
def test_a_bad_value_is_refused_by_name(values, named):
    with pytest.raises(Refused, match=named):
        render(values)


def test_a_network_policy_admits_the_namespace_also_with_the_values_of_an_earlier_chart():
    pod = only("Deployment", "networkPolicy: {enabled: true, from: null}")["spec"]["template"][
        "spec"
    ]
    assert '"from":[{"podSelector":{}},' in pod["containers"][0]["args"][-1]


def test_kubernetes_without_admission_policies_gets_none():
    kinds = {each["kind"] for each in render("admission: {enabled: true}", kubernetes="1.29.4-eks")}
    assert "Deployment" in kinds and not any("Admission" in each for each in kinds)
