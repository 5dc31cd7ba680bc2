"""What a pickle must keep. Each case is made twice: one is copied, and both then go on."""

import array
import pickle
from dataclasses import dataclass, field
from types import SimpleNamespace

import gymnasium
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from envpod.worker.snapshots import pickling
from envpod.worker.snapshots.reducers import constants
from tests.support.compare import assert_same


def copied(value):
    """Twice, since a copy's memory is owned in another way than its original's."""
    for _ in range(2):
        value = pickle.loads(pickling.dumps(value).data)
    return value


VIEWS = st.lists(
    st.tuples(st.slices(6), st.slices(4), st.sampled_from(["plain", "T", "frozen", "bytes"])),
    max_size=4,
)


@settings(derandomize=True, max_examples=300, deadline=None)
@given(VIEWS, st.booleans(), st.sampled_from("CF"), st.sampled_from(["f8", "i2", object]))
def test_views_share_memory_as_before(views, keeps_base, order, dtype):
    def make():
        base = np.arange(24).reshape(6, 4).astype(dtype, order)
        made = [base] if keeps_base else []
        for rows, columns, kind in views:
            view = base[rows, columns]
            if kind == "bytes" and dtype is not object and view.flags.c_contiguous and view.size:
                view = view.view(np.uint8)
            view.flags.writeable = kind != "frozen" or dtype is object
            made.append(view.T if kind == "T" else view)
        return made

    original, copy = make(), copied(make())
    for at, each in enumerate(original):
        if each.flags.writeable:
            each += 1
            copy[at] += 1
        assert [one.tolist() for one in copy] == [one.tolist() for one in original]


def test_parts_of_a_large_table_do_not_bring_it_along():
    table = np.zeros((100_000, 50))
    for parts, size in (([table[5:9], table[6:10]], 5 * 400), ([*table.T[:2]], 1_600_000)):
        assert len(pickling.dumps(parts).data) < size + 1000


@pytest.mark.parametrize("holder", [bytearray(8), array.array("B", bytes(8))])
def test_an_array_goes_on_showing_the_buffer_that_it_was_made_from(holder):
    holder, view = copied((holder, np.frombuffer(holder, np.uint8)[2:]))
    holder[3] = 7
    assert view[1] == 7


def test_a_view_of_mujocos_data_follows_the_simulation():
    def make():
        env = gymnasium.make("Hopper-v5")
        env.reset(seed=0)
        return env, env.unwrapped.data.qpos[1:], env.unwrapped.data.body("foot").xpos

    original, copy = make(), copied(make())
    for env, *_ in (original, copy):
        env.step(np.ones(3))
    assert_same(copy[1:], original[1:])


@pytest.mark.parametrize("newline", [None, "", "\n"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_an_open_file_goes_on_where_it_was(tmp_path, encoding, newline):
    (path := tmp_path / "words").write_bytes("café\r\nnaïve\r\n日本\nend".encode(encoding))
    with open(path, encoding=encoding, newline=newline) as file:
        file.readline()
        second = file.tell()
        file.readline()
        copy = copied(file)
        assert (copy.read(), copy.name) == (file.read(), file.name)
        copy.seek(second), file.seek(second)
        assert copy.readline() == file.readline()


def test_a_file_that_the_env_writes_to_is_refused(tmp_path):
    with open(tmp_path / "notes", "w+") as file, pytest.raises(pickle.PicklingError, match="notes"):
        pickling.dumps(file)


@dataclass
class Tile:
    name: str
    items: list = field(default_factory=list)


NOTHING, TILES = object(), {"grass": Tile("grass"), "more": [Tile("sand")]}


def test_a_constant_of_the_envs_module_stays_itself_unless_it_has_changed():
    pickling.note_own_modules({__name__})
    env = SimpleNamespace(held=NOTHING, under=TILES["grass"], own=Tile("grass"))
    data, copy = pickling.dumps(env).data, copied(env)
    assert copy.held is NOTHING and copy.under is TILES["grass"] and copy.own is not copy.under
    TILES["grass"].name = "mud"
    assert pickle.loads(data).under.name == "grass"


ROOMS = {"den": {"exits": ["hall"]}, "keys": {1}, "mixed": [np.zeros(1)]}


@pytest.mark.parametrize("beside", [None, np.arange(4)[1:]], ids=["quick", "with care"])
def test_a_container_of_the_envs_module_stays_itself_unless_it_has_changed(beside):
    pickling.note_own_modules({__name__})
    den, mixed = ROOMS["den"], ROOMS["mixed"]
    env = [den, den["exits"], ROOMS["keys"], dict(den), mixed, mixed[0], beside]
    copy = pickle.loads(data := pickling.dumps(env).data)
    assert copy[0] is den and copy[1] is den["exits"] and copy[2] is ROOMS["keys"]
    assert copy[3] == den and copy[3] is not den and copy[4][0] is copy[5]
    den["exits"].append("yard")
    copy = pickle.loads(data)
    den["exits"].pop()
    assert copy[0] == den and copy[0] is not den and copy[0]["exits"] is copy[1]


def test_a_pickle_with_an_address_is_in_doubt_and_one_with_its_own_objects_id_has_a_gap():
    for address in id(NOTHING), id(Tile), 0x71AB_0000_1230, 0xFFFF_8000_1230:
        made = pickling.dumps({address: 7})
        assert made.is_doubtful and not made.gap
    assert not pickling.dumps({2**40: 7}).is_doubtful
    assert "Tile" in pickling.dumps([tile := Tile("own"), {id(tile): 7}]).gap


def test_a_part_of_a_constant_stays_its_part():
    pickling.note_own_modules({__name__})
    (sand,) = TILES["more"]
    tile, items = copied((sand, sand.items))
    assert tile.items is items and copied(sand) is sand


def test_records_masked_arrays_and_columns_beside_objects_stay_views():
    table, plain = np.zeros(2, [("hp", int)]), np.zeros(2)
    mixed = np.zeros(2, [("hp", int), ("name", object)])
    made = table, table[1], plain, np.ma.masked_array(plain, [1, 0]), mixed, mixed["name"]
    table, record, plain, masked, mixed, names = copied(made)
    table["hp"], plain[:], mixed["name"] = 3, 4, "x"
    assert (record["hp"], masked.tolist(), names.tolist()) == (3, [None, 4], ["x", "x"])


def test_a_modules_object_that_hides_its_dict_is_no_obstacle():
    class Hiding:
        def __getattribute__(self, name):
            raise AttributeError(name)

    assert id(hidden := Hiding()) in constants.note({"hiding": {"it": hidden}})


class Fields:
    pass


class Forwarding:
    def __getattr__(self, name):
        return getattr(self.inner, name)


class AttrDict(dict):
    def __init__(self):
        self.__dict__ = self


@pytest.mark.parametrize("kind", [Fields, Forwarding, AttrDict])
@pytest.mark.parametrize("order", [1, -1])
def test_an_objects_dict_stays_shared_with_whatever_held_it(kind, order):
    copied(Fields())  # The quick pickler then knows the class.
    one, other = kind(), Fields()
    one.score, other.__dict__ = 0, vars(one)
    one, other, view = copied((one, other, vars(one))[::order])[::order]
    one.score += 1
    assert other.score == view["score"] == 1
    assert (view is one) == (kind is AttrDict)
