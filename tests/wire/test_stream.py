"""A shard against docs/internals.md, through an independent WebSocket client."""

import base64
import resource
import secrets
import struct
from contextlib import ExitStack

import msgspec
import pytest
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect

import envshard
from envshard.formats import RELEASE
from envshard.net.http import Route
from envshard.protocol import websocket
from tests.support.envs import ANY
from tests.support.shards import wait_until

TOKEN = "open-sesame"
pack, unpack = msgspec.msgpack.encode, msgspec.msgpack.decode
PUPPET = pack({"id": "Puppet"})
HEADER = struct.Struct("<BBxxIQIII")


def request(seq=1, slots=(1,), ops=b"\1", layout=b"", records=b"", tail=b"", count=None):
    """By default it resets slot 1."""
    header = HEADER.pack(0xC1, 0, len(slots) if count is None else count, seq, len(layout), 0, 0)
    return header + layout + struct.pack(f"<{len(slots)}Q", *slots) + ops + records + tail


def step(seq, slots=(1,), action=b"\0"):
    return request(seq, slots, bytes(len(slots)), tail=pack([{}, [action] * len(slots), None]))


def count_in(frame):
    """A puppet's observation, which is how many steps it has taken."""
    _, _, rows, _, size, _, _ = HEADER.unpack_from(frame)
    assert rows == 1 and unpack(frame[HEADER.size :][:size]) == ["int"]
    return int.from_bytes(frame[-8:], "little")


@pytest.fixture(scope="module")
def shard(module_shards):
    return module_shards.start(
        ANY, "--client-kwargs", "id,size", "--snapshots=never", token=TOKEN
    ).ready()


@pytest.fixture(autouse=True)
def bystander(shard):
    """Whatever a test sends, another client's env goes on as if nothing had happened."""
    with envshard.connect(shard.url, token=TOKEN) as pool:
        env = pool.env(kwargs={"id": "Puppet"})
        env.reset()
        yield env
        assert env.step(0)[0] == 1
        assert pool.stats == envshard.Stats()


class Peer:
    def __init__(self, shard, headers=None, client=None, slots=()):
        headers = {"X-Envshard-Token": TOKEN} if headers is None else headers
        url = shard.url.replace("http", "ws") + "/v1/stream"
        self.socket = connect(
            url, additional_headers=headers, max_size=None, max_queue=1, proxy=None
        ).__enter__()
        self.hello = ["hello", 2, RELEASE, client or secrets.token_hex(16), list(slots)]

    def send(self, *items):
        self.socket.send(pack(items))

    def expect(self, tag):
        while True:
            message = self.socket.recv(60)
            for item in () if message[0] == 0xC1 else unpack(message):
                if item[0] == tag:
                    return item[1:]

    def next_frame(self):
        while (message := self.socket.recv(60))[0] != 0xC1:
            pass
        return message

    def ask(self, frame):
        self.socket.send(frame)
        return self.next_frame()

    def start(self):
        self.send(self.hello, ["open", 1, PUPPET, False])
        self.ask(request())
        return self

    def refusal(self):
        (message,) = self.expect("refusal")
        with pytest.raises(ConnectionClosed):
            self.expect("nothing")
        return message


@pytest.mark.parametrize("headers", [{}, {"X-Envshard-Token": "no"}, {"Authorization": "Basic !"}])
def test_a_wrong_or_missing_token_is_refused_on_loopback_too(shard, headers):
    with pytest.raises(InvalidStatus, match="401"):
        Peer(shard, headers)


@pytest.mark.parametrize("token", [None, "wrong"])
def test_the_client_says_what_is_wrong_with_its_token(shard, token):
    with pytest.raises(envshard.AuthError, match=r"token.*ENVSHARD_TOKEN"):
        envshard.connect(shard.url, token=token)


def test_a_refused_token_from_the_environment_is_named_as_such(shard, monkeypatch):
    monkeypatch.setenv("ENVSHARD_TOKEN", "stale")
    with pytest.raises(envshard.AuthError, match="refused the token in ENVSHARD_TOKEN"):
        envshard.connect(shard.url)


@pytest.mark.parametrize(
    "value", [f"Bearer {TOKEN}", "Basic " + base64.b64encode(f"me:{TOKEN}".encode()).decode()]
)
def test_the_token_may_come_as_authorization(shard, value):
    peer = Peer(shard, {"Authorization": value})
    peer.send(peer.hello)
    assert peer.expect("welcome")[1]["id"] == ANY


@pytest.mark.parametrize("rest", [["s" * 16, []], [{"fields": "of its own"}]])
def test_another_version_is_refused_with_both_releases_and_the_way_out(shard, rest):
    peer = Peer(shard)
    peer.send(["hello", 3, "9.1.0", *rest])
    both = (
        f"client is EnvShard 9.1.0 (protocol 3), and the shard is EnvShard {RELEASE} (protocol 2)"
    )
    assert f"{both}; install the shard's release" in peer.refusal()


