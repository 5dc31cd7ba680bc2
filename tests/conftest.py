import os
import signal

import pytest

from tests.support.shards import ENVIRON, Shards


@pytest.fixture
def shards():
    with Shards() as started:
        yield started


@pytest.fixture(scope="module")
def module_shards():
    with Shards() as started:
        yield started


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """A skipped test hides a missing part, so it fails."""
    report = yield
    if report.skipped:
        report.outcome = "failed"
    return report


pytest_make_collect_report = pytest_runtest_makereport


def pytest_configure():
    os.environ["ENVSHARD_SNAPSHOT_KEY"] = ENVIRON["ENVSHARD_SNAPSHOT_KEY"]  # Not the user's own.
    # Some tests send Ctrl-C, which a job in a script's background would ignore.
    signal.signal(signal.SIGINT, signal.default_int_handler)
