import base64
import json
import pickle
import subprocess
import sys
import tarfile

import psutil
import pytest

import envshard
from envshard.sandbox import Sandbox
from envshard.sandbox.images import cache
from tests.sandbox.images import busybox_image, push, registry

# bcrypt of "decoy".
LOGINS = "tester:$2b$04$9g4ZPLdH8.71DlcsEGUDd.je327rq3Qik9jDrg7Fot8o59.IFWHFG\n"


@pytest.fixture(scope="module")
def address(tmp_path_factory):
    with registry(tmp_path_factory.mktemp("registry")) as found:
        yield found


def test_an_image_gives_its_layers_variables_and_folder(tmp_path, address):
    first = {
        "app/gone": b"",
        "app/kept": b"1",
        "old/a": b"",
        "app/link": (tarfile.LNKTYPE, "app/kept"),
    }
    second = {"app/.wh.gone": b"", "old/.wh..wh..opq": b"", "old/b": b""}
    source = busybox_image(tmp_path, first, second, Env=["PATH=/bin", "A=b=c"], WorkingDir="/app")
    push(source, image := f"{address}/team/task:1")
    with Sandbox({"new": ""}, image=image) as box, Sandbox(image=image) as sibling:
        assert (
            box.run("echo $A * /old/*; cat link; id -u").stdout == "b=c kept link new /old/b\n10\n"
        )
        box.run("sleep 99 &")
        users = {
            each.uids().real for each in psutil.Process().children(True) if each.name() == "sleep"
        }
        assert users == {65534}
        box.run("echo 2 >kept; rm /bin/*")
        assert box.run("/bin/ls").exit_code == 127 and sibling.read("kept") == b"1"


def test_a_snapshot_keeps_to_its_image_when_the_tag_moves(tmp_path, address):
    image = f"{address}/team/moving"
    push(busybox_image(tmp_path / "1", {"version": b"1"}), image)
    with Sandbox(image=image) as box:
        data = pickle.dumps(box)
    push(busybox_image(tmp_path / "2", {"version": b"2"}), image)
    load = "import pickle, sys; print(pickle.load(sys.stdin.buffer).read('/version'))"
    fresh = {"XDG_CACHE_HOME": str(tmp_path / "cache"), "PATH": "/usr/bin"}
    python = sys.executable
    assert subprocess.check_output([python, "-c", load], input=data, env=fresh) == b"b'1'\n"


def test_a_layer_writes_nothing_outside(tmp_path):
    (outside := tmp_path / "outside").mkdir()
    (outside / "secret").write_text("decoy")
    link = {"link": (tarfile.SYMTYPE, str(outside))}
    attempts = [
        [{f"../../../../../../../../..{outside}/new": b""}],
        [link | {"link/new": b""}],
        [link | {"link/.wh.secret": b""}],
        [link | {"stolen": (tarfile.LNKTYPE, "link/secret")}],
        [link, {"stolen": (tarfile.LNKTYPE, "link/secret")}],
        [{"stolen": (tarfile.LNKTYPE, str(outside / "secret"))}],
    ]
    for number, layers in enumerate(attempts):
        with pytest.raises(ValueError, match=r"\.\.|link"):
            Sandbox(image=busybox_image(tmp_path / str(number), *layers))
    Sandbox(image=busybox_image(tmp_path / "later", link, {"link/new": b""})).close()
    assert [(each.name, each.stat().st_nlink) for each in outside.iterdir()] == [("secret", 1)]


def test_an_image_that_is_missing_or_too_large_is_named(tmp_path, address, monkeypatch):
    with pytest.raises(ValueError, match="team/nothing' was not found"):
        Sandbox(image=f"{address}/team/nothing")
    push(busybox_image(tmp_path, {"zeros": bytes(20 * 2**20)}), image := f"{address}/team/large")
    for limit in (2**10, 10 * 2**20):  # Before it is downloaded, and while it is unpacked.
        monkeypatch.setattr(cache, "MAX_IMAGE_BYTES", limit)
        with pytest.raises(ValueError, match="team/large' is too large"):
            Sandbox(image=image)


def test_a_served_shard_opens_no_folder_as_an_image(tmp_path, shards):
    server = shards.start("envshard.sandbox:Terminal", "--sandbox-images=*")
    with envshard.connect(server.url) as pool, pytest.raises(envshard.EnvError, match="folder"):
        pool.env().reset(options={"image": busybox_image(tmp_path)})


def test_a_full_cache_drops_only_images_that_are_not_in_use(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(cache, "MAX_CACHE_BYTES", 1)
    used, idle, new = (busybox_image(tmp_path / f"i{n}", {"n": b"%d" % n}) for n in range(3))
    with Sandbox(image=used) as box:
        Sandbox(image=idle).close()
        Sandbox(image=new).close()
        kept = sorted(each.read_text() for each in tmp_path.glob("envshard/images/layers/*/fs/n"))
        assert kept == ["0", "2"] and box.read("/n") == b"0"
    assert len([*tmp_path.glob("envshard/images/layers/*/fs/bin")]) == 1


def test_a_private_image_is_pulled_with_a_pull_secret(tmp_path, monkeypatch):
    (tmp_path / "logins").write_text(LOGINS)
    auth = {"htpasswd": {"realm": "tests", "path": str(tmp_path / "logins")}}
    with registry(tmp_path, auth=auth) as private:
        push(busybox_image(tmp_path / "image"), f"{private}/task", "--dest-creds=tester:decoy")
        with pytest.raises(ValueError, match="needs a login"):
            Sandbox(image=f"{private}/task")
        login = {"auths": {private: {"auth": base64.b64encode(b"tester:decoy").decode()}}}
        (tmp_path / "0.json").write_text(json.dumps(login))
        monkeypatch.setenv("ENVSHARD_PULL_SECRETS", str(tmp_path))
        Sandbox(image=f"{private}/task").close()
