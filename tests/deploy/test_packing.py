import base64
import io
import json
import os
import random
import subprocess
import tarfile

import pytest

from envpod import unpack
from envshard.deploy.packing import pack
from tests.support.projects import wheel, write


def test_what_is_left_out_is_what_git_would_leave_out(tmp_path):
    rules = {
        ".gitignore": "\ufeff*.log\r\n!keep.log\r\n/top\r\nruns/\r\n\\\r\n\\#odd\r\ndata/**/*.bin",
        "env/.gitignore": "!own.log\nsecret*\n# a comment\n",
        "env/sub/.gitignore": "*\n!*.py\n",
    }
    names = "a.log keep.log own.log top runs/x.py data/a/b.bin secret.py #odd é.py sub/x.py sub/y"
    files = {f"{folder}{name}": "" for folder in ("", "env/") for name in names.split()}
    write(tmp_path, files | rules)
    subprocess.run(["git", "init", "-q"], cwd=tmp_path, check=True)
    (tmp_path / ".git/info/exclude").write_text("é.py")
    listing = "git", "-c", "core.excludesFile=", "ls-files", "-zo", "--exclude-standard"
    for folder in (tmp_path, tmp_path / "env"):
        by_git = subprocess.check_output(listing, cwd=folder, text=True).split("\0")[:-1]
        assert pack(folder).files == sorted(by_git)


def test_secrets_and_environments_are_left_out_whatever_gitignore_says(tmp_path):
    hidden = ".env", "a/.env.local", "prod.env", ".git/config", "py/pyvenv.cfg", "c/conda-meta/x"
    write(tmp_path, {".gitignore": "!*", "env/game.py": "", **dict.fromkeys(hidden, "secret")})
    (tmp_path / "innocent").symlink_to(".env")
    assert pack(tmp_path).files == [".gitignore", "env/game.py"]


def test_keys_are_left_out_by_name_and_by_content_and_named_unless_they_are_included(tmp_path):
    key = "-----BEGIN PRIVATE KEY-----\n" + "MIIEvQ" * 11 + "\n-----END PRIVATE KEY-----\n"
    secrets = dict.fromkeys(["keys/id_rsa", ".aws/credentials", "a/.netrc"], "")
    secrets |= {"robot.json": json.dumps({"private_key": key}), "a.txt": key.replace("\n", "\r\n")}
    secrets |= {"settings.py": f'TOKEN = "hf_{"a" * 34}"'}
    harmless = {"keys/id_rsa.pub": "", "parse.py": 'HEAD = "-----BEGIN PRIVATE KEY-----"'}
    write(tmp_path, secrets | harmless)
    package = pack(tmp_path)
    assert (package.files, [*package.left_out]) == (sorted(harmless), sorted(secrets))
    assert pack(tmp_path, include=["*.json", "keys/"]).files == sorted(
        [*harmless, "robot.json", "keys/id_rsa"]
    )
    with pytest.raises(ValueError, match="--include absent matches no file"):
        pack(tmp_path, include=["absent"])


ID, SECRET = "AKIA" + "Q7" * 8, "aB3/" * 9 + "cD4e"
PEM = "-----BEGIN RSA PRIVATE KEY-----\n" + "MIIEvQ" * 11 + "\n"


def test_credentials_are_found_as_tools_save_them_and_what_only_looks_so_is_packed(tmp_path):
    secrets = {
        "me_accessKeys.csv": f"Access key ID,Secret access key\n{ID},{SECRET}\n",
        "sts.json": json.dumps({"SecretAccessKey": SECRET}),
        "pod.yaml": f"- name: AWS_SECRET_ACCESS_KEY\n  value: {SECRET}",
        "adc.json": json.dumps({"refresh_token": "1//0" + "a1" * 40}),
        "output.ipynb": json.dumps({"text": "keys\nghp_" + "a1" * 18}),
        "cell.ipynb": json.dumps({"source": PEM.splitlines(True)}, indent=4),
        "tls.yaml": b"tls.key: " + base64.b64encode(PEM.encode()),
        "powershell.txt": ("sk-svcacct-" + "a1" * 40).encode("utf-16"),
        "pip.conf": "index-url = https://me:hunter2@index.example/simple",
        **dict.fromkeys([".env-prod", ".env~", "gym.env/a.env", "gym.env/.env", "kubeconfig"], ""),
    }
    harmless = {
        "usage.py": f"# HF_TOKEN=hf_{'x' * 34} python usage.py",
        "pip.ini": "index-url = https://me:${TOKEN}@index.example/simple",
        **dict.fromkeys([".env.example", "gym.env/core.py", "a/kubeconfig/parser.py"], ""),
    }
    write(tmp_path, secrets | harmless)
    package = pack(tmp_path)
    assert (package.files, [*package.left_out]) == (sorted(harmless), sorted(secrets))


