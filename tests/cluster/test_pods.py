"""What an env finds in its pod. The namespace admits only `restricted` pods."""

import pytest

import envshard

KWARGS = {"formula": "$$x$$", "path": "$(HOME)", "text": "é \"'\n\\", "nested": {"a": [1, 0.5]}}


@pytest.fixture(scope="module")
def seen(namespace, witness):
    threads = {"name": "MKL_NUM_THREADS", "value": "4"}
    witness("witness", KWARGS, [threads], auth={"mode": "None"})
    namespace.ready("witness")
    with envshard.connect(namespace.target("witness")) as pool:
        yield pool.env().reset()[0]
    namespace.kubectl("delete", "ess/witness")


def test_kwargs_reach_the_env_unchanged(seen):
    assert seen["kwargs"] == KWARGS


def test_the_env_is_not_root_and_has_no_kubernetes_credentials(seen):
    assert seen["uid"] != 0
    assert not seen["has_account_token"]


def test_the_image_is_compiled_and_holds_no_compiler(seen):
    assert seen["data_plane"] == "compiled"
    assert not seen["compilers"]


def test_the_env_can_write_to_tmp_and_home_but_not_to_the_image(seen):
    assert seen["writable"] == [True, True, False]


def test_libraries_get_one_thread_unless_the_template_says_otherwise(seen):
    assert seen["threads"] == ["1", "1", "4"]


def test_a_set_without_auth_is_served_with_no_secret(namespace, seen):
    assert namespace.get("secret/witness-token") is None


def test_no_probe_kills_an_env_that_is_slow_to_make(namespace, slow_set):
    namespace.ready(slow_set)
    (pod,) = namespace.pods(slow_set)
    assert namespace.get(f"pod/{pod}")["status"]["containerStatuses"][0]["restartCount"] == 0
