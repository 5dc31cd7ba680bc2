"""For `hack/confine --no-range`: a user who has no range of ids."""

import pickle

import pytest

from envshard.sandbox import Result, Sandbox, SandboxError, Terminal, box
from tests.sandbox.confined.conftest import only_on
from tests.sandbox.images import busybox_image


def test_a_sandbox_with_no_image_works_as_one_user():
    terminal = Terminal()
    terminal.reset(tests={"test.sh": "cp answer /logs/verifier/reward.txt"})
    assert terminal.bash("id -u; echo 1 >answer; chmod 0 answer; cat /proc/1/environ")[:2] == "0\n"
    assert pickle.loads(pickle.dumps(terminal)).get_reward() == 1
    assert terminal.sandbox.run("ls /proc/1/fd/*/ || kill -9 1") != Result(0, "", "")


@only_on("native")
def test_an_image_or_another_user_is_refused_with_what_to_install(tmp_path):
    for arguments in ({"image": busybox_image(tmp_path)}, {"user": "nobody"}):
        with pytest.raises(SandboxError, match=r"apt install uidmap.*usermod"):
            Sandbox(**arguments)


@only_on("native")
def test_a_snapshot_of_0_4_0_loads_with_its_image(tmp_path):
    with Sandbox({"a": "kept"}) as plain:
        _, saved = box.save(plain, (), 2**30)
    image = busybox_image(tmp_path, {"owned": {"uid": 33}})
    old = box.Spec(image, None, "/workspace", {}, False, "2Gi", "1Gi", 256)
    with box.restore(old, saved.root, saved.fresh) as copy:
        assert copy.run("stat -c %u /owned; cat a").stdout == "0\nkept"


@only_on("gvisor")
def test_gvisor_gives_an_images_files_their_owners(tmp_path):
    first = {name: {"uid": 33, "gid": 50, "mode": 0o2750} for name in ("owned", "taken", "gone")}
    image = busybox_image(tmp_path, first, {"taken": b"", ".wh.gone": b""})
    with Sandbox(image=image, user="web") as own, pickle.loads(pickle.dumps(own)) as copy:
        said = copy.run("stat -c %u:%g:%a /owned /taken; id -u; ls /gone").stdout
    assert said.split() == ["33:50:2750", "0:0:755", "33"]
