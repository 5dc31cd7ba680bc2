"""What becomes of a running set's pod template under a later release of the operator."""

import pytest

from envshard_operator.objects import manifests, upgrades
from envshard_operator.objects.pods import Defaults
from tests.operator.sets import SECRET, shard_set


@pytest.fixture
def reconcile(monkeypatch):
    def run(release, live=None, secret=SECRET, generation=1, tag=None, **spec):
        monkeypatch.setattr(upgrades, "_RELEASE", release)
        parent = shard_set(**spec) | {"status": {"observedGeneration": 1}}
        parent["metadata"]["generation"] = generation
        defaults = Defaults(f"image:{tag or release}")
        wanted = manifests.shards(parent, secret, defaults)[0]
        return upgrades.settle_template(parent, wanted, live, defaults)

    return run


def image(deployment):
    return deployment["spec"]["template"]["spec"]["containers"][0]["image"]


def test_it_stays_through_upgrades_and_scaling_until_the_spec_is_edited(reconcile):
    first = reconcile("1")
    scaled = reconcile("3", reconcile("2", first), shards=7)
    assert (scaled["spec"]["template"], scaled["spec"]["replicas"]) == (
        first["spec"]["template"],
        7,
    )
    assert image(reconcile("3", scaled, leaseSeconds=1)) == "image:3"


def test_a_new_token_rolls_the_pods_on_the_image_that_they_have(reconcile):
    first, other = reconcile("1"), SECRET | {"data": {"token": "bmV3"}}
    rolled = reconcile("2", first, other)
    assert rolled["spec"]["template"] != first["spec"]["template"] and image(rolled) == "image:1"
    assert reconcile("2", rolled, other) == rolled


def test_the_release_that_made_it_undoes_an_edit_by_hand(reconcile):
    edited = reconcile("1")
    edited["spec"]["template"]["spec"]["containers"][0]["image"] = "other"
    assert reconcile("1", edited) == reconcile("1")


def test_one_of_release_0_4_stays_unless_its_set_was_edited_meanwhile(reconcile):
    del (live := reconcile("0.4.0"))["metadata"]["annotations"]
    assert image(reconcile("1", live)) == "image:0.4.0"
    assert image(reconcile("1", live, generation=2)) == "image:1"


def test_pods_that_have_no_snapshot_key_are_not_rolled_for_one():
    def deployment(made_by, **marks):
        annotations = {
            f"envshard.dev/{name.replace('_', '-')}": each for name, each in marks.items()
        }
        template = {"metadata": {"annotations": annotations}, "spec": {"containers": [made_by]}}
        return {"metadata": {}, "spec": {"template": template}}

    unedited = {"spec": {}, "metadata": {"generation": 1}, "status": {"observedGeneration": 1}}
    live = deployment({"name": "envpod", "image": "old"}, token="a")
    wanted = deployment({"name": "envpod", "image": "new"}, token="a", snapshot_key="b")
    assert upgrades.settle_template(unedited, wanted, live, Defaults(""))["spec"] == live["spec"]


def test_other_values_of_the_chart_reach_only_a_set_whose_pods_have_never_worked(reconcile):
    live = reconcile("1")
    for reason, wanted in (("NewReplicaSetAvailable", "image:1"), ("ReplicaSetUpdated", "image:b")):
        live["status"] = {"conditions": [{"type": "Progressing", "reason": reason}]}
        assert image(reconcile("1", live, tag="b")) == wanted
        assert image(reconcile("2", live)) == "image:1"
