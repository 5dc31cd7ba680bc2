"""`make_quick` moves an object's attributes behind Python's back, so nothing else may change."""

import gc
import random
import sys
import weakref

import pytest

from envpod.worker.lasting.attributes import make_quick
from envshard import compiled


def new_class(base=object):
    return type("Thing", (base,), {})


def has_dict(thing):
    return any(type(each) is dict for each in gc.get_referents(thing))


def test_the_objects_of_an_env_lose_the_dicts_that_reading_them_made():
    kind = new_class()
    env, tile, watched = kind(), kind(), kind()
    env.grid, env.watched, tile.env = [(tile,)], watched, env
    vars(env), vars(tile)
    held = vars(watched)
    make_quick(env)
    if sys.version_info < (3, 13):
        is_left = compiled.STATE != "compiled"
        assert [*map(has_dict, (env, tile, watched))] == [is_left, is_left, True]
    watched.seen = 1
    assert held == {"seen": 1}
    assert vars(tile) == {"env": env}

    is_alive = weakref.ref(tile)
    del env, tile
    gc.collect()
    assert not is_alive()


@pytest.mark.parametrize("base", [object, list, Exception])
@pytest.mark.parametrize("names", [3, 29, 40])  # A class shares up to 30 names.
def test_any_use_of_an_object_gives_what_a_plain_dict_would(base, names):
    rng, kinds, value = random.Random(names), [new_class(base), new_class(base)], object()
    before, pairs = sys.getrefcount(value), []
    for turn in range(5000):
        if turn % 100 == 0:
            pairs = [*pairs[-3:], (kinds[0](), {})]
        (thing, expected), name, draw = rng.choice(pairs), f"n{rng.randrange(names)}", rng.random()
        if draw < 0.5:
            setattr(thing, name, value)
            expected[name] = value
        elif draw < 0.7:
            vars(thing)[name] = expected[name] = turn
        elif draw < 0.97 and name in expected:
            delattr(thing, name)
            del expected[name]
        elif 0.97 < draw < 0.99:
            thing.__dict__ = vars(thing).copy()
        elif draw > 0.99:
            thing.__class__ = rng.choice(kinds)
        make_quick(pairs)
        assert getattr(thing, name, None) == expected.get(name)
        if rng.random() < 0.5:
            assert [*vars(thing).items()] == [*expected.items()]
    del pairs, thing, expected
    assert sys.getrefcount(value) == before


def test_none_of_the_envs_code_runs():
    class Touchy(type):
        def __eq__(cls, other):
            compared.append(other)

    compared = []
    make_quick([Touchy("Card", (), {"__slots__": ()})()])
    assert not compared
