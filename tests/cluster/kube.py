"""The test cluster, driven as a user drives it: with kubectl and helm."""

import base64
import json
import os
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parents[2]
PATIENCE = 120


def setting(name: str) -> str:
    if not os.environ.get(name):
        raise RuntimeError(f"{name} is not set; run make test-cluster, or see hack/test-cluster")
    return os.environ[name]


def image(suffix: str = "") -> str:
    return setting("ENVSHARD_TEST_IMAGE") + suffix


def kubeconfig() -> str:
    return setting("ENVSHARD_TEST_KUBECONFIG")


class Refused(Exception):
    """kubectl or helm failed."""


def run(program: str, *args: str, stdin: str = "") -> str:
    command = [program, "--kubeconfig", kubeconfig(), *args]
    done = subprocess.run(command, input=stdin, capture_output=True, text=True, cwd=ROOT)
    if done.returncode:
        raise Refused(done.stderr)
    return done.stdout


def eventually(what: str, check: Callable):
    """The first true result of `check`."""
    deadline = time.monotonic() + PATIENCE
    while not (result := check()):
        assert time.monotonic() < deadline, f"waited {PATIENCE} s for {what}"
        time.sleep(0.3)
    return result


def shard_set(name: str, shards: int | None = 0, env: str | dict = "CartPole-v1", **spec) -> dict:
    spec |= {} if shards is None else {"shards": shards}
    env = {"id": env} if isinstance(env, str) else env
    return {
        "apiVersion": "envshard.dev/v1alpha1",
        "kind": "EnvShardSet",
        "metadata": {"name": name},
        "spec": {"env": env, **spec},
    }


@dataclass(frozen=True)
class Namespace:
    name: str

    def create(self, level: str = "restricted") -> "Namespace":
        """Makes it, for pods of that level only."""
        labels = {"pod-security.kubernetes.io/enforce": level}
        metadata = {"name": self.name, "labels": labels}
        self.apply({"apiVersion": "v1", "kind": "Namespace", "metadata": metadata})
        return self

    def remove(self) -> None:
        self.kubectl("delete", "namespace", self.name, "--wait=false", "--ignore-not-found")

    def kubectl(self, *args: str, stdin: str = "") -> str:
        return run("kubectl", "--namespace", self.name, *args, stdin=stdin)

    def apply(self, *objects: dict) -> None:
        self.kubectl("apply", "-f", "-", stdin="\n".join(map(json.dumps, objects)))

    def patch(self, what: str, **fields) -> None:
        self.kubectl("patch", what, "--type", "merge", "--patch", json.dumps(fields))

    def get(self, what: str) -> dict | None:
        return json.loads(self.kubectl("get", what, "--ignore-not-found", "-o", "json") or "null")

    def wait(self, condition: str, *what: str) -> None:
        try:
            self.kubectl("wait", "--for", condition, f"--timeout={PATIENCE}s", *what)
        except Refused as error:
            error.add_note(self.kubectl("get", "ess,pods", "-o", "wide"))
            raise

    def ready(self, *sets: str) -> None:
        self.wait("condition=Ready", *(f"ess/{name}" for name in sets))

    def pods(self, set_name: str, label: str = "set") -> list[str]:
        """The names of a set's shards, also of those that are leaving."""
        names = "jsonpath={.items[*].metadata.name}"
        selector = f"envshard.dev/{label}={set_name}"
        return self.kubectl("get", "pods", "-l", selector, "-o", names).split()

    def token(self, set_name: str) -> str:
        return base64.b64decode(self.get(f"secret/{set_name}-token")["data"]["token"]).decode()

    def target(self, set_name: str) -> str:
        return f"k8s://{self.name}/{set_name}"

    def metrics(self, pod: str) -> str:
        return self.kubectl("get", "--raw", self._pod_path(pod, ":8000/proxy/metrics"))

    def metric(self, pod: str, name: str) -> float:
        lines = (line.split() for line in self.metrics(pod).splitlines())
        (value,) = [words[1] for words in lines if words[0] == f"envshard_{name}"]
        return float(value)

    def evict(self, pod: str) -> None:
        eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": pod}}
        path = self._pod_path(pod, "/eviction")
        self.kubectl("create", "--raw", path, "-f", "-", stdin=json.dumps(eviction))

    def crash(self, pod: str, count: int = 1) -> None:
        """As running out of memory does. A deletion, even a forced one, lets a shard drain."""
        # In the pod's own PID namespace, -1 is every other process of that pod.
        with suppress(Refused):  # The command may end with its container.
            self.kubectl("exec", pod, "--", "python", "-c", "import os; os.kill(-1, 9)")
        self.wait(f"jsonpath={{.status.containerStatuses[0].restartCount}}={count}", f"pod/{pod}")

    def _pod_path(self, pod: str, tail: str) -> str:
        return f"/api/v1/namespaces/{self.name}/pods/{pod}{tail}"

    def account(self, name: str, *roles: str) -> None:
        """Makes a service account that has these ClusterRoles here."""
        self.kubectl("create", "serviceaccount", name)
        for role in roles:
            subject = f"--serviceaccount={self.name}:{name}"
            self.kubectl("create", "rolebinding", f"{name}-{role}", "--clusterrole", role, subject)

    def kubeconfig_of(self, account: str, folder: Path, *roles: str) -> str:
        """Makes an account with these roles, and returns the path of a kubeconfig for it."""
        self.account(account, *roles)
        config = json.loads(self.kubectl("config", "view", "--minify", "--flatten", "-ojson"))
        config["users"][0]["user"] = {"token": self.kubectl("create", "token", account)}
        config["contexts"][0]["context"]["namespace"] = self.name
        (folder / "config").write_text(json.dumps(config))
        return str(folder / "config")

    def impersonation(self, account: str) -> str:
        return f"--as=system:serviceaccount:{self.name}:{account}"


