"""These tests need the first release installed, which `make test-compat` does."""

import subprocess
import sys

import pytest

from tests.support.shards import ROOT, first_release, run_under

LATER_RELEASES = {"0.2.0": "d84f4cc", "0.3.0": "c2e5d42"}


def checked(release, version):
    ran = run_under(release, "-c", "from envshard.cli.main import main; main()", "--version")
    assert ran.stdout == f"{version}\n", ran.stderr
    return release


@pytest.fixture(scope="session")
def first(tmp_path_factory):
    return checked(first_release(tmp_path_factory.mktemp("first")), "0.1.0")


@pytest.fixture(scope="session", params=["0.1.0", *LATER_RELEASES])
def earlier(request, first, tmp_path_factory):
    """A Python and a folder. Releases after the first run from their source, on today's Python."""
    if request.param not in LATER_RELEASES:
        return first
    folder = tmp_path_factory.mktemp("earlier")
    command = "git", "archive", LATER_RELEASES[request.param], "envshard", "envpod"
    archive = subprocess.check_output(command, cwd=ROOT)
    subprocess.run(["tar", "-x"], input=archive, cwd=folder, check=True)
    (folder / "tests").symlink_to(ROOT / "tests")
    return checked((sys.executable, folder), request.param)
