"""These tests need the first release installed, which `make test-compat` does."""

import subprocess

import pytest

from tests.support.shards import ENVIRON, first_release


@pytest.fixture(scope="session")
def first(tmp_path_factory):
    python, folder = first_release(tmp_path_factory.mktemp("first"))
    said = subprocess.check_output([python.with_name("envshard"), "--version"], env={}, text=True)
    assert said == "0.1.0\n"
    return python, folder


@pytest.fixture
def run_first(first):
    """Runs Python's arguments under the first release."""
    python, folder = first
    environ = {**ENVIRON, "PYTHONPATH": str(folder)}
    return lambda *arguments: subprocess.run(
        [python, *arguments], env=environ, cwd=folder, capture_output=True, text=True
    )