SYSTEM = Namespace("envshard-test-system")
OPERATOR = "deployment/envshard-operator"


def helm(verb: str, *values: str, chart: str = "charts/envshard", reuse: bool = False) -> None:
    """Installs or upgrades the release, and waits for its operator."""
    repository, tag = image().rsplit(":", 1)
    values = (f"image.repository={repository}", f"image.tag={tag}", *values)
    options = [f"--set={value}" for value in values] + ["--reset-then-reuse-values"] * reuse
    run("helm", verb, "envshard", chart, "--namespace", SYSTEM.name, *options)
    SYSTEM.kubectl("rollout", "status", OPERATOR, f"--timeout={PATIENCE}s")


def chart_of(commit: str, folder: Path) -> str:
    archive = subprocess.check_output(["git", "archive", commit, "charts"], cwd=ROOT)
    subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
    return str(folder / "charts/envshard")


def allow_sandboxes() -> None:
    profile = "type=Localhost", "localhostProfile=envshard-sandbox.json"
    helm("upgrade", *(f"sandbox.seccompProfile.{each}" for each in profile), reuse=True)


def uninstall() -> None:
    run("helm", "uninstall", "envshard", "--namespace", SYSTEM.name, "--ignore-not-found")


@contextmanager
def installed(*values: str, chart: str = "charts/envshard") -> Iterator[None]:
    """EnvShard on the cluster, and the cluster as this process's kubeconfig."""
    crd = "crd/envshardsets.envshard.dev"
    if SYSTEM.get(crd):
        raise RuntimeError(f"this cluster has {crd} already, and the tests would delete its sets")
    os.environ["KUBECONFIG"] = kubeconfig()
    SYSTEM.create()
    try:
        helm("install", *values, chart=chart)
        yield
    finally:
        uninstall()
        kept = "validatingadmissionpolicy,validatingadmissionpolicybinding", "envshard-no-downgrade"
        SYSTEM.kubectl("delete", *kept, "--ignore-not-found")
        SYSTEM.kubectl("delete", crd, "--ignore-not-found")
        SYSTEM.remove()
