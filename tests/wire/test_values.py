import collections
import enum
import threading

import gymnasium
import msgspec
import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st

from envshard import ProtocolError
from envshard.formats import values
from envshard.formats.batches import Joiner
from envshard.formats.spaces import Opaque
from envshard.protocol import messages as m
from tests.support.compare import assert_same
from tests.support.strategies import SPACES, VALUES, seeded


def round_trip(value):
    return values.decode(values.encode(value))


def nested(depth):
    value = 0
    for _ in range(depth):
        value = [value]
    return value


@seeded(300)
@given(VALUES)
def test_a_value_comes_back_with_its_type(value):
    assert_same(round_trip(value), value)


@pytest.mark.parametrize(
    "value",
    [
        (1, [2, (3,)]),
        np.float32(1),
        np.bool_(True),
        np.str_(""),
        {1: "a", (2, 3): None},
        "half a pair \ud83d",
        -(2**200),
        bytearray(b"x"),
        np.zeros((0, 3), np.float16),
        np.array(5, np.uint8),
        np.arange(12).reshape(3, 4).T,
        np.array([np.nan, -np.inf]),
        np.array([None, (1,), "a"], object),
        nested(64),
    ],
    ids=ascii,
)
def test_awkward_values_come_back_exactly(value):
    assert_same(round_trip(value), value)


def test_a_subclass_arrives_as_its_plain_type():
    color = enum.IntEnum("Color", "RED")
    point = collections.namedtuple("Point", "x")
    assert_same(round_trip([color.RED, point(1), collections.Counter("a")]), [1, (1,), {"a": 1}])


def test_a_generator_goes_on_where_it_was():
    generator = np.random.default_rng(1)
    generator.random()
    assert round_trip(generator).random() == generator.random()


@seeded(100)
@given(SPACES)
def test_a_space_comes_back_equal_and_samples_alike(space):
    twin = round_trip(space)
    assert_same(twin, space)
    space.seed(1), twin.seed(1)
    assert_same(twin.sample(), space.sample())


def test_a_space_of_an_unknown_class_is_opaque():
    class Mission(spaces.Space):
        pass

    opaque = round_trip(spaces.Dict(mission=Mission()))["mission"]
    assert opaque == Opaque("Mission")
    assert object() in opaque
    with pytest.raises(NotImplementedError, match="cannot be sampled"):
        opaque.sample()


def test_what_cannot_travel_is_named():
    with pytest.raises(TypeError, match="lock cannot travel"):
        values.encode({"a": threading.Lock()})
    with pytest.raises(TypeError, match="limit of 64 levels"):
        values.encode(nested(65))


def test_an_info_keeps_what_can_travel():
    info, keys = {"a": {"lock": threading.Lock(), "n": 0}}, []
    arrived = values.decode(values.encode_info(info), keys.append)
    assert arrived == {"a": {"lock": repr(info["a"]["lock"]), "n": 0}}
    assert keys == ["info['a']['lock']"]


@pytest.mark.parametrize(
    "node",
    [
        [],
        ["pickle", b""],
        ["array", "|O8", [1], bytes(8)],
        ["array", "<f8", [2], bytes(8)],
        ["scalar", "<f8", bytes(16)],
        ["dict", [["list"], 1]],
        ["generator", {"bit_generator": "seed"}],
        ["space", {"type": "Box"}],
        msgspec.msgpack.Ext(1, b""),
    ],
)
def test_a_malformed_value_is_a_protocol_error(node):
    with pytest.raises(ProtocolError):
        values.decode(msgspec.msgpack.encode(node))


@pytest.mark.parametrize("depth", [65, 100_000])
def test_deep_nesting_is_refused_by_name(depth):
    with pytest.raises(ProtocolError, match="limit of 64 levels"):
        values.decode(b"\x92\xa4list" * depth + b"\x00")


@seeded(100)
@given(VALUES, st.data())
def test_a_cut_value_is_a_protocol_error(value, data):
    encoded = values.encode(value)
    with pytest.raises(ProtocolError):
        values.decode(encoded[: data.draw(st.integers(0, len(encoded) - 1))])


def test_replies_too_large_for_one_message_travel_one_by_one(monkeypatch):
    replies = [m.Returned(slot, 1, bytes(600), False) for slot in range(3)]
    monkeypatch.setattr(m, "MAX_MESSAGE_BYTES", 1000)
    assert [m.decode_replies(each) for each in m.encode(replies)] == [[each] for each in replies]


def test_rows_that_only_add_up_to_the_spaces_size_are_not_taken_for_its_own():
    space = gymnasium.spaces.Box(0, 9, (2,), np.float32)
    rows = [np.array([1, 2], np.int32), np.array([3, 4], np.float32)]
    assert Joiner(space).join(list(map(values.encode, rows))).tolist() == [[1, 2], [3, 4]]
