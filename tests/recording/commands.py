import subprocess
import sys
from contextlib import contextmanager

from starlette.testclient import TestClient

import envshard
from envshard.viewer.page import create_app
from tests.support.shards import ENVIRON, ROOT

ENVSHARD = sys.executable, "-c", "from envshard.cli.main import main; main()"


def run_cli(*arguments, cwd=ROOT):
    command = [*ENVSHARD, *map(str, arguments)]
    return subprocess.run(command, env=ENVIRON, cwd=cwd, capture_output=True, text=True)


@contextmanager
def viewing(*arguments):
    """Yields the address that `envshard view` prints."""
    command = [*ENVSHARD, "view", *map(str, arguments)]
    with subprocess.Popen(command, env=ENVIRON, stdout=subprocess.PIPE, text=True) as server:
        try:
            yield server.stdout.readline().strip()
        finally:
            server.terminate()


def page_of(folder):
    app = create_app(envshard.recording.open(folder), "t")
    return TestClient(app, base_url="http://localhost/t/")
