"""Frames against docs/internals.md, written and read here with `struct` alone."""

import struct

import gymnasium
import msgspec
import numpy as np
import pytest
import xxhash
from hypothesis import given
from hypothesis import strategies as st

from envshard.formats import layouts
from envshard.formats.packing import Buffer, GeneratorState, PackedResult, Places
from tests.support.strategies import seeded
from tests.wire.test_stream import HEADER, Peer, bystander, request, shard  # noqa: F401 (fixtures)

pack = msgspec.msgpack.encode
INT = pack(["int"])


def opened(shard):  # noqa: F811
    peer = Peer(shard)
    kwargs = pack({"id": "CartPole-v1"})
    peer.send(peer.hello, ["open", 1, kwargs, True])
    peer.expect("welcome")
    return peer


def test_a_frame_is_answered_as_the_protocol_says(shard):  # noqa: F811
    peer, plain = opened(shard), gymnasium.make("CartPole-v1")
    seeded_reset = pack([{0: ["reset", 0, 0, False, pack(3), pack(None)]}, None, None])
    step = request(2, ops=b"\0", layout=INT, records=struct.pack("<q", 1))
    asked, checksum = [request(tail=seeded_reset), step], 0
    wanted = [(plain.reset(seed=3)[0], 0.0), plain.step(1)[:2]]
    for seq, (frame, (observation, reward)) in enumerate(zip(asked, wanted, strict=True), 1):
        peer.socket.send(frame)
        reply, layout = peer.next_frame(), pack(["array", "<f4", [4]])
        *head, starts = HEADER.unpack_from(reply)
        assert head == [0xC1, 0, 1, seq, len(layout), 0] and bool(starts) == (seq == 1)
        score, record = struct.pack("<d??", reward, False, False), observation.tobytes()
        seed = xxhash.xxh3_64_intdigest(score, checksum)
        checksum = xxhash.xxh3_64_intdigest(pack(["array", "<f4", [4], record]), seed)
        columns = layout + struct.pack("<Q", 1) + score + struct.pack("<Q", checksum)
        assert reply[HEADER.size :].startswith(columns)
        assert reply[HEADER.size + len(columns) + starts :] == record
    peer.socket.send(step)
    assert peer.next_frame() == reply


@pytest.mark.parametrize(
    ("frame", "complaint"),
    [
        (request()[:20], "truncated"),
        (request()[:-1], "truncated"),
        (request(count=2**32 - 1), "truncated"),
        (request(slots=(), ops=b""), "no rows"),
        (request(seq=2**64 - 1), "too high a seq"),
        (request(ops=b"\0"), "neither an action nor a reset"),
        (request(layout=INT, records=b"\0"), "truncated"),
        (request(layout=pack(["array", "|O8", [1]]), records=bytes(8)), "malformed layout"),
        (request(layout=pack(["array", "<f8", [2**40, 2**40]])), "malformed layout"),
        (request(layout=pack(["tuple", *[["array", "|u1", [2**27]]] * 200])), "malformed layout"),
        (request(tail=b"\x92"), "malformed"),
        (request(tail=pack([{1: ["reset", 0, 0, False, b"", b""]}, None, None])), "for no slot"),
        (request(tail=pack([{}, [b"", b""], None])), "differ in length"),
        (request(tail=pack([{}, None, [[1, 1, "", INT, 1], [0, 0]]])), "differ in length"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_malformed_frame_ends_its_own_connection_and_nothing_else(shard, frame, complaint):  # noqa: F811
    peer = opened(shard)
    peer.socket.send(frame)
    assert complaint in peer.refusal()


@seeded(50)
@given(st.permutations(range(6)), st.integers(1, 6), st.integers(0, 5))
def test_rows_are_gathered_and_scattered_as_numpy_does(order, count, width):
    rows, column = order[:count], np.arange(6 * width, dtype=np.uint8).reshape(6, width)
    source, gathered, scattered = Buffer(3), Buffer(), Buffer(6 * width)
    source.append(column.tobytes())
    Places(rows).gather(gathered, source, 3, width)
    assert gathered.take(0, gathered.size) == column[rows].tobytes()
    Places(rows).scatter(scattered, gathered, 0, width)
    column[order[count:]] = 0
    assert scattered.take(0, scattered.size) == column.tobytes()


@pytest.mark.parametrize("size", [0, 1, 16, 240, 241, 4090, 4093, 4096, 100_000])
def test_a_checksum_is_the_protocols_at_any_size(size):
    result, record = PackedResult(), np.random.default_rng(size).bytes(size)
    result.set_score(1.5, False, True)
    seed = xxhash.xxh3_64_intdigest(struct.pack("<d??", 1.5, False, True), 2**64 - 1)
    wanted = xxhash.xxh3_64_intdigest(b"abc" + record, seed)
    assert result.extend_checksum(2**64 - 1, [b"abc", record]) == wanted
    assert result.extend_checksum(2**64 - 1, [b"abc", np.frombuffer(record, "u1")]) == wanted


def test_a_generators_state_is_numpys_own_after_any_draw():
    generator = np.random.default_rng(0)
    reader = GeneratorState(generator.bit_generator)
    for dtype in (np.uint32, np.uint64, np.uint32):
        generator.integers(2**32 - 1, dtype=dtype)
        state = generator.bit_generator.state
        words = [state["state"][name].to_bytes(16) for name in ("state", "inc")]
        assert reader.read() == (*words, state["has_uint32"], state["uinteger"])


def test_a_dict_of_numbers_has_the_record_that_numpy_gives_each():
    kinds = [np.dtype(code).type for code in "?bBhHiIlLefd"] + [int, float, bool]
    info = {str(at): kind(at + 1) for at, kind in enumerate(kinds)}
    layout, record = layouts.pack(info)
    assert record == b"".join(np.array(each).tobytes() for each in info.values())
    for other in ({"12": 2**63}, {"12": 1.0}, {"0": True}, {"more": 1}):
        assert layout.pack(info | other) is None
    assert layout.pack(dict(reversed(info.items()))) is None
