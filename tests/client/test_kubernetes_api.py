"""A client outside the cluster, whose way to its shard is a mock API server's proxy."""

import base64
import json
import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import pytest

import envshard
from envshard.kube.api import KubernetesApi
from envshard.net.proxies import is_exempt
from tests.support.api_server import POD, TARGET, ApiServer, ForwardProxy, kubeconfig
from tests.support.shards import free_port, wait_until

PUPPET = "tests.support.envs:Puppet", "--no-replay"


@pytest.fixture(scope="module")
def shard(module_shards):
    return module_shards.start(*PUPPET, variables={"ENVSHARD_NAME": POD}).ready()


@pytest.fixture
def api(shard, tmp_path, monkeypatch):
    for name in ("HTTP_PROXY", "NO_PROXY", "http_proxy", "no_proxy"):
        monkeypatch.delenv(name, raising=False)
    with ApiServer(shard) as server:
        monkeypatch.setenv("KUBECONFIG", kubeconfig(tmp_path / "config", server.url))
        yield server


def assert_episode_outlives(disturb):
    with envshard.connect(TARGET) as pool, ThreadPoolExecutor() as threads:
        env = pool.env()
        env.reset()
        steps = disturb(lambda: threads.submit(env.step, 0))
        assert steps.result()[0] == 1
        assert (pool.stats.lost, pool.stats.reconnects) == (0, 1)


@pytest.mark.parametrize("failure", [401, 403, 404, 503, "hang up"])
def test_trouble_on_the_way_to_a_shard_is_not_its_death(api, monkeypatch, failure):
    monkeypatch.setattr("envshard.core.recovery.fleet.SILENT_SECONDS", 0.0)
    monkeypatch.setattr("envshard.core.recovery.fleet._REFUSED_SECONDS_UNREPLAYABLE", 0.0)

    def disturb(step):
        api.change(failure=failure)
        stepping = step()
        wait_until(lambda: api.refusals > 20)
        api.failure = None
        return stepping

    assert_episode_outlives(disturb)


def jwt(subject):
    claims = json.dumps({"sub": subject, "exp": time.time() + 3600}).encode()
    return f"e30.{base64.urlsafe_b64encode(claims).decode().rstrip('=')}.x"


@pytest.mark.parametrize("kind", ["tokenFile", "exec", "oidc"])
def test_a_credential_that_is_refused_is_read_again(api, tmp_path, kind):
    def issue(token):
        (file := tmp_path / "token").write_text(f"{token}\n")
        version = "client.authentication.k8s.io/v1"
        answer = {"apiVersion": version, "kind": "ExecCredential", "status": {"token": token}}
        (tmp_path / "answer").write_text(json.dumps(answer))
        user = {
            "tokenFile": {"tokenFile": str(file)},
            "exec": {"exec": {"apiVersion": version, "command": "cat", "args": ["answer"]}},
            "oidc": {"auth-provider": {"name": "oidc", "config": {"id-token": token}}},
        }
        kubeconfig(tmp_path / "config", api.url, user[kind])
        api.change(token=token)

    issue(jwt("first"))
    assert_episode_outlives(lambda step: issue(jwt("second")) or step())


@pytest.mark.parametrize(
    ("command", "cause"),
    [(["/absent-plugin"], "No such file"), ([sys.executable, "-c", "exit('log in')"], "log in")],
)
def test_an_exec_plugin_that_fails_is_named_as_the_cause(api, tmp_path, command, cause):
    plugin = {"apiVersion": "client.authentication.k8s.io/v1", "installHint": "get it here"}
    plugin |= {"command": command[0], "args": command[1:]}
    kubeconfig(tmp_path / "config", api.url, {"exec": plugin})
    with pytest.raises(envshard.AuthError, match=f"exec plugin .* failed: .*{cause}.*get it here"):
        envshard.connect(TARGET)


def test_an_exec_plugin_that_hangs_while_renewing_is_named_as_the_cause(api, tmp_path, monkeypatch):
    kubernetes = KubernetesApi()
    monkeypatch.setattr("envshard.kube.api._PLUGIN_SECONDS", 2)
    os.mkfifo(login := tmp_path / "login")
    plugin = {"apiVersion": "client.authentication.k8s.io/v1", "command": "cat", "args": ["login"]}
    kubeconfig(tmp_path / "config", api.url, {"exec": plugin})
    api.change(token="second")
    with pytest.raises(ConnectionError, match="exec plugin does not return"):
        kubernetes.get("/", "", "")
    login.write_text("")  # Lets the plugin end.


def test_an_exec_plugin_runs_once_for_a_token_with_minutes_left_and_its_prompt_shows(
    api, tmp_path, capfd
):
    version, soon = "client.authentication.k8s.io/v1", datetime.now(UTC) + timedelta(minutes=2)
    status = {"token": "first", "expirationTimestamp": f"{soon:%Y-%m-%dT%H:%M:%SZ}"}
    (tmp_path / "answer").write_text(json.dumps({"apiVersion": version, "status": status}))
    plugin = {
        "apiVersion": version,
        "command": "sh",
        "args": ["-c", "printf Code: >&2; cat answer"],
    }
    kubeconfig(tmp_path / "config", api.url, {"exec": plugin})
    with envshard.connect(TARGET) as pool:
        pool.env().reset()
    assert capfd.readouterr().err.count("Code:") == 1