def test_the_same_content_gives_the_same_bytes_and_comes_back_whole(tmp_path):
    files = {"b/run.sh": "echo", "a.py": "x = 1", "long" * 50: ""}
    for folder, order in (("one", files), ("two", dict(reversed(files.items())))):
        write(tmp_path / folder, order)
        (tmp_path / folder / "b/run.sh").chmod(0o700 if folder == "one" else 0o775)
        (tmp_path / folder / "link").symlink_to("b")
    os.utime(tmp_path / "two/a.py", (0, 12345))
    package = pack(tmp_path / "one")
    assert package == pack(tmp_path / "two")
    unpack.extract(package.data, tmp_path / "out")
    assert pack(tmp_path / "out") == package
    assert os.access(tmp_path / "out/link/run.sh", os.X_OK)
    (tmp_path / "one/a.py").write_text("x = 2")
    assert pack(tmp_path / "one").digest != package.digest


@pytest.mark.parametrize("target", ["..", "../elsewhere", "absent", ".", "link"])
def test_a_link_that_cannot_be_copied_is_named(tmp_path, target):
    write(tmp_path, {"elsewhere": "", "project/a.py": ""})
    (tmp_path / "project/link").symlink_to(target)
    with pytest.raises(ValueError, match="the link link leads outside"):
        pack(tmp_path / "project")


def test_a_large_folder_is_refused_with_its_largest_files_and_the_way_out(tmp_path):
    (tmp_path / "zeros").write_bytes(bytes(20 * 2**20))
    (tmp_path / "weights").write_bytes(random.Random(0).randbytes(7 * 2**20))
    assert max(map(len, pack(tmp_path).parts)) < 2**20 < len(pack(tmp_path).data)
    (tmp_path / "more").write_bytes(random.Random(1).randbytes(2 * 2**20))
    with pytest.raises(ValueError, match=r"8 MiB packed.*weights \(7.0 MiB\), more .*--image"):
        pack(tmp_path)


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("../escaped", tarfile.REGTYPE),
        ("ABSOLUTE", tarfile.REGTYPE),
        ("link", tarfile.SYMTYPE),
        ("link", tarfile.LNKTYPE),
        ("pipe", tarfile.FIFOTYPE),
    ],
)
def test_unpacking_writes_nothing_outside_its_folder(tmp_path, name, kind):
    member = tarfile.TarInfo(name.replace("ABSOLUTE", str(tmp_path / "escaped")))
    member.type, member.linkname = kind, str(tmp_path)
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w:gz") as archive:
        archive.addfile(member)
    with pytest.raises(ValueError, match=r"outside its folder|no plain file"):
        unpack.extract(buffer.getvalue(), tmp_path / "code")
    assert not [*tmp_path.iterdir()]


def test_the_prepared_python_has_the_requirements_and_the_images_packages(tmp_path):
    write(tmp_path / "project", {"wheels/dice-1-py3-none-any.whl": wheel("dice", "SIDES = 6")})
    write(tmp_path, {"needs.txt": "--no-index\n./wheels/dice-1-py3-none-any.whl"})
    package = pack(tmp_path / "project", tmp_path / "needs.txt")
    write(tmp_path, {"parts/000": package.data[:99], "parts/001": package.data[99:]})
    with pytest.raises(ValueError, match=r"spec\.code\.digest"):
        unpack.prepare(tmp_path / "parts", tmp_path, "0" * 64, None)
    unpack.prepare(tmp_path / "parts", tmp_path, package.digest, package.requirements)
    command = tmp_path / "venv/bin/python", "-c", "import dice, msgspec; print(dice.SIDES)"
    assert subprocess.check_output(command, text=True) == "6\n"
