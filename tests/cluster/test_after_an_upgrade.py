"""Every test of the cluster runs on a release that was installed as 0.4.0, and then upgraded."""

import gymnasium
import pytest

import envshard
from tests.cluster.kube import eventually
from tests.cluster.programs import OUTSIDE, Script
from tests.cluster.test_status import assert_degraded

REVISION = "deployment.kubernetes.io/revision"


def test_stored_sets_keep_every_field_and_their_pods_until_they_are_edited(namespace, upgrade):
    assert upgrade.report["lost"] == upgrade.report["moved"] == 0
    (local := gymnasium.make("CartPole-v1")).reset(seed=0)
    assert upgrade.report["http"]["observation"] == local.step(1)[0].tolist()
    for name, spec in upgrade.specs.items():
        assert namespace.get(f"ess/{name}")["spec"] == spec
    pinned = namespace.pods("pinned") + namespace.pods("pinned", "gateway")
    assert pinned + namespace.pods("following") == upgrade.pods
    for name in ("pinned", "pinned-gateway", "following"):
        assert namespace.get(f"deployment/{name}")["metadata"]["annotations"][REVISION] == "1"

    with pytest.raises(envshard.ProtocolError, match=r"shard is EnvShard 0\.4\.0.*deploy it again"):
        envshard.connect(namespace.target("following"))
    namespace.patch("ess/following", spec={"leaseSeconds": 70})
    eventually("the set to follow", lambda: upgrade.pods[-1] not in namespace.pods("following"))
    with Script(OUTSIDE, "trainer", namespace.target("following"), "1") as trainer:
        assert trainer.ask()["lost"] == 0


def test_a_pinned_image_that_cannot_run_the_new_template_leaves_its_pods_serving(
    namespace, upgrade
):
    namespace.patch("ess/pinned", spec={"leaseSeconds": 71})
    assert_degraded(namespace, "pinned", "Crashed", "allow-plain")
    assert upgrade.pods[0] in namespace.pods("pinned")
    namespace.kubectl("delete", "ess", *upgrade.specs)


def test_a_checkpoint_restores_once_its_set_has_the_new_image_and_exact_kwargs(namespace, upgrade):
    (before,) = namespace.pods("saving")
    env = {"kwargs": None, "kwargsJson": '{"sutton_barto_reward": 1.0}'}
    namespace.patch("ess/saving", spec={"env": env})
    namespace.wait("delete", f"pod/{before}")
    with envshard.connect(namespace.target("saving")) as pool:
        assert pool.restore(bytes.fromhex(upgrade.saved[0])).step(1)[0].tolist() == upgrade.saved[1]
    namespace.kubectl("delete", "ess/saving")
