"""Every test of the cluster runs on a release that was installed as 0.4.0, and then upgraded."""

import pytest

import envshard
from tests.cluster.kube import eventually
from tests.cluster.programs import OUTSIDE, Script

REVISION = "deployment.kubernetes.io/revision"


def test_stored_sets_keep_every_field_and_their_pods_until_they_are_edited(namespace, upgrade):
    assert upgrade.report["lost"] == upgrade.report["moved"] == 0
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
    namespace.kubectl("delete", "ess", *upgrade.specs)
