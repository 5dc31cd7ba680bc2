"""One release for all the tests, and the sets that several of them use."""

from types import SimpleNamespace

import pytest

from tests.cluster import kube
from tests.cluster.kube import Namespace, image, shard_set
from tests.cluster.programs import OUTSIDE, Script, trainer_pod
from tests.support.shards import release_0_4


@pytest.fixture(scope="session")
def upgrade(tmp_path_factory):
    """Installs release 0.4.0, with some sets, and upgrades it under a trainer of that release."""
    earlier = release_0_4(tmp_path_factory.mktemp("earlier"))
    tag = image("-earlier").rpartition(":")[2]
    with kube.installed(f"image.tag={tag}", chart=str(earlier / "charts/envshard")):
        made = Namespace("envshard-test").create()
        env = {"id": "CartPole-v1", "clientKwargs": ["a"], "kwargs": {"render_mode": "rgb_array"}}
        custom = {"podTemplate": {"metadata": {"labels": {"team": "rl"}}}, "leaseSeconds": 70}
        pinned = shard_set(
            "pinned", 1, env, image=image("-earlier"), gateway={"enabled": True}, **custom
        )
        kwargs = {"sutton_barto_reward": 1.0}  # Kubernetes stores it as 1.
        saving = shard_set(
            "saving", 1, {"id": "CartPole-v1", "kwargs": kwargs, "snapshots": "EveryStep"}
        )
        made.apply(pinned, shard_set("following", 1), saving)
        made.ready("pinned", "following", "saving")
        made.kubectl("apply", "-f", "tests/stored/0.4.0/sets.yaml")
        names = "pinned", "following", "stored-fixed", "stored-scaled"
        specs = {name: made.get(f"ess/{name}")["spec"] for name in names}
        pods = made.pods("pinned") + made.pods("pinned", "gateway") + made.pods("following")
        python = ["env", "-C", str(earlier), *OUTSIDE]
        with Script(python, "caller") as earlier_client:
            earlier_client.ask(
                f"(env := envshard.connect({made.target('saving')!r}).env()).reset()"
            )
            saved = earlier_client.ask("[env.save().hex(), env.step(1)[0].tolist()]")
        with (
            Script(python, "trainer", made.target("following"), "1") as trainer,
            trainer_pod(made, "pinned", "researcher") as inside,
            Script(inside, "caller") as http,
        ):
            url, token = "http://pinned-gateway:8000/v1/episodes", made.token("pinned")
            url += "/" + http.ask(f"post({url!r}, {token!r}, seed=0)")["id"] + "/step"
            trainer.ask()
            kube.helm("upgrade", reuse=True)
            made_by = r"jsonpath={.metadata.annotations.envshard\.dev/made-by}=0.4.0"
            made.wait(made_by, *(f"deployment/{name}" for name in (*names[:2], "pinned-gateway")))
            report = trainer.ask()
            report["http"] = http.ask(f"post({url!r}, {token!r}, action=1)")
        yield SimpleNamespace(namespace=made, specs=specs, pods=pods, report=report, saved=saved)
        made.remove()


@pytest.fixture(scope="session")
def namespace(upgrade):
    return upgrade.namespace


@pytest.fixture(scope="session")
def witness(namespace):
    """Makes sets that serve scripts/witness.py."""
    source = kube.ROOT / "tests/cluster/scripts/witness.py"
    namespace.kubectl("create", "configmap", "witness", f"--from-file={source}")

    def make(name, kwargs, variables=(), shards=1, **spec):
        container = {
            "name": "envpod",
            "env": [{"name": "PYTHONPATH", "value": "/opt/envs"}, *variables],
            "volumeMounts": [{"name": "code", "mountPath": "/opt/envs"}],
        }
        volume = {"name": "code", "configMap": {"name": "witness"}}
        template = {"spec": {"containers": [container], "volumes": [volume]}}
        env = {"id": "witness:Witness", "kwargs": kwargs}
        namespace.apply(shard_set(name, shards, env, podTemplate=template, **spec))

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
