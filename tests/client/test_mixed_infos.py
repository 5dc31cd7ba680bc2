"""Rows whose infos differ in keys and types are merged exactly as Gymnasium merges them."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

import envshard
from envshard.formats import layouts, values
from envshard.sync import infos

KINDS = [
    lambda n: {},
    lambda n: {"p": n},
    lambda n: {"p": n / 3, "x": np.full(2, n, np.float32)},
    lambda n: {"x": np.full(2, n, np.float64), "p": np.float32(n), "ok": np.bool_(n % 2)},
    lambda n: {"episode": {"r": n / 7, "l": n}, "name": f"task {n}", "pair": (n, "a")},
    lambda n: {"ok": True, "episode": {"l": 0.5, "none": {}}, "name": n},
    lambda n: {"name": "é" * n, "list": [n]},
    lambda n: {f"key {n}": n},
]


class Mixed(gym.Env):
    action_space = spaces.Discrete(2)
    observation_space = spaces.Dict(at=spaces.Discrete(99), goal=spaces.Text(200))

    def __init__(self, kinds):
        self.kinds = kinds

    def _draw(self):
        n = int(self.np_random.integers(1, 30))
        observation = {"at": n, "goal": "go" * (n if n < 29 else 70)}
        return observation, KINDS[self.np_random.choice(self.kinds)](n)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self._draw()

    def step(self, action):
        observation, info = self._draw()
        return observation, 1.0, observation["at"] < 5, False, info


def exactly(value):
    """With every type, dtype and the order of the keys."""
    if isinstance(value, dict):
        return [(key, exactly(part)) for key, part in value.items()]
    if isinstance(value, np.ndarray):
        return value.dtype, [*map(exactly, value)] if value.dtype == object else value.tolist()
    return (type(value), [*map(exactly, value)] if isinstance(value, tuple) else value)


@pytest.fixture(scope="module")
def pool():
    with envshard.local(Mixed, shards=2, kwargs={"kinds": [0]}) as made:
        yield made


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
@pytest.mark.parametrize("kinds", [[1, 2], [0, 2, 2, 3], [0, 1, 4], [4], [3, 4], [2, 6], [1, 7]])
def test_a_vector_equals_gymnasiums(pool, mode, kinds):
    theirs = gym.vector.SyncVectorEnv([lambda: Mixed(kinds)] * 12, autoreset_mode=mode)
    ours = pool.vector(12, kwargs={"kinds": kinds}, autoreset_mode=mode)
    assert exactly(ours.reset(seed=1)) == exactly(theirs.reset(seed=1))
    for _ in range(60):
        actions = np.zeros(12, np.int64)
        assert exactly(ours.step(actions)) == exactly(theirs.step(actions))
    ours.close()


@pytest.mark.parametrize("kinds", [[0, 1, 2, 3], [5, 1], [4, 0]])
def test_some_rows_are_merged_as_if_they_were_all(pool, kinds):
    merged = pool.vector(9, kwargs={"kinds": kinds})
    apart = pool.vector(9, kwargs={"kinds": kinds}, merge_infos=False)
    merged.reset(seed=2), apart.reset(seed=2)
    for turn in range(40):
        rows = [row for row in range(9) if (turn + row) % 3]
        for each in (merged, apart):
            each.send(np.zeros(len(rows), np.int64), rows)
        wanted = infos.merge(enumerate(apart.recv()[4]["rows"]), len(rows))
        assert exactly(merged.recv()[4]) == exactly(wanted | {"env_id": np.array(rows)})
    merged.close(), apart.close()


def test_a_layout_encodes_a_value_as_checksums_have_always_had_it():
    wide = {str(n): n**9 * (-1) ** n for n in range(20)}
    arrays = {"a": np.eye(3)[::2], "b": np.array(1), "c": np.float64(2), "d": np.int8(3)}
    for value in (*(each(5) for each in KINDS[:6]), wide, arrays, {"é": 1.5}, (1, {"a": "b"}), 7):
        (layout, record), pieces = layouts.pack(value), []
        layout.encode(value, pieces)
        assert record is not None and b"".join(pieces) == values.encode(value)


class Seeing(Mixed):
    observation_space = spaces.Dict(at=spaces.Box(0, 9, (5000,)), goal=spaces.Text(9))

    def _draw(self):
        return {"at": np.zeros(5000, np.float32), "goal": "door"}, {"legal": tuple("abc" * 20)}

    def step(self, action):
        return self._draw()[0], 0.0, True, False, self._draw()[1]


def test_a_recording_keeps_the_texts_beside_a_large_array(tmp_path):
    with envshard.local(Seeing, shards=1, kwargs={"kinds": []}, record=tmp_path) as own:
        (envs := own.vector(1)).reset(seed=0)
        envs.step([0])
    (episode,) = envshard.recording.open(tmp_path)
    assert [each["goal"] for each in episode.observations] == ["door"] * 2
    assert episode.infos[-1] == {"legal": tuple("abc" * 20)}
