import json
import os
import subprocess
import sys
import zipfile
from collections import Counter

import pytest

from tests.support.shards import ROOT

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]


def install_and_run(source, folder, **variables):
    """Returns what it says its version is."""
    environ = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    environ |= {"ENVSHARD_NO_EXTENSIONS": "", **variables}

    def run(*command):
        return subprocess.check_output(command, cwd=folder, env=environ)

    run(sys.executable, "-m", "venv", "--without-pip", "empty")
    pip = sys.executable, "-m", "pip", "--python", "empty/bin/python"
    run(
        *pip, "install", "--quiet", "--no-compile", "--constraint", ROOT / "constraints.txt", source
    )
    report = run("empty/bin/envshard", "run", "CartPole-v1", "--steps=100", "--shards=1", "--json")
    assert json.loads(report)["episodes"] > 0
    return run("empty/bin/envshard", "--version").decode()


def test_the_wheel_runs_in_an_empty_environment_and_is_typed(tmp_path):
    subprocess.check_output([sys.executable, "-m", "build", "--outdir", tmp_path, ROOT])
    (wheel,) = tmp_path.glob("*.whl")
    typed = {f"{package}/py.typed" for package in ("envshard", "envpod", "envshard_operator")}
    assert typed <= set(zipfile.ZipFile(wheel).namelist())
    assert "(compiled)" in install_and_run(wheel, tmp_path)


def test_a_git_url_installs_and_runs_even_without_a_compiler(tmp_path):
    version = install_and_run(f"git+{ROOT.as_uri()}", tmp_path, CC=str(tmp_path / "no-compiler"))
    assert "uncompiled: it was installed without a C compiler" in version


def test_no_folder_of_the_source_has_over_15_modules():
    sources = (
        path for top in ("envshard", "envpod", "operator") for path in (ROOT / top).rglob("*.py")
    )
    ((folder, count),) = Counter(path.parent for path in sources).most_common(1)
    assert count <= 15, folder
