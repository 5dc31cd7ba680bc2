import base64
import http.server
import json
import pickle
import subprocess
import sys
import tarfile
import threading
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import psutil
import pytest

import envshard
from envshard.sandbox import Sandbox
from envshard.sandbox.images import cache
from tests.sandbox.images import busybox_image, push, registry
from tests.support.shards import ROOT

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
        assert min(users) > 65535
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
        with suppress(ValueError):
            Sandbox(image=busybox_image(tmp_path / str(number), *layers)).close()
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
        kept = sorted(each.read_text() for each in tmp_path.glob("envshard/images/*/layers/*/fs/n"))
        assert kept == ["0", "2"] and box.read("/n") == b"0"
    assert len([*tmp_path.glob("envshard/images/*/layers/*/fs/bin")]) == 1


def test_a_private_image_is_pulled_with_a_pull_secret(tmp_path, monkeypatch):
    (tmp_path / "logins").write_text(LOGINS)
    auth = {"htpasswd": {"realm": "tests", "path": str(tmp_path / "logins")}}
    with registry(tmp_path, auth=auth) as private:
        push(busybox_image(tmp_path / "image"), f"{private}/task", "--dest-creds=tester:decoy")
        with pytest.raises(ValueError, match="needs a login"):
            Sandbox(image=f"{private}/task")
        logins = [
            {private: {"auth": base64.b64encode(b"tester:wrong").decode()}},
            {f"http://{private}/v2/": {"username": "tester", "password": "decoy"}},
            {private: {"auth": base64.b64encode(b"other:wrong").decode()}},
        ]
        for number, login in enumerate(logins):
            (tmp_path / f"{number}.json").write_text(json.dumps({"auths": login}))
        monkeypatch.setenv("ENVSHARD_PULL_SECRETS", str(tmp_path))
        Sandbox(image=f"{private}/task").close()


def test_an_image_keeps_its_owners_and_starts_as_a_container_does(tmp_path):
    files = {
        "own": {"uid": 33, "gid": 50, "mode": 0o4750, "pax_headers": {"SCHILY.xattr.user.a": "b"}},
        "start": b'#!/bin/sh\nsleep 0.1; id -u >/tmp/began\nexec "$@"\n',
    }
    health = {"Test": ["CMD", "touch", "/tmp/well"]}
    image = busybox_image(tmp_path, files, User="web", Entrypoint=["/start"], Healthcheck=health)
    look = "stat -c %u:%g:%a /own; id -G; ls /tmp; cat /tmp/began"
    with Sandbox(image=image) as plain, Sandbox(image=image, entrypoint=True) as whole:
        assert plain.run(look).stdout == "33:50:4750\n0\n"
        assert whole.run(look).stdout == "33:50:4750\n33 50\nbegan\nwell\n33\n"


def test_what_cannot_run_is_named(tmp_path):
    for number, (layer, config, said) in enumerate(
        [
            ({}, {"machine": "s390x"}, "is for linux/s390x"),
            ({}, {"Entrypoint": ["sh", "-c", "echo broken; exit 3"]}, "entrypoint.*broken"),
            ({}, {"User": "ada"}, "no user 'ada'"),
            ({"far": {"uid": 70000}}, {}, "70000.*beyond"),
        ]
    ):
        with pytest.raises(ValueError, match=said):
            Sandbox(image=busybox_image(tmp_path / str(number), layer, **config), entrypoint=True)


LAYERS = [
    {"a/old": b"", "b": b"1", "c/old": b"", "d": b"1", "e/old": b""},
    {".wh.a": b"", "a/new": b"", "b": b"2", ".wh.b": b"", ".wh.d": b"", "bin/.wh.tar": b""},
    {"c/new": b"", "c/.wh..wh..opq": b"", ".wh.e": b""},
    *({f"many/{n}": b""} for n in range(100)),
]
LOOK = "ls a c; cat b; ls d e /bin/tar 2>&1 | wc -l; ls many | wc -l"
SEEN = ["a:", "new", "c:", "new", "23", "100"]


@pytest.mark.parametrize("last", [{}, {"link": (tarfile.LNKTYPE, "b")}])
def test_many_zstd_layers_stack_as_the_standard_says(tmp_path, last):
    source, image = busybox_image(tmp_path / "plain", *LAYERS, last), f"oci:{tmp_path}/zstd"
    compress = "--dest-compress", "--dest-compress-format=zstd"
    subprocess.run(["skopeo", "copy", "-q", *compress, source, image], check=True)
    with Sandbox({"given": "x"}, image=image) as box:
        assert box.run(LOOK).stdout.split() == SEEN and box.read("given") == b"x"


def test_the_cache_may_lie_on_an_overlay(tmp_path):
    image = busybox_image(tmp_path / "image", *LAYERS[:4])
    script = f"""mkdir low up work cache
    mount -t overlay none -o lowerdir=low,upperdir=up,workdir=work cache
    XDG_CACHE_HOME=$PWD/cache {sys.executable} -c 'from envshard.sandbox import Sandbox
print(Sandbox(image="{image}").run("{LOOK}").stdout)'"""
    said = subprocess.check_output(["unshare", "-m", "sh", "-ec", script], cwd=tmp_path, text=True)
    assert said.split() == [*SEEN[:-1], "1"]


def test_images_come_together_through_a_503_with_one_request_for_each_manifest(tmp_path, address):
    asked, both = [], threading.Barrier(2, timeout=60)

    class Flaky(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            if "/manifests/" in self.path and asked.count(self.path) == 1:
                both.wait()
                return self.send_error(503)
            request = urllib.request.Request(f"http://{address}{self.path}")
            request.add_header("Accept", ",".join(self.headers.get_all("Accept", [])))
            with urllib.request.urlopen(request) as answer:
                self.send_response(200)
                self.send_header("Content-Type", answer.headers["Content-Type"])
                self.end_headers()
                self.wfile.write(answer.read())

    def read(name):
        with Sandbox(image=f"127.0.0.1:{server.server_port}/{name}") as box:
            return box.read("/name").decode()

    for name in "ab":
        push(busybox_image(tmp_path / name, {"name": name.encode()}), f"{address}/{name}")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Flaky) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        assert "".join(ThreadPoolExecutor(6).map(read, "ababab")) == "ababab"
        server.shutdown()
    assert sum("/manifests/" in path for path in asked) == 4


def test_an_ordinary_user_gets_its_range_from_debians_newuidmap(tmp_path):
    """It keeps one capability, to read a Python that lies in root's home."""
    (tmp_path / "range").write_text("nobody:1879179264:65536\n")
    source = """from envshard.sandbox import Sandbox
with Sandbox(image="oci:/tmp/image") as box:
    print(box.run("touch f; chown web f; stat -c %u /owned f").stdout)"""
    busybox_image(tmp_path / "image", {"owned": {"uid": 1000}})
    script = f"""mount --bind range /etc/subuid; mount --bind range /etc/subgid
    mount -t tmpfs none /run; cp -r image /run; mount -t tmpfs none /tmp; mv /run/image /tmp
    cd {ROOT}; XDG_CACHE_HOME=/tmp setpriv --reuid 65534 --regid 65534 --clear-groups \
      --inh-caps +dac_read_search --ambient-caps +dac_read_search {sys.executable} -c '{source}'"""
    said = subprocess.check_output(["unshare", "-m", "sh", "-ec", script], cwd=tmp_path, text=True)
    assert said.split() == ["1000", "33"]
