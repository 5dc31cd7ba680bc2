"""The chart's dashboard and alerts, in a real Prometheus."""

import json
import subprocess
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlencode
from urllib.request import urlopen

import pytest
import yaml

import envshard
from tests.cluster.kube import SYSTEM, eventually, shard_set
from tests.cluster.relay import kubectl_proxy
from tests.cluster.test_chart import render
from tests.support.shards import free_port

VALUES = "{podMonitor: {enabled: true}, dashboard: {enabled: true}, alerts: {enabled: true}}"
BEGIN_AN_EPISODE = """
import os, urllib.request as web
headers = {"X-Envshard-Token": os.environ["ENVSHARD_TOKEN"], "Content-Type": "application/json"}
web.urlopen(web.Request("http://127.0.0.1:8000/v1/episodes", b"{}", headers))
"""


def targets_of(monitor, namespace, address):
    """What the Prometheus Operator makes of a PodMonitor, but by way of the API server's proxy."""
    spec, where = monitor["spec"], namespace if "namespaceSelector" in monitor["spec"] else SYSTEM
    selector = [each["key"] for each in spec["selector"].get("matchExpressions", [])]
    selector += (f"{key}={value}" for key, value in spec["selector"].get("matchLabels", {}).items())
    (endpoint,) = spec["podMetricsEndpoints"]
    for pod in json.loads(where.kubectl("get", "pods", "-l", ",".join(selector), "-ojson"))[
        "items"
    ]:
        name, ports = pod["metadata"]["name"], pod["spec"]["containers"][0]["ports"]
        (port,) = [each["containerPort"] for each in ports if each["name"] == endpoint["port"]]
        labels = {
            key.replace(".", "_").replace("/", "_"): pod["metadata"]["labels"][key]
            for key in spec.get("podTargetLabels", [])
        }
        path = f"/api/v1/namespaces/{where.name}/pods/{name}:{port}/proxy{endpoint['path']}"
        labels |= {"namespace": where.name, "pod": name, "__metrics_path__": path}
        yield {"targets": [address], "labels": labels}


@pytest.fixture(scope="module")
def prometheus(namespace, tmp_path_factory):
    """Gives the results of a query. Each one first points it at the pods that there are now."""
    objects, folder = render(VALUES, "envshard"), tmp_path_factory.mktemp("prometheus")
    (rules,) = [each["spec"] for each in objects if each["kind"] == "PrometheusRule"]
    monitors = [each for each in objects if each["kind"] == "PodMonitor"]
    job = {"job_name": "envshard", "file_sd_configs": [{"files": ["targets.json"]}]}
    often = {"scrape_interval": "1s", "evaluation_interval": "1s"}
    config = {"global": often, "scrape_configs": [job], "rule_files": ["rules.yml"]}
    for name, content in (("prometheus.yml", config), ("rules.yml", rules)):
        (folder / name).write_text(yaml.safe_dump(content))
    listening = f"127.0.0.1:{free_port()}"

    def ask(query):
        targets = [target for each in monitors for target in targets_of(each, namespace, address)]
        (new := folder / "new").write_text(json.dumps(targets))
        new.rename(folder / "targets.json")
        with (
            suppress(OSError),
            urlopen(f"http://{listening}/api/v1/query?{urlencode({'query': query})}") as response,
        ):
            return [
                each for each in json.load(response)["data"]["result"] if each["value"][1] != "NaN"
            ]

    command = "prometheus", "--config.file=prometheus.yml", "--storage.tsdb.path=data"
    flags = f"--web.listen-address={listening}", "--log.level=error"
    # It starts first, since its alert takes two minutes.
    namespace.apply(shard_set("broken", 1, podTemplate={"spec": {"nodeSelector": {"no": "node"}}}))
    namespace.apply(
        shard_set("watched", 1, gateway={"enabled": True}, leaseSeconds=3), shard_set("zero")
    )
    with kubectl_proxy() as address, subprocess.Popen([*command, *flags], cwd=folder) as process:
        try:
            eventually("Prometheus", lambda: ask("envshard_set_shards{set='broken'}"))
            namespace.ready("watched", "zero")
            yield ask
        finally:
            process.kill()
    namespace.kubectl("delete", "ess/watched", "ess/broken", "ess/zero")


