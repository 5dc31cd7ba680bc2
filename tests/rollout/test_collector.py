"""The collector against a slow reference that follows one env at a time."""

from functools import partial

import gymnasium
import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorWrapper
from hypothesis import given
from hypothesis import strategies as st

import envshard
from envshard.rollout import Collector, View
from tests.support.envs import Sampler
from tests.support.strategies import seeded

GAMMA, LAM = 0.9, 0.8
VIEWS = {
    "frames": View("obs", "-3:0"),
    "sparse": View("obs", "-4:0:2"),
    "action": View("action", -1),
    "rewards": View("reward", [-1, -3]),
}
BOX = spaces.Box(0, np.inf, (1,), np.float64)
SHAPES = {
    "box": (BOX, lambda x: x, lambda obs: obs),
    "dict": (spaces.Dict(x=BOX), lambda x: {"x": x}, lambda obs: obs["x"]),
    "tuple": (spaces.Tuple([spaces.Discrete(2), BOX]), lambda x: (1, x), lambda obs: obs[1]),
}
EPISODE = st.tuples(st.integers(1, 6), st.sampled_from(["terminated", "truncated", "both", "lost"]))


class Scripted(gymnasium.Env):
    """Plays episodes of given lengths and endings. Each observation is a new number."""

    def __init__(self, script, shape):
        self.observation_space, self._wrap, _ = SHAPES[shape]
        self.action_space = spaces.Discrete(7)
        self.script, self.episodes, self.counter = script, [], 0

    def _observe(self):
        self.counter += 1
        self.episodes[-1]["obs"].append(self.counter)
        return self._wrap(np.array([self.counter], float))

    def reset(self, *, seed=None, options=None):
        length, ending = self.script[len(self.episodes) % len(self.script)]
        self.episodes.append(
            {"obs": [], "action": [], "reward": [], "length": length, "end": ending}
        )
        return self._observe(), {}

    def step(self, action):
        now = self.episodes[-1]
        now["action"].append(action), now["reward"].append(0.5 * action + self.counter)
        end = now["end"] if len(now["action"]) == now["length"] else None
        flags = end in ("terminated", "both"), end in ("truncated", "both", "lost")
        return self._observe(), now["reward"][-1], *flags, {"lost": 1} if end == "lost" else {}


class ReportsLosses(VectorWrapper):
    def step(self, actions):
        *result, info = self.env.step(actions)
        lost = info.get("_lost", info.get("final_info", {}).get("_lost"))
        return *result, info if lost is None else {**info, "_envshard_lost": lost}


def seen_at(episode, t):
    def before(name, shift):
        return episode[name][t + shift] if t + shift >= 0 else 0

    frames = [episode["obs"][max(0, t + shift)] for shift in (0, -3, -2, -1, 0, -4, -2, 0)]
    return [*frames, before("action", -1), before("reward", -1), before("reward", -3)]


def flat(inputs, unwrap):
    parts = [unwrap(inputs[name]) for name in ("obs", "frames", "sparse")]
    parts += [inputs["action"], inputs["rewards"]]
    return np.hstack([part.reshape(len(part), -1) for part in parts])


def worth(seen):
    return np.asarray(seen) @ np.linspace(0.1, 1, 11)


def rows_of(env, mode):
    """(episode, t) for each real transition, and None for each other row."""
    for episode in env.episodes:
        for t in range(len(episode["action"])):
            yield None if (episode["end"], t + 1) == ("lost", episode["length"]) else (episode, t)
        if mode is AutoresetMode.NEXT_STEP:
            yield None


def lambda_return(rows):
    episode, t = rows[0]
    is_last, following = t + 1 == episode["length"], worth(seen_at(episode, t + 1))
    if is_last and episode["end"] != "truncated":
        following = 0
    elif not is_last and rows[1:] and rows[1]:
        following = (1 - LAM) * following + LAM * lambda_return(rows[1:])
    return episode["reward"][t] + GAMMA * following


