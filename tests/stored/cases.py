"""What the stored checkpoints are of, and how each goes on. It uses only documented names."""

import hashlib
import importlib
import json
import sys
import zipfile
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pytest

import envshard

HERE = Path(__file__).parent
KEY = "the tests' key"
STEPS_BEFORE, STEPS_AFTER = 3, 12


@dataclass
class Case:
    env: str
    actions: list
    settings: dict = field(default_factory=dict)
    options: dict | None = None
    rows: int = 0  # Of a vector. With none it is a single env.
    mode: str = "NextStep"

    @contextmanager
    def pool(self, snapshots, **more):
        with pytest.MonkeyPatch.context() as patch:
            patch.syspath_prepend(HERE / "envs")
            patch.setenv("ENVSHARD_SNAPSHOT_KEY", KEY)
            env = self.env
            if env == "a script's class":
                script = importlib.import_module("kept_envs")
                # A snapshot that holds the class goes on only under the script that defines it.
                patch.setattr(sys.modules["__main__"], "__file__", script.__file__, raising=False)
                env = script.Scripted
            # The others' code changes with their libraries' versions.
            strict = {"on_new_code": "raise"} if self.env.startswith("kept_envs:") else {}
            with envshard.local(
                env, shards=1, snapshots=snapshots, **self.settings, **strict, **more
            ) as pool:
                yield pool

    def begin(self, pool):
        env = pool.vector(self.rows, autoreset_mode=self.mode) if self.rows else pool.env()
        env.reset(seed=5, options=self.options)
        if self.env == "kept_envs:Walk":
            env.set_wrapper_attr("level", 2)
        self.play(env, range(STEPS_BEFORE))
        return env

    def go_on(self, env):
        return self.play(env, range(STEPS_BEFORE, STEPS_BEFORE + STEPS_AFTER))

    def play(self, env, steps):
        """Returns a digest of each result."""
        results = []
        for step in steps:
            action = self.actions[step % len(self.actions)]
            *result, _ = env.step(np.array([action] * self.rows) if self.rows else action)
            if not self.rows and (result[2] or result[3]):
                result.append(env.reset(seed=step, options=self.options)[0])
            text = json.dumps(result, default=lambda value: value.tolist())
            results.append(hashlib.sha256(text.encode()).hexdigest()[:12])
        return results


def _tool(name, **arguments):
    return {"tool": name, "arguments": arguments}


def _kwargs(**kwargs):
    return {"kwargs": kwargs}


_SUM = {"prompt": [{"role": "user", "content": "Say 7."}], "reward_spec": {"ground_truth": "7"}}
_COMMANDS = "echo x >>log; cat log", "mkdir -p a; ln -sf ../log a/b; chmod 640 log; wc -l a/b"

CASES = {
    "base": {
        "vector": Case("CartPole-v1", [1], rows=3),
        "same-step": Case("FrozenLake-v1", [1, 2], rows=3, mode="SameStep"),
        "native": Case("CartPole-v1", [1], {"vectorized": True}, rows=3),
        "atari": Case("ale_py:ALE/Pong-v5", [2, 3, 3], _kwargs(obs_type="ram")),
        "mujoco": Case("InvertedPendulum-v5", [np.float32([0.5])]),
        "plain": Case("kept_envs:Walk", [1, 2]),
        "script": Case("a script's class", [1, 2]),
        "tools": Case("kept_envs:Abacus", [_tool("add", number=3)]),
        "opentinker": Case("kept_envs:Game", ["a", "b"]),
        "textarena": Case("textarena:GuessTheNumber-v0", [f"[{n}]" for n in range(1, 21)]),
        "sandbox": Case(
            "envshard.sandbox:Terminal",
            [_tool("bash", command=each) for each in _COMMANDS],
            options={"files": {"log": "first\n"}},
        ),
    },
    "libraries": {
        "gem": Case("gem:game:GuessTheNumber-v0-hard", [f"\\boxed{{{n}}}" for n in range(1, 21)]),
        "reasoning-gym": Case("reasoning_gym:leg_counting", ["4"], _kwargs(size=20, seed=4)),
        "skyrl": Case("skyrl_gym:gsm8k_multi_turn", ["#### 1"], options=_SUM | {"max_turns": 5}),
        "parallel": Case(
            "mpe2.simple_spread_v4:parallel_env", [{"agent_0": 1}], _kwargs(N=1, max_cycles=6)
        ),
        "in-turns": Case("pettingzoo.classic.connect_four_v3:env", [0, 1, 2]),
    },
    "peers": {
        "openenv": Case("kept_openenv:Adding", [{"number": 2}]),
        "envpool": Case(
            "envpool:make_gymnasium",
            [1],
            {"vectorized": True, **_kwargs(task_id="CartPole-v1")},
            rows=3,
        ),
    },
    "trainers": {
        "old-gym": Case("kept_envs:old_gym", [0, 1]),
        "tianshou": Case("kept_envs:tianshou_game", [0, 1, 2]),
        "tensors": Case("kept_envs:Tensors", [1]),
    },
}
"""By the virtual environment that has their libraries."""


def stored(group):
    """A test's parameters: each case and mode, with what every release wrote for it."""
    found = {}
    for path in sorted(HERE.glob(f"*/{group}.zip")):
        with zipfile.ZipFile(path) as archive:
            for name, results in json.loads(archive.read("results.json")).items():
                found.setdefault(name, {})[path.parent.name] = archive.read(name), results
    assert {name.partition("/")[0] for name in found} == CASES[group].keys()
    return [pytest.param(name, files, id=name) for name, files in found.items()]


def assert_goes_on(group, name, files):
    case, mode = CASES[group][name.partition("/")[0]], name.partition("/")[2]
    with case.pool(mode) as pool:
        for release, (checkpoint, results) in files.items():
            env = pool.restore(checkpoint)
            assert case.go_on(env) == results, release
            env.close()


def describe(episode):
    """All that a recorded episode tells, as one line."""
    names = "id ending length total_reward group parent seed first_step error options kwargs code"
    names += " actions rewards observations infos"
    fields = {name: getattr(episode, name) for name in names.split()}
    return json.dumps(fields, default=lambda value: value.tolist())