def test_in_a_pod_the_users_own_kubeconfig_comes_first_and_may_impersonate(
    api, tmp_path, monkeypatch
):
    monkeypatch.delenv("KUBECONFIG")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
    (tmp_path / ".kube").mkdir()
    user = {"token": "first", "as": "ada", "as-groups": ["rl"]}
    kubeconfig(tmp_path / ".kube/config", api.url, user)
    KubernetesApi().get("/", "", "")
    assert [api.last_headers[f"Impersonate-{each}"] for each in ("User", "Group")] == ["ada", "rl"]
    kubeconfig(tmp_path / ".kube/config", api.url, user | {"as-groups": ["a", "b"]})
    with pytest.raises(envshard.Unavailable, match="as-groups"):
        KubernetesApi()


def test_a_refused_credential_does_not_lead_to_the_cluster_that_is_current_now(
    api, tmp_path, monkeypatch
):
    first = kubeconfig(tmp_path / "first", f"http://127.0.0.1:{free_port()}", name="other")
    monkeypatch.setenv("KUBECONFIG", f"{tmp_path / 'config'}:{first}")
    kubernetes = KubernetesApi()
    kubeconfig(tmp_path / "config", api.url, {"token": "second"})
    monkeypatch.setenv("KUBECONFIG", f"{first}:{tmp_path / 'config'}")
    api.change(token="second")
    assert kubernetes.get("/", "", "")["spec"]


def test_of_several_kubeconfigs_the_first_chooses_the_context(api, tmp_path, monkeypatch):
    (tmp_path / "empty").touch()
    other = kubeconfig(tmp_path / "other", f"http://127.0.0.1:{free_port()}", name="other")
    files = [tmp_path / "absent", tmp_path / "empty", tmp_path / "config", other]
    monkeypatch.setenv("KUBECONFIG", ":".join(map(str, files)))
    envshard.connect(TARGET, timeout=10).close()


@pytest.mark.parametrize("origin", ["proxy-url", "HTTP_PROXY"])
def test_a_proxy_is_used_with_its_credentials(api, tmp_path, monkeypatch, origin):
    with ForwardProxy(api) as proxy:
        url = proxy.url.replace("//", "//ada:p%40ss@")
        cluster = {"proxy-url": url} if origin == "proxy-url" else {}
        monkeypatch.setenv(*(("NO_PROXY", "*") if cluster else (origin, url)))
        kubeconfig(tmp_path / "config", "http://api.invalid:6443", **cluster)
        with envshard.connect(TARGET) as pool:
            pool.env().reset()
        assert proxy.seen == {("api.invalid:6443", "Basic YWRhOnBAc3M=")}


def test_no_proxy_is_followed(api, tmp_path, monkeypatch):
    with ForwardProxy(api) as proxy:
        monkeypatch.setenv("HTTP_PROXY", proxy.url)
        monkeypatch.setenv("NO_PROXY", "other.invalid,127.1")
        # Linux reads this as 127.0.0.1, and no rule for loopback knows that.
        kubeconfig(tmp_path / "config", api.url.replace("127.0.0.1", "127.1"))
        envshard.connect(TARGET).close()
        assert not proxy.seen


@pytest.mark.parametrize(
    ("host", "exempt", "others"),
    [
        ("k8s.corp.test", "corp.test .corp.test *.corp.test K8S.corp.test:443 *", "orp.test a:443"),
        ("corp.test", "corp.test", ".corp.test corp.test:80"),
        ("10.1.2.3", "10.0.0.0/8 10.1.2.3 10.1.2.3:443", "10.2.0.0/16 2.3 10.1.2.3:80"),
        ("fd00::1", "fd00::/8 fd00::1 [fd00::1]:443", "10.0.0.0/8"),
    ],
)
def test_no_proxy_is_read_as_kubectl_reads_it(host, exempt, others):
    assert all(is_exempt(host, 443, f"x.test, {entry}") for entry in exempt.split())
    assert not any(is_exempt(host, 443, entry) for entry in others.split())


def test_a_proxy_of_another_scheme_is_refused_by_name_and_without_its_password(api, tmp_path):
    kubeconfig(tmp_path / "config", api.url, **{"proxy-url": "socks5://ada:secret@127.0.0.1:1"})
    with pytest.raises(envshard.Unavailable, match="proxy-url names a socks5:// proxy") as error:
        envshard.connect(TARGET)
    assert "secret" not in str(error.value)


def test_discovery_outlives_an_error_and_says_when_the_set_has_been_deleted(api, shards):
    api.shard = shards.start(PUPPET[0], variables={"ENVSHARD_NAME": POD}).ready()
    with envshard.connect(TARGET) as pool:
        env = pool.env()
        env.reset()
        api.change(failure=404)
        wait_until(lambda: api.refusals > 5)
        api.shard.kill()
        api.change(failure=None, has_pod=False, has_set=False)
        with pytest.raises(envshard.Unavailable, match=f"EnvShardSet {TARGET} has been deleted"):
            env.step(0)
