import json
import random
import re
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.support.shards import ENVIRON, ROOT

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def target(module_shards):
    return module_shards.start("textarena:GuessTheNumber-v0").url


def groups(example, *arguments):
    command = [sys.executable, ROOT / "examples" / example, *arguments]
    output = subprocess.check_output(command, env=ENVIRON, text=True)
    return [json.loads(found) for found in re.findall(r"rewards (\[.*?\])", output)]


def test_grpo_plays_every_sample(target):
    found = groups("grpo.py", "--target", target)
    assert [len(rewards) for rewards in found] == [8] * 4
    assert any(len(set(rewards)) > 1 for rewards in found)


class Model(BaseHTTPRequestHandler):
    """Answers as a chat endpoint does, counting upwards."""

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        move = f"I guess [{request['messages'][0]['content'].count('I guess') + 1}]"
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps({"choices": [{"message": {"content": move}}]}).encode())


def test_grpo_plays_through_a_chat_endpoint(target):
    with ThreadingHTTPServer(("127.0.0.1", 0), Model) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        endpoint = f"http://127.0.0.1:{server.server_port}/v1"
        found = groups(
            "grpo.py", "--target", target, "--endpoint", endpoint, "--size=2", "--groups=2"
        )
        server.shutdown()
    assert [len(set(rewards)) for rewards in found] == [1, 1]
    assert all(rewards[0] > 0 for rewards in found)


def test_the_judged_env_gets_each_verdict_from_its_stand_in():
    command = [sys.executable, ROOT / "examples/judged.py", "--episodes", "16"]
    output = subprocess.check_output(command, env=ENVIRON, text=True)
    fits = [random.Random(seed).choice(range(4)) < 2 for seed in range(16)]
    assert f"mean reward {sum(1 if fit else 1 / 9 for fit in fits) / 16:.2f}" in output
