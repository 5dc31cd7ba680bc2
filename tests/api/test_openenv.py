"""The messages of /ws. tests/peers plays with OpenEnv's own client."""

import json

import pytest
from websockets.exceptions import ConnectionClosed
from websockets.sync.client import connect

from tests.support.envs import Gate
from tests.support.shards import wait_until


@pytest.fixture(scope="module")
def shard(module_shards):
    return module_shards.start("tests.support.envs:Form", "--slots", 1).ready()


@pytest.fixture
def socket(shard):
    with connect(f"ws://127.0.0.1:{shard.port}/ws", proxy=None) as opened:
        yield opened
    wait_until(lambda: not shard.metric("slots_used"))


def ask(socket, kind, **data):
    socket.send(json.dumps({"type": kind, "data": data}))
    return json.loads(socket.recv(60))["data"]


def test_dict_spaces_map_field_by_field(shard, socket):
    first = ask(socket, "reset", seed=1, episode_id="mine")
    assert first == {"observation": {"total": 0}, "reward": None, "done": False}
    stepped = ask(socket, "step", add=5, gate=0, metadata={"ignored": 1})
    assert stepped == {
        "observation": {"total": 5},
        "reward": 5,
        "done": False,
        "metadata": {"a": 1},
    }
    assert ask(socket, "state") == {"episode_id": "mine", "step_count": 1}
    assert json.loads(shard.get("/schema"))["action"]["required"] == ["add", "gate"]
    assert json.loads(shard.get("/metadata"))["name"].endswith("Form")
    socket.send('{"type": "close"}')
    with pytest.raises(ConnectionClosed):
        socket.recv(60)


def test_an_error_has_a_code_and_leaves_the_socket_open(socket):
    for text in ("{", "[" * 65):
        socket.send(text)
        assert json.loads(socket.recv(60))["data"]["code"] == "INVALID_JSON"
    assert ask(socket, "dance")["code"] == "UNKNOWN_TYPE"
    assert ask(socket, "step", add=1, gate=0)["code"] == "SESSION_ERROR"
    assert ask(socket, "reset", seed="x")["code"] == "VALIDATION_ERROR"
    ask(socket, "reset")
    assert ask(socket, "step", add=10, gate=0)["code"] == "VALIDATION_ERROR"
    assert ask(socket, "step", add=0, gate=0)["code"] == "EXECUTION_ERROR"
    assert ask(socket, "reset")["done"] is False


def test_at_capacity_the_socket_is_closed(shard, socket):
    ask(socket, "reset")
    with connect(f"ws://127.0.0.1:{shard.port}/ws", proxy=None) as second:
        assert ask(second, "reset")["code"] == "CAPACITY_REACHED"
        with pytest.raises(ConnectionClosed):
            second.recv(60)


def test_pings_are_answered_during_a_slow_step(socket):
    gate = Gate()
    ask(socket, "reset")
    socket.send(json.dumps({"type": "step", "data": {"add": 1, "gate": gate.action[1]}}))
    gate.wait_for(1)
    assert socket.ping().wait(60)
    gate.release()
    assert json.loads(socket.recv(60))["type"] == "observation"
