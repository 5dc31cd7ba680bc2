import socket

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from envshard.errors import ProtocolError
from envshard.formats.packing import Buffer
from envshard.net import compression

FLAT, NOISE = bytes(2**18), np.random.default_rng(0).bytes(2**18)


@pytest.fixture
def compressor():
    with socket.socket() as sock:
        yield compression.Compressor(sock)


def expanded(data):
    source, target = Buffer(), Buffer()
    source.append(data)
    compression.expand(source, 0, source.size, target)
    return target.take(0, target.size)


def test_what_shrinks_comes_back_whole(compressor):
    (small,) = compressor.shrink([b"head", b"", FLAT])
    assert len(small) < 2**11 and expanded(small) == b"head" + FLAT


def test_noise_is_tried_ever_more_seldom_and_a_later_picture_is_noticed(compressor, monkeypatch):
    tries, compress = [], compression.compress
    monkeypatch.setattr(
        compression, "compress", lambda *a, **k: tries.append(1) or compress(*a, **k)
    )
    assert all(compressor.shrink([NOISE]) == [NOISE] for _ in range(1000)) and len(tries) < 15
    assert any(compressor.shrink([FLAT]) != [FLAT] for _ in range(1100))


@settings(max_examples=200, deadline=None, derandomize=True, database=None)
@given(st.integers(1, 60), st.binary(min_size=1, max_size=4), st.integers(0, 9))
def test_a_damaged_message_is_refused_or_has_the_size_that_it_claims(at, noise, cut):
    with socket.socket() as sock:
        (small,) = compression.Compressor(sock).shrink([FLAT])
    damaged = (small[:at] + noise + small[at + len(noise) :])[: len(small) - cut]
    try:
        assert len(expanded(damaged)) == len(FLAT) and not cut
    except ProtocolError as error:
        assert "compressed" in str(error) or "limit" in str(error)
