"""Our framing against the `websockets` library's."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from websockets.frames import Frame, Opcode

from envshard import ProtocolError
from envshard.protocol import websocket
from tests.support.strategies import seeded

SIZES = st.sampled_from([0, 1, 125, 126, 8190, 65535, 65536, 70_000])


def read(data, masked=True, chunk=2**20):
    reader, found = websocket.FrameReader(masked), []
    while data:
        reader.make_space()
        count = min(chunk, reader.input.capacity - reader.input.size)
        reader.input.append(data[:count])
        data = data[count:]
        while reader.next():
            found.append((reader.opcode, reader.data.take(reader.at, reader.stop - reader.at)))
    return found


@seeded(40)
@given(st.lists(SIZES, max_size=4), st.booleans(), st.sampled_from([997, 8192, 2**20]))
def test_frames_are_read_however_they_are_cut(sizes, masked, chunk):
    payloads = [bytes(i % 251 for i in range(size)) for size in sizes]
    data = b"".join(Frame(Opcode.BINARY, each).serialize(mask=masked) for each in payloads)
    assert read(data, masked, chunk) == [(websocket.BINARY, each) for each in payloads]


@pytest.mark.parametrize("masked", [False, True])
def test_a_message_that_comes_alone_is_read_whole_and_only_when_whole(masked):
    for size in range(140):
        data = websocket.header(websocket.BINARY, size, masked) + bytes(range(size))
        assert read(data, masked) == [(websocket.BINARY, bytes(range(size)))]
        assert read(data[:-1], masked) == []


@pytest.mark.parametrize("size", [0, 125, 126, 65535, 65536])
def test_headers_are_the_standard_ones(size):
    ours = websocket.header(websocket.BINARY, size, masked=False) + bytes(size)
    assert ours == Frame(Opcode.BINARY, bytes(size)).serialize(mask=False)


def test_fragments_are_joined_around_a_ping():
    parts = [
        (Opcode.BINARY, b"a" * 200, False),
        (Opcode.PING, b"?", True),
        (Opcode.CONT, b"b", True),
    ]
    data = b"".join(Frame(*part).serialize(mask=True) for part in parts)
    assert read(data, chunk=1) == [(websocket.PING, b"?"), (websocket.BINARY, b"a" * 200 + b"b")]


@pytest.mark.parametrize(
    ("data", "complaint"),
    [
        (websocket.header(websocket.BINARY, 2**28 + 1, True), "268435457 bytes.*256 MiB"),
        (websocket.header(websocket.BINARY, 0, False), "masked"),
        (websocket.header(websocket.TEXT, 0, True), "not text"),
        (websocket.header(websocket.CONTINUATION, 0, True), "out of order"),
        (websocket.header(websocket.PING, 126, True), "control frame"),
        (websocket.header(0x42, 0, True), "extension"),
    ],
)
def test_a_bad_frame_is_refused_at_its_header(data, complaint):
    with pytest.raises(ProtocolError, match=complaint):
        read(data)
