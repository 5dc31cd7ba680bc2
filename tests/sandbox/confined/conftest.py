"""These tests run commands that mean harm, so they refuse to start outside hack/confine.

They run once for each runtime, which SANDBOX_RUNTIME names.
"""

import os

import psutil
import pytest

from envshard.sandbox import Sandbox, site
from tests.support.shards import ENVIRON

RUNTIME = os.environ.get("SANDBOX_RUNTIME", "native")
IS_GVISOR = RUNTIME == "gvisor"
site.current.runtime = ENVIRON["ENVSHARD_SANDBOX_RUNTIME"] = RUNTIME
only_on = pytest.mark.only_on


def pytest_configure(config):
    config.addinivalue_line("markers", "only_on(runtime): of what only that runtime has")


def pytest_collection_modifyitems(items):
    items[:] = [e for e in items if all(m.args == (RUNTIME,) for m in e.iter_markers("only_on"))]
    is_read_only = os.statvfs("/").f_flag & os.ST_RDONLY
    if not (
        os.getuid() == 54321 and is_read_only and "hack/confine" in psutil.Process(1).cmdline()
    ):
        pytest.exit("run these through hack/confine, as make test-sandbox does", 2)


@pytest.fixture
def box():
    with Sandbox({"main.py": "print('hi')\n"}, memory="200Mi", disk="50Mi", processes=64) as made:
        yield made


def hosts_of(word):
    """The machine's processes that have it among their arguments, or else gVisor's kernels."""
    wanted = "runsc-sandbox" if IS_GVISOR else word
    return [e for e in psutil.process_iter(["cmdline"]) if wanted in (e.info["cmdline"] or ())]
