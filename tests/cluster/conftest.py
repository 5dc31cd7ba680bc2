"""One release for all the tests, and the sets that several of them use."""

import pytest

from tests.cluster import kube
from tests.cluster.kube import Namespace, shard_set


@pytest.fixture(scope="session")
def namespace():
    with kube.installed():
        made = Namespace("envshard-test").create()
        yield made
        made.remove()


@pytest.fixture(scope="session")
def witness(namespace):
    """Makes sets that serve scripts/witness.py."""
    source = kube.ROOT / "tests/cluster/scripts/witness.py"
    namespace.kubectl("create", "configmap", "witness", f"--from-file={source}")

    def make(name, kwargs, variables=(), **spec):
        container = {
            "name": "envpod",
            "env": [{"name": "PYTHONPATH", "value": "/opt/envs"}, *variables],
            "volumeMounts": [{"name": "code", "mountPath": "/opt/envs"}],
        }
        volume = {"name": "code", "configMap": {"name": "witness"}}
        template = {"spec": {"containers": [container], "volumes": [volume]}}
        env = {"id": "witness:Witness", "kwargs": kwargs}
        namespace.apply(shard_set(name, 1, env, podTemplate=template, **spec))

    return make


@pytest.fixture(scope="session", autouse=True)
def slow_set(witness):
    """An env that takes 90 s to make. It starts first, so that the other tests fill the wait."""
    witness("slow", {"start_seconds": 90})
    return "slow"


@pytest.fixture(scope="session")
def cartpole(namespace):
    """The README's steps. Returns the default namespace, which then holds the set."""
    default = Namespace("default")
    default.kubectl("apply", "-f", "examples/cartpole.yaml")
    default.ready("cartpole")
    return default
