"""What a steady step touches, which way it was built, and arrays that are reused."""

import copy
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import SyncVectorEnv

import envshard
from tests.support.compare import Twins, assert_same
from tests.support.envs import any_env
from tests.support.shards import ENVIRON, ROOT

TRACED = '''
import sys, time, gymnasium, envshard
from envpod.worker.protocol.capacity import TELLING_SECONDS

def trace(into):
    def on_event(frame, event, _):
        if event == "call" and frame.f_globals["__name__"].startswith(("envshard.", "envpod.")):
            into.add(frame.f_globals["__name__"])
    sys.setprofile(on_event)

class Traced(gymnasium.Env):
    """Notes what its worker runs from one step to the next."""
    observation_space, action_space = gymnasium.spaces.Box(0, 1, (2,)), gymnasium.spaces.Discrete(2)
    def reset(self, *, seed=None, options=None):
        self.passed = []
        return self.observation_space.low, {"a": 0.5}
    def step(self, action):
        self.passed.append(set())
        trace(self.passed[-1])
        return self.observation_space.low, 0.0, False, False, {"a": 0.5}

with envshard.local(Traced, shards=1) as pool:
    envs, passed = pool.vector(1), []
    envs.reset()
    steady_at = time.monotonic() + TELLING_SECONDS  # Until then, its new load may be untold.
    while time.monotonic() < steady_at:
        envs.step([0])
    for actions in [envs.action_space.sample() for _ in range(50)]:
        passed.append(set())
        trace(passed[-1])
        envs.step(actions)
        sys.setprofile(None)
    print(*set.intersection(*passed), *set.intersection(*envs.get_attr("passed")[0]))
'''


def python(*arguments, cwd=ROOT, **variables):
    environ = {**ENVIRON, "PYTHONPATH": str(cwd), "ENVSHARD_NO_EXTENSIONS": "", **variables}
    return subprocess.check_output([sys.executable, *arguments], cwd=cwd, env=environ, text=True)


def test_the_architecture_names_each_file_that_a_steady_step_passes():
    passed = python("-c", TRACED, ENVSHARD_NO_EXTENSIONS="1").split()
    page = (ROOT / "docs/internals.md").read_text()
    table = page.partition("## One action, there and back")[2].partition("\n## ")[0]
    named = re.findall(r"^\| `([\w/]+)\.py` \|", table, re.MULTILINE)
    assert {name.replace("/", ".") for name in named} == set(passed)


def test_an_edit_is_never_hidden_by_a_stale_binary(tmp_path):
    for package in ("envshard", "envpod"):
        shutil.copytree(ROOT / package, tmp_path / package)
    ask = "-c", "import envshard as e; print(e.compiled.STATE, e.client.signals.__file__)"
    assert re.fullmatch(r"compiled .*\.so\n", python(*ask, cwd=tmp_path))
    assert "NO_EXTENSIONS is set" in python(*ask, cwd=tmp_path, ENVSHARD_NO_EXTENSIONS="1")
    with (tmp_path / "envpod/worker/calls/runner.py").open("a") as file:
        file.write("# An edit.\n")
    assert re.fullmatch(r"uncompiled: its source .*signals\.py\n", python(*ask, cwd=tmp_path))


def arrays_of(batch):
    if isinstance(batch, dict | tuple):
        parts = batch.values() if isinstance(batch, dict) else batch
        return [array for part in parts for array in arrays_of(part)]
    return [batch] if isinstance(batch, np.ndarray) else []


@pytest.mark.parametrize(
    "space",
    [
        spaces.Box(0, 1, (2, 3)),
        spaces.Discrete(5),
        spaces.Dict(z=spaces.Box(0, 1, (2,)), a=spaces.Tuple([spaces.Discrete(4)])),
        spaces.Dict(text=spaces.Text(3), box=spaces.Box(0, 1, (2,))),
    ],
    ids=repr,
)
def test_without_copy_observations_come_in_the_same_arrays_as_gymnasiums_do(pool, space):
    kwargs = {"id": "Sampler", "space": space}
    envs = pool.vector(4, kwargs=kwargs, copy=False)
    plain = SyncVectorEnv([lambda: any_env(**copy.deepcopy(kwargs))] * 4, copy=False)
    first, rewards = envs.reset(seed=0), []
    assert_same(first, plain.reset(seed=0))
    for _ in range(30):
        actions = plain.action_space.sample()
        step = envs.step(actions)
        assert_same(step, plain.step(actions))
        assert [*map(id, arrays_of(step[0]))] == [*map(id, arrays_of(first[0]))] != []
        rewards.append(step[1])
    assert len(set(map(id, rewards))) == 30
    envs.close()


def test_a_native_vector_reuses_its_arrays_too():
    with envshard.local("CartPole-v1", shards=2, vectorized=True) as own:
        envs = own.vector(4, copy=False)
        observations, _ = envs.reset(seed=0)
        before = observations.copy()
        assert envs.step(np.zeros(4, int))[0] is observations
        assert not np.array_equal(observations, before)


def test_action_arrays_may_change_their_dtype_and_strides_from_step_to_step(pool):
    with Twins(pool, 4, {"id": "Pendulum-v1"}) as twins:
        with pytest.raises(TypeError):
            twins.remote.step(np.array(1.0))
        wide = np.linspace(-1, 1, 8).reshape(4, 2)
        for actions in (wide[:, :1], wide[:, 1:].astype("f4"), wide[::-1, :1], wide[:, :1] > 0):
            twins.step(3, actions)
