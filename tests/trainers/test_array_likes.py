"""Tensors, images, data frames and old spaces, from the real libraries."""

import array
from collections import deque

import gymnasium
import numpy as np
import pandas
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import SyncVectorEnv
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import envshard
from envshard.formats import values
from tests.support.compare import assert_same
from tests.support.strategies import SPACES, seeded

FORMS = {
    "array": np.asarray,
    "list": lambda leaf: np.asarray(leaf).tolist(),
    "tensor": lambda leaf: torch.tensor(np.asarray(leaf)),
    "wider": lambda leaf: np.asarray(leaf, float if np.asarray(leaf).dtype.kind == "f" else None),
    "series": lambda leaf: pandas.Series(leaf) if np.ndim(leaf) == 1 else leaf,
    "deque": lambda leaf: deque(leaf) if np.ndim(leaf) else leaf,
    "buffer": lambda leaf: (
        array.array(leaf.dtype.char, leaf)
        if np.ndim(leaf) == 1 and leaf.dtype.char in "bBhilfd"
        else leaf
    ),
}


def reshape(space, value, form):
    if isinstance(space, spaces.Dict):
        return {key: reshape(space[key], value[key], form) for key in reversed(value)}
    if isinstance(space, spaces.Tuple):
        return tuple(reshape(*pair, form) for pair in zip(space, value, strict=True))
    is_array = isinstance(
        space, spaces.Box | spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary
    )
    return FORMS[form](value) if is_array else value


class Disguised(gymnasium.Env):
    def __init__(self, space=None, form="array"):
        self.observation_space, self.action_space = space or spaces.Discrete(2), spaces.Discrete(9)
        self.form = form

    def reset(self, *, seed=None, options=None):
        self.observation_space.seed(seed)
        return self.step(0)[0], {}

    def step(self, action):
        seen = reshape(self.observation_space, self.observation_space.sample(), self.form)
        return seen, torch.tensor(float(action)), torch.tensor(False), False, {}

    def oddities(self):
        gradient = torch.ones(2, requires_grad=True)
        frame = pandas.DataFrame({"n": [1, 2], "word": ["a", "b"]})
        return [torch.tensor(False), gradient, Image.new("RGB", (2, 1), "red"), frame]


@pytest.fixture(scope="module")
def disguised():
    with envshard.local("tests.trainers.test_array_likes:Disguised", shards=2) as pool:
        yield pool


def test_whatever_sync_vector_env_batches_is_batched_the_same(disguised):
    compared = set()

    @seeded(150)
    @given(SPACES, st.lists(st.sampled_from([*FORMS]), min_size=1, max_size=2))
    def check(space, forms):
        kwargs = [{"space": space, "form": form} for form in forms * 2]
        local = SyncVectorEnv(
            [lambda k=k: Disguised(**values.decode(values.encode(k))) for k in kwargs]
        )
        actions = torch.arange(len(kwargs))
        try:
            expected = [local.reset(seed=3), local.step(actions)]
        except (TypeError, ValueError):  # It does not batch this form for this space.
            return
        envs = disguised.vector(len(kwargs), kwargs=kwargs)
        assert_same([envs.reset(seed=3), envs.step(actions)], expected)
        envs.close()
        compared.update(forms)

    check()
    assert compared == set(FORMS)


def test_tensors_and_images_arrive_as_arrays_and_a_data_frame_as_its_columns(disguised):
    with disguised.env() as env:
        *arrays, frame = env.call("oddities")
    red = np.array([[[255, 0, 0]] * 2], np.uint8)
    assert_same(arrays, [np.array(False), np.ones(2, np.float32), red])
    assert {name: column.tolist() for name, column in frame.items()} == {
        "n": [1, 2],
        "word": ["a", "b"],
    }


def test_the_spaces_of_the_old_gym_package_are_converted():
    def make():
        import gym

        env = gym.make("Blackjack-v1", disable_env_checker=True).unwrapped
        env.action_space = gym.spaces.Dict(
            hit=gym.spaces.MultiBinary(1), bet=gym.spaces.Box(0, 1, ())
        )
        return env

    with envshard.local(make, shards=1) as pool:
        envs = pool.vector(2)
        assert envs.single_observation_space == spaces.Tuple(map(spaces.Discrete, (32, 11, 2)))
        assert envs.single_action_space["bet"] == spaces.Box(0, 1, ())
        assert envs.reset(seed=0)[0][0].dtype == np.int64


class Table(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(0, 9, (2, 3))
    action_space = gymnasium.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        return pandas.DataFrame({"c": [1, 2], "a": [3.5, 4], "b": [5, 6]}), {}


def test_a_data_frame_in_a_box_is_batched_as_its_array():
    with envshard.local(Table, shards=1) as pool:
        assert_same(pool.vector(2).reset(), gymnasium.vector.SyncVectorEnv([Table] * 2).reset())
