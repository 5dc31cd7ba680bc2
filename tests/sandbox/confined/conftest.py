"""These tests run commands that mean harm, so they refuse to start outside hack/confine."""

import os

import psutil
import pytest

from envshard.sandbox import Sandbox


def pytest_collection_modifyitems():
    is_read_only = os.statvfs("/").f_flag & os.ST_RDONLY
    if not (
        os.getuid() == 54321 and is_read_only and "hack/confine" in psutil.Process(1).cmdline()
    ):
        pytest.exit("run these through hack/confine, as make test-sandbox does", 2)


@pytest.fixture
def box():
    with Sandbox({"main.py": "print('hi')\n"}, memory="200Mi", disk="50Mi", processes=64) as made:
        yield made
