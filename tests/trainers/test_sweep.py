"""A snapshot at a random step goes on as the plain env does, or is refused with the reason."""

import pickle
import random

import ale_py
import gymnasium
import minigrid
import pandas
import pytest
import torch
from stable_baselines3.common.atari_wrappers import AtariWrapper

import envshard
from envpod.worker.snapshots import pickling
from envshard.formats import values
from tests.support.compare import assert_same

gymnasium.register_envs(ale_py)
gymnasium.register_envs(minigrid)

GAMES = "Pong Breakout SpaceInvaders Seaquest Qbert Enduro MsPacman Asteroids Boxing Freeway"
MAZES = "Empty-Random-6x6 Dynamic-Obstacles-8x8 DoorKey-8x8 LavaGapS7 MultiRoom-N4-S5 Fetch-8x8-N3"
BOX2D = "LunarLander", "BipedalWalker", "CarRacing"


def is_installable(spec):
    """Versions 2 and 3 of the MuJoCo envs have moved to another package, and raise."""
    return isinstance(spec.entry_point, str) and spec.entry_point.startswith("gymnasium.")


NAMES = [spec.id for spec in gymnasium.registry.values() if is_installable(spec)]
NAMES.remove("Pusher-v4")  # It raises with MuJoCo 3 and later.
NAMES += [f"ALE/{game}-v5" for game in GAMES.split()]
NAMES += [f"MiniGrid-{maze}-v0" for maze in MAZES.split()]
NAMES += ["sb3:BreakoutNoFrameskip-v4", "sb3:ALE/SpaceInvaders-v5", "continuous:ALE/Pong-v5"]


def make(name="CartPole-v1"):
    kind, _, name = name.rpartition(":")
    kwargs = {"render_mode": "rgb_array", "continuous": kind == "continuous"}
    env = gymnasium.make(name, **kwargs if "ALE/" in name else {})
    return AtariWrapper(env) if kind == "sb3" else env


@pytest.fixture(scope="module")
def pool():
    with envshard.local(f"{__name__}:make", shards=1, snapshots="step", timeout=180) as pool:
        yield pool


def go_on(plain, env, steps):
    for _ in range(steps):
        action = plain.action_space.sample()
        expected = plain.step(action)
        assert_alike(env.step(action)[:4], expected[:4])
        if expected[2] or expected[3]:
            assert_alike(env.reset()[:1], plain.reset()[:1])


def assert_alike(got, want):
    """Rewards and flags arrive as floats and bools, and a JAX array as NumPy's."""
    scores = [kind(each) for kind, each in zip((float, bool, bool), want[1:], strict=False)]
    assert_same(got, (values.decode(values.encode(want[0])), *scores))


@pytest.mark.parametrize("name", NAMES)
def test_a_copy_goes_on_for_50_steps_as_its_original_does(pool, name, recwarn):
    rng, plain, env = random.Random(name), make(name), pool.env(kwargs={"name": name})
    plain.action_space.seed(seed := rng.randrange(2**31))
    assert_alike(env.reset(seed=seed)[:1], plain.reset(seed=seed)[:1])
    if name.startswith(BOX2D):
        with env, pytest.raises(envshard.EpisodeLost, match=r"cannot be saved.*cannot be pickled"):
            env.save()
        return
    # An action is repeated at one frame in four, so one copy would seldom show a fault.
    for _ in range(6 if "ALE/" in name else 1):
        go_on(plain, env, rng.randrange(1, 40))
        data, _ = env.save(), env.close()
        env = pool.restore(data)
        if "ALE/" in name:
            assert_same(env.render(), plain.render())
        go_on(plain, env, 50)
    env.close()


def test_views_of_a_tensor_share_it_and_frames_that_share_until_a_write_do_not():
    whole, frame = torch.zeros(4), pandas.DataFrame({"a": [1.0, 2.0], "b": ["x", "y"]})
    kept = pickling.dumps((whole, whole[2:], frame, frame.copy(deep=False))).data
    whole, part, frame, lazy = pickle.loads(kept)
    part += 1
    frame.loc[0, "a"] = 9.0
    assert (whole.tolist(), lazy["a"].tolist()) == ([0, 0, 1, 1], [1.0, 2.0])