def test_a_stream_begins_with_hello(shard):
    peer = Peer(shard)
    peer.send(["open", 1, PUPPET, False])
    assert "begin with hello" in peer.refusal()


@pytest.mark.parametrize(
    ("message", "complaint"),
    [
        (b"\xc1", "malformed"),
        (pack([["describe", 1, 2, False]])[:-1], "truncated"),
        (pack([["launch", 1]]), "launch"),
        (pack([["describe", -1, 2, False]]), ">= 0"),
        (b"\x91" * 100_000, "malformed"),
        (request(2, ops=b"\0", tail=pack([{}, [], None])), "differ in length"),
        ("text", "not text"),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_a_bad_message_ends_its_connection_with_the_cause(shard, message, complaint):
    peer = Peer(shard).start()
    peer.socket.send(message)
    assert complaint in peer.refusal()


def test_a_second_request_of_a_slot_that_has_one_ends_its_connection(shard):
    peer = Peer(shard).start()
    peer.send(["describe", 1, 2, False], ["describe", 1, 3, False])
    assert "out of turn" in peer.refusal()


def test_an_oversized_message_is_refused_before_it_is_sent(shard):
    peer = Peer(shard).start()
    peer.socket.socket.sendall(websocket.header(websocket.BINARY, 2**40, masked=True))
    assert "256 MiB" in peer.refusal()


def test_a_bad_value_fails_its_request_and_does_not_move_the_env(shard):
    peer = Peer(shard).start()
    peer.socket.send(step(2, action=b"\x92\xa4list" * 65 + b"\x00"))
    assert "64 levels" in peer.expect("failed")[3]
    assert count_in(peer.ask(step(3))) == 1


def test_another_clients_slot_cannot_be_named(shard):
    peer = Peer(shard)
    peer.send(peer.hello, ["close", 1])
    peer.socket.send(step(3))
    assert peer.expect("failed")[3] == "this client has no slot 1"


def test_the_shard_itself_refuses_kwargs_that_it_does_not_list(shard):
    peer = Peer(shard)
    peer.send(peer.hello, ["open", 1, pack({"journal": "x"}), False], ["describe", 1, 1, False])
    assert "clientKwargs" in peer.expect("failed")[3]


def test_a_step_that_is_sent_again_moves_the_env_once(shard):
    first = Peer(shard).start()
    answer = first.ask(step(2))
    second = Peer(shard, client=first.hello[3], slots=[1])
    second.send(second.hello)
    assert second.ask(step(2)) == answer
    assert count_in(second.ask(step(3))) == 2


def test_an_earlier_number_is_ignored_and_a_later_one_may_leave_a_gap(shard):
    peer = Peer(shard).start()
    assert count_in(peer.ask(step(5))) == 1
    peer.socket.send(step(4))
    assert count_in(peer.ask(step(9))) == 2


def test_a_frame_of_many_rows_stands_for_its_single_requests(shard):
    peer = Peer(shard).start()
    peer.socket.send(step(2, slots=(1, 1, 7)))
    assert peer.expect("failed")[3] == "this client has no slot 7"
    answer = peer.next_frame()
    assert peer.ask(step(2)) == answer and count_in(answer) == 1
    assert count_in(peer.ask(request(3))) == 0


def test_a_client_that_does_not_read_holds_up_nobody_and_little_memory(shard, bystander):
    peer, before = Peer(shard), shard.metric("resets_total")
    kwargs = pack({"id": "Noise", "size": 1_000_000})
    peer.send(peer.hello, *(["open", slot, kwargs, False] for slot in range(200)))
    for slot in range(200):
        peer.socket.send(request(seq=slot + 1, slots=[slot]))
    # A reply takes 1 MB however it is compressed, so the first turn may be this client's last.
    wait_until(lambda: shard.metric("resets_total") > before)
    for _ in range(300):  # Each of these would give the other client a turn.
        bystander.reset()
    assert shard.metric("resets_total") < before + 300 + 50  # The 4 MiB, a turn, and the sockets.
    peer.socket.socket.close()


def test_what_would_pass_the_message_limit_fails_only_its_own_call(shard):
    with envshard.connect(shard.url, token=TOKEN) as pool:
        env = pool.env(kwargs={"id": "Puppet"})
        env.reset()
        with pytest.raises(ValueError, match="256 MiB"):
            env.step(bytes(2**28))
        assert env.step(0)[0] == 1
        with pytest.raises(envshard.EnvError, match="256 MiB"):
            env.step(("swell", 2**28))
        assert env.reset()[0] == 0


@pytest.mark.slow
def test_connections_past_the_limit_are_refused_by_name(shards):
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, 2**14), hard))
    route = Route(shards.start("CartPole-v1").ready().url)
    with ExitStack() as held, pytest.raises(OSError, match=r"429 .*limit of 8192 connections"):
        for count in range(9000):  # noqa: B007
            held.enter_context(route.open_stream(None))
    assert count >= 8192
