"""What crosses the pod network, with TLS and without."""

import signal
import subprocess
from contextlib import contextmanager

import pytest

import envshard
from tests.cluster.kube import eventually, shard_set
from tests.cluster.programs import Script, trainer_pod
from tests.support.certificates import issue

MARK = "an-observation-4711"
TLS, NO_TLS = {"enabled": True}, {"enabled": False}


@pytest.fixture(scope="module")
def pod(namespace, witness):
    """Evaluates Python in a pod."""
    witness("clear", {"mark": MARK}, gateway=TLS, tls=NO_TLS)
    witness("usual", {"mark": MARK}, gateway=TLS)
    witness("sealed", {"mark": MARK}, gateway=TLS, tls=TLS)
    with trainer_pod(namespace, "both", "researcher") as python, Script(python, "caller") as script:
        namespace.ready("clear", "usual", "sealed")
        yield script.ask
    namespace.kubectl("delete", "ess/clear", "ess/usual", "ess/sealed")


@contextmanager
def capture(path):
    """Of the bridge that hack/cluster's pods are on."""
    command = (
        "nsenter",
        "--net=/proc/1/ns/net",
        "tcpdump",
        "-icni0",
        "-U",
        "--immediate-mode",
        "-w-",
    )
    with (
        path.open("wb") as file,
        subprocess.Popen(command, stdout=file, stderr=subprocess.PIPE, text=True) as tcpdump,
    ):
        try:
            assert "listening" in tcpdump.stderr.readline()
            yield
        finally:
            tcpdump.send_signal(signal.SIGINT)


@pytest.mark.parametrize("name", ["clear", "usual", "sealed"])
def test_a_capture_holds_the_token_and_an_observation_only_without_tls(
    namespace, pod, tmp_path, name
):
    token, ca = namespace.token(name), namespace.get(f"ess/{name}")["status"].get("ca")
    gateway = f"http{'s' if ca else ''}://{name}-gateway.{namespace.name}.svc:8000"
    with capture(path := tmp_path / "packets"):
        assert MARK in str(pod(f"envshard.connect({namespace.target(name)!r}).env().reset()"))
        assert MARK in str(pod(f"post('{gateway}/v1/episodes', {token!r}, {ca!r})"))
        with envshard.connect(namespace.target(name)) as through_the_proxy:
            assert through_the_proxy.env().reset()[0]["kwargs"] == {"mark": MARK}
        pod(f"post('http://{name}:8000/metrics?the-last-packet', '')")
        eventually("the last packet", lambda: b"the-last-packet" in path.read_bytes())
    seen = [each.encode() in path.read_bytes() for each in (token, MARK)]
    assert seen == [name == "clear"] * 2
    assert namespace.metric(namespace.pods(name)[0], "resets_total") >= 3


def test_a_wrong_ca_is_refused_with_the_reason(namespace, pod, tmp_path):
    pod(f"__import__('pathlib').Path('/tmp/ca').write_text({issue(tmp_path).read_text()!r})")
    said = pod(f"envshard.connect({namespace.target('sealed')!r}, ca='/tmp/ca')")
    assert "AuthError" in said and "not trusted (unable to get local issuer" in said


def test_a_renewal_restarts_no_pod_and_breaks_no_stream(namespace, pod):
    pods, before = namespace.pods("sealed"), pod("certificate('sealed')")
    pod(f"(env := (pool := envshard.connect({namespace.target('sealed')!r})).env()).reset()")
    namespace.patch("configmap/sealed-tls", data={"tls.crt": "due"})
    namespace.kubectl("annotate", "ess/sealed", "nudge=1")
    eventually(
        "a new one", lambda: namespace.get("configmap/sealed-tls")["data"]["tls.crt"] != "due"
    )

    def is_served():  # The kubelet would otherwise take up to two minutes.
        namespace.kubectl("annotate", "--overwrite", f"pod/{pods[0]}", f"nudge={next(nudges)}")
        return (now := pod("certificate('sealed')")) != before and "BEGIN" in now

    nudges = iter(range(10**6))
    eventually("the shard to serve it", is_served)
    assert pod("[env.step(0)[2], pool.stats == envshard.Stats()]") == [True, True]
    assert MARK in str(pod(f"envshard.connect({namespace.target('sealed')!r}).env().reset()"))
    assert namespace.pods("sealed") == pods


def test_a_running_set_takes_a_certificate_from_a_secret_under_its_trainer(
    namespace, pod, tmp_path
):
    namespace.apply(shard_set("given", 1, tls=NO_TLS))
    namespace.ready("given")
    pod(f"(env := (pool := envshard.connect({namespace.target('given')!r})).env()).reset(seed=0)")
    namespace.patch("ess/given", spec={"tls": TLS | {"secretName": "issued"}})
    namespace.wait("jsonpath={.status.conditions[2].reason}=CertificateMissing", "ess/given")
    ca = issue(tmp_path, f"DNS:given.{namespace.name}.svc")
    files = (f"--from-file={tmp_path / each}" for each in ("ca.crt", "tls.crt", "tls.key"))
    namespace.kubectl("create", "secret", "generic", "issued", "--type=kubernetes.io/tls", *files)
    namespace.ready("given")
    assert namespace.get("ess/given")["status"]["ca"] == ca.read_text()
    eventually("the plain pod to leave", lambda: len(namespace.pods("given")) == 1)
    assert pod("[env.step(0)[1], pool.stats.lost]") == [1, 0]
    namespace.kubectl("delete", "ess/given")


def test_a_client_goes_back_to_plain_text_only_if_it_has_never_used_tls(namespace, pod):
    def roll(**spec):
        before = namespace.pods("wavering")
        namespace.patch("ess/wavering", spec=spec)
        namespace.wait("delete", *(f"pod/{name}" for name in before))

    namespace.apply(shard_set("wavering", 1, drainSeconds=5, tls=NO_TLS))
    namespace.ready("wavering")
    target = namespace.target("wavering")
    with envshard.connect(target, wait_timeout=120) as pool, pool.env() as env:
        env.reset(seed=0)
        namespace.patch("ess/wavering", spec={"tls": TLS | {"secretName": "never-issued"}})
        namespace.crash(*namespace.pods("wavering"))  # A failure makes the client read the set.
        assert env.step(0)[1] == 1
        roll(tls=NO_TLS | {"secretName": None}, leaseSeconds=30)
        assert env.step(1)[1] == 1
        roll(tls=None)
        assert env.step(0)[1] == 1 and not pool.stats.lost
        pod(f"(env := envshard.connect({target!r}, wait_timeout=120).env()).reset()")
        roll(tls=NO_TLS)
        with pytest.raises(envshard.AuthError, match="no longer has TLS"):
            env.step(1)
        assert "no longer has TLS" in pod("env.step(0)")
    namespace.kubectl("delete", "ess/wavering")
