"""Stricter equality than `==`, and SyncVectorEnv as the oracle."""

import copy

import numpy as np
from gymnasium.spaces import Space
from gymnasium.vector import AutoresetMode, SyncVectorEnv

from envshard.formats.spaces import Opaque
from tests.support.envs import any_env


def assert_same(got, want):
    """Types, dtypes, shapes, key order and bits."""
    assert type(got) is type(want), (got, want)
    if isinstance(want, dict):
        assert_same(list(got), list(want))
        assert_same(list(got.values()), list(want.values()))
    elif isinstance(want, list | tuple):
        assert len(got) == len(want), (got, want)
        for pair in zip(got, want, strict=True):
            assert_same(*pair)
    elif isinstance(want, np.ndarray | np.generic):
        assert (got.dtype, got.shape) == (want.dtype, want.shape), (got, want)
        if want.dtype == object:
            assert_same(list(got.flat), list(want.flat))
        else:
            assert got.tobytes() == want.tobytes(), (got, want)
    elif isinstance(want, Space):
        assert got == want
        assert repr(got) == repr(want)
    else:
        assert got == want or repr(got) == repr(want), (got, want)


class Twins:
    """A remote vector and a local one, which must agree at every call."""

    def __init__(self, pool, n, kwargs=None, mode=AutoresetMode.NEXT_STEP, seed=0, make=any_env):
        self.remote = pool.vector(n, kwargs=kwargs, autoreset_mode=mode)
        makers = [lambda: make(**copy.deepcopy(kwargs or {}))] * n
        self.local = SyncVectorEnv(makers, autoreset_mode=mode)
        self.local.action_space.seed(seed)
        self.episodes = np.zeros(n, int)
        self._manual = mode is AutoresetMode.DISABLED
        self.both("reset", seed=seed)

    def both(self, method, *args, **kwargs):
        got = getattr(self.remote, method)(*args, **kwargs)
        want = getattr(self.local, method)(*copy.deepcopy(args), **copy.deepcopy(kwargs))
        assert_same(got, want)
        return want

    def step(self, count=1, actions=None):
        for _ in range(count):
            batch = self._sample() if actions is None else actions
            _, _, terminated, truncated, _ = self.both("step", batch)
            ended = terminated | truncated
            self.episodes += ended
            if self._manual and ended.any():
                self.both("reset", options={"reset_mask": ended})

    def _sample(self):
        is_opaque = isinstance(self.local.single_action_space, Opaque)
        return [0] * self.local.num_envs if is_opaque else self.local.action_space.sample()

    def play(self, episodes, actions=None):
        """Until every env has ended this many more."""
        goal = self.episodes + episodes
        while (self.episodes < goal).any():
            self.step(actions=actions)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.remote.close()
        self.local.close()


def assert_same_through_a_reset_and_a_kill(envs, plain, kill, steps):
    """For native vector envs that have been reset with one seed."""
    for step in range(steps):
        if step == steps // 3:
            assert_same(envs.reset(), plain.reset())
        if step == 2 * steps // 3:
            kill()
        actions = envs.action_space.sample()
        assert_same(envs.step(actions), plain.step(actions))