@seeded(150)
@given(
    st.lists(st.lists(EPISODE, min_size=1, max_size=3), min_size=1, max_size=3),
    st.lists(st.integers(1, 8), min_size=1, max_size=3),
    st.sampled_from(AutoresetMode),
    st.sampled_from(list(SHAPES)),
)
def test_views_returns_and_statistics_equal_the_reference(scripts, sizes, mode, shape):
    envs = SyncVectorEnv(
        [partial(Scripted, s, shape) for s in scripts], copy=False, autoreset_mode=mode
    )
    collector, unwrap = Collector(ReportsLosses(envs), views=VIEWS), SHAPES[shape][2]

    def policy(inputs):
        return flat(inputs, unwrap).sum(1).astype(int) % 7, {"seen": flat(inputs, unwrap)}

    batches, start = [collector.collect(policy, size) for size in sizes], 0
    for batch, size in zip(batches, sizes, strict=True):
        returns, ended = batch.returns(lambda x: worth(flat(x, unwrap)), GAMMA, LAM), []
        for index, env in enumerate(envs.envs):
            rows = list(rows_of(env, mode))[start : start + size]
            assert batch.valid[:, index].tolist() == [row is not None for row in rows]
            for step, row in enumerate(rows):
                assert returns[step, index] == pytest.approx(
                    lambda_return(rows[step:]) if row else 0
                )
                if row:
                    episode, t = row
                    assert batch.extras["seen"][step, index].tolist() == seen_at(episode, t)
                    assert unwrap(batch.obs)[step, index] == episode["obs"][t]
                    assert batch.actions[step, index] == episode["action"][t]
                    if t + 1 == episode["length"]:
                        ended.append((step, index, sum(episode["reward"]), t + 1))
        statistics = list(zip(batch.episode_returns, batch.episode_lengths, strict=True))
        assert statistics == [each[2:] for each in sorted(ended)]
        start += size


@pytest.mark.parametrize(
    "view",
    [("obs", 1), ("action", 0), ("reward", "-2:0"), ("obs", "0:-2"), ("obs", "-2:0:0"), ("obs", []),
     ("obs", 0.5), ("obs", "last"), ("info", -1), ("obs", -(10**9))],
)  # fmt: skip
def test_a_view_of_the_future_or_of_nothing_is_refused(view):
    with pytest.raises(ValueError):
        View(*view)


def test_a_pair_of_actions_is_not_taken_for_actions_and_extras():
    space = spaces.Tuple([spaces.Text(3), spaces.Dict(a=spaces.Discrete(2))])
    envs = SyncVectorEnv([partial(Sampler, space)] * 2)
    collector, actions = Collector(envs, seed=0), envs.action_space.sample()
    assert collector.collect(lambda _: actions, 3).actions[0][0].tolist() == list(actions[0])
    assert collector.collect(lambda _: (actions, {"x": [1, 2]}), 3).extras["x"].shape == (3, 2)


@pytest.mark.parametrize("mode", ["NextStep", "SameStep", "Disabled"])
def test_halves_that_overlap_collect_what_one_vector_does(mode):
    def policy(inputs):
        sizes.add(len(inputs["obs"]))
        return (inputs["past"].sum((1, 2)) < 0).astype(np.int64), {"first": inputs["obs"][:, 0]}

    def value(inputs):
        return inputs["past"][:, 0, 0] + inputs["obs"][:, 1]

    sizes, views, kwargs = set(), {"past": View("obs", "-2:0")}, {"max_episode_steps": 10}
    plain = gym.make_vec("CartPole-v1", 7, "sync", {"autoreset_mode": mode}, **kwargs)
    with envshard.local("CartPole-v1", shards=2, kwargs=kwargs) as pool:
        ours = Collector(pool.vector(7, autoreset_mode=mode), views=views, seed=3, overlap=True)
        theirs = Collector(plain, views=views, seed=3)
        for steps in (1, 17, 60):
            got, wanted = (each.collect(policy, steps) for each in (ours, theirs))
            np.testing.assert_equal(vars(got), vars(wanted))
            np.testing.assert_equal(got.returns(value), wanted.returns(value))
        np.testing.assert_equal(ours.state_dict(), theirs.state_dict())
        calls = iter(range(3))  # It fails when one half is a step ahead.
        with pytest.raises(StopIteration):
            ours.collect(lambda inputs: (next(calls), policy(inputs))[1])
        later, wanted_later = ours.collect(policy, 5), theirs.collect(policy, 7)
        for row, ahead in ((0, 2), (1, 1)):
            seen = wanted_later.inputs["past"][ahead : ahead + 5, row]
            np.testing.assert_equal(later.inputs["past"][:, row], seen)
        with pytest.raises(ValueError, match="a row for each env"):
            ours.collect(lambda inputs: (policy(inputs)[0], {"shared": np.ones(2)}))
    assert sizes == {3, 4, 7} and wanted.truncated.any() and wanted.terminated.any()
    with pytest.raises(ValueError, match="straight from"):
        Collector(plain, overlap=True)