def alerts(prometheus, about, state="firing"):
    found = prometheus(f"ALERTS{{alertstate='{state}'}}")
    assert found is not None
    return {each["metric"]["alertname"] for each in found if about in json.dumps(each["metric"])}


def test_every_query_of_the_dashboard_returns_data(namespace, prometheus):
    (config_map,) = [each for each in render(VALUES) if each["kind"] == "ConfigMap"]
    panels = json.loads(config_map["data"]["envshard.json"])["panels"]
    queries = [target["expr"] for panel in panels for target in panel["targets"]]
    variables = {"$namespace": namespace.name, "$set": "watched", "$__rate_interval": "1m"}
    with envshard.connect(namespace.target("watched")) as pool:
        (envs := pool.vector(1)).reset()
        for query in queries:
            for variable, value in variables.items():
                query = query.replace(variable, value)
            eventually(query, lambda q=query: [envs.step([0]) for _ in range(20)] and prometheus(q))
    assert len(queries) > 10 and prometheus("envshard_no_such_metric") == []


def test_a_rollout_fires_nothing_and_each_incident_fires_its_alert(namespace, prometheus):
    def scraped(pod):
        eventually(
            "scrapes",
            lambda: prometheus(f"count_over_time(envshard_draining{{pod='{pod}'}}[1m]) > 2"),
        )
        return pod

    def only(label):
        return eventually(
            "one pod", lambda: len(pods := namespace.pods("watched", label)) == 1 and pods[0]
        )

    namespace.patch("ess/watched", spec={"idleSeconds": 901})
    namespace.ready("watched")
    shard, gateway = scraped(only("set")), scraped(only("gateway"))
    ever = prometheus("count_over_time(ALERTS{alertstate='firing'}[1h])")
    assert [each for each in ever if "watched" in str(each) or '"zero"' in json.dumps(each)] == []

    namespace.kubectl("exec", gateway, "--", "python", "-c", BEGIN_AN_EPISODE)
    namespace.crash(gateway)
    eventually("a restart", lambda: alerts(prometheus, gateway) == {"EnvShardPodRestarted"})
    eventually("its episode", lambda: prometheus("envshard_gateway_adopted_total == 1"))
    namespace.crash(shard)
    eventually("a restart", lambda: alerts(prometheus, shard) == {"EnvShardPodRestarted"})
    eventually("no shard", lambda: alerts(prometheus, "broken") == {"EnvShardNoShardReady"})
    assert alerts(prometheus, '"zero"') == set()


def test_each_alert_fires_for_its_fault_and_not_otherwise(tmp_path):
    (rules,) = [each["spec"] for each in render(VALUES) if each["kind"] == "PrometheusRule"]
    (tmp_path / "rules.yml").write_text(yaml.safe_dump(rules))
    cases, tests = yaml.safe_load(Path(__file__).with_name("alerts.yaml").read_text()), []
    assert list(cases) == [rule["alert"] for rule in rules["groups"][0]["rules"]]
    for alert, case in cases.items():
        for state, count in (("faulty", 1), ("well", 0)):
            firing = f'count(ALERTS{{alertname="{alert}", alertstate="firing"}}) or vector(0)'
            samples = [{"labels": "{}", "value": count}]
            series = [{"series": name, "values": values} for name, values in case[state].items()]
            check = {"expr": firing, "eval_time": "30m", "exp_samples": samples}
            tests.append({"interval": "1m", "input_series": series, "promql_expr_test": [check]})
    (tmp_path / "tests.yml").write_text(
        yaml.safe_dump({"rule_files": ["rules.yml"], "tests": tests})
    )
    subprocess.run(["promtool", "test", "rules", "tests.yml"], cwd=tmp_path, check=True)
