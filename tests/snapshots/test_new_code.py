"""One run, one version of the env."""

import json
import subprocess
import sys
import warnings
from pathlib import Path

import pytest

import envshard
from envshard.formats import RELEASE
from tests.support.shards import ENVIRON, free_port, wait_until

pytestmark = pytest.mark.slow

GAME = """
class Game:
    def reset(self, seed=None):
        self.steps = 0
        return "{0}", {{}}

    def step(self, action):
        self.steps += 1
        return "{0}", self.steps, self.steps == 3, False, {{}}
"""


@pytest.fixture
def start(shards, tmp_path):
    """Starts a shard from a folder of its own, as a pod from an image."""

    def start_version(version, *flags, port=0):
        (folder := tmp_path / str(len([*tmp_path.iterdir()])) / "game").mkdir(parents=True)
        (folder / "__init__.py").write_text("from game.rules import Game")
        (folder / "rules.py").write_text(GAME.format(version))
        release = sys.executable, folder.parent
        return shards.start("game:Game", *flags, port=port, release=release)

    return start_version


def code_of(shard):
    return json.loads(shard.ready().get("/healthz"))["code"]


def roll(start, version, **arguments):
    port, old = free_port(), start("old")
    pool = envshard.connect([old.url, f"http://127.0.0.1:{port}"], **arguments)
    envs = pool.vector(2)
    envs.reset(), envs.step([0, 0])
    new = start(version, port=port)
    wait_until(lambda: len(pool.shards) == 2)
    return pool, envs, old, new


def test_a_pool_keeps_to_its_code_and_warns_once_before_any_result_of_the_new(start):
    pool, envs, old, new = roll(start, "new")
    with pool, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", RuntimeWarning)
        assert pool.vector(4).reset()[0] == ("old",) * 4
        command = Path(sys.executable).with_name("envshard"), "status", f"{old.url},{new.url}"
        table = subprocess.check_output(command, env=ENVIRON, text=True)
        codes = code_of(old), code_of(new)
        assert all(code in table for code in codes) and table.count(RELEASE) == 2
        old.process.terminate()
        wait_until(lambda: pool.shards[0].draining)
        assert [envs.step([0, 0])[0] for _ in range(2)] == [("old", "old")] * 2 and not caught
        assert [envs.step([0, 0])[0] for _ in range(3)] == [("new", "new")] * 3
        (warning,) = [str(each.message) for each in caught if "code" in str(each.message)]
        assert all(code in warning for code in codes)


def test_with_raise_a_pool_stops_when_its_own_code_is_gone(start):
    pool, envs, old, _ = roll(start, "new", on_new_code="raise")
    with pool, pytest.raises(envshard.Unavailable, match=f"code was {code_of(old)}"):
        old.kill()
        envs.step([0, 0])


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_the_same_code_in_another_image_is_no_change(start):
    pool, envs, old, _ = roll(start, "old", on_new_code="raise")
    with pool:
        old.kill()
        assert envs.step([0, 0])[1].tolist() == [2, 2]


SCRIPT = """
import pathlib, sys, envshard
with envshard.local(Game, shards=1, snapshots="step", on_new_code=sys.argv[1]) as pool:
    path = pathlib.Path("saved")
    env = pool.restore(path.read_bytes()) if path.exists() else pool.env()
    if not path.exists():
        env.reset()
    print(*env.step(0)[:2])
    path.write_bytes(env.save())
"""


def test_a_checkpoint_of_other_code_follows_the_setting_and_brings_none_of_it_along(tmp_path):
    def run(version, on_new_code):
        (tmp_path / "train.py").write_text(GAME.format(version) + SCRIPT)
        command = sys.executable, "train.py", on_new_code
        return subprocess.run(command, env=ENVIRON, cwd=tmp_path, capture_output=True, text=True)

    assert run("old", "raise").stdout == "old 1.0\n"
    assert "Unavailable: the env's code was" in run("new", "raise").stderr
    edited = run("new", "warn")
    assert edited.stdout == "new 2.0\n" and "when the checkpoint was saved" in edited.stderr


FACTORIES = """
import functools, pathlib, sys, envshard, gymnasium, rules
from random import choice
LEARNING_RATE, BONUS, WORDS = {rate}, {bonus}, {{"a", "b", "c", "d"}}
LAND, SEA = [], []
LEVEL = [LAND, SEA, {tile}]

class Game:
    def reset(self, seed=None):
        self.choose = choice
        return len(WORDS) + len(LEVEL), {{}}
    def step(self, action):
        return 0, rules.REWARD + BONUS, False, False, {{}}

def clipped():
    return gymnasium.wrappers.ClipAction(gymnasium.make("Pendulum-v1"))

make = {factory}
with envshard.local(make, shards=1, snapshots="step", on_new_code="raise") as pool:
    if (path := pathlib.Path("saved")).exists():
        pool.restore(path.read_bytes())
    else:
        (env := pool.env()).reset(seed=0)
        path.write_bytes(env.save())
"""
PENDULUM = "functools.partial(gymnasium.make, 'Pendulum-v1', g={})"


@pytest.mark.parametrize(
    ("factory", "edit", "is_new"),
    [
        ("Game", {"rate": "(  # One more line.\n0.1)"}, False),
        ("clipped", {"bonus": 1, "reward": 2}, False),
        ("lambda: Game()", {"bonus": 1}, True),
        ("Game", {"tile": "SEA"}, True),
        ("lambda: Game()", {"reward": 20}, True),
        (PENDULUM.format(10), {"factory": PENDULUM.format(1.6)}, True),
    ],
)
def test_new_code_is_whatever_makes_the_env_and_no_more(tmp_path, factory, edit, is_new):
    def run(reward=1, **fields):
        (tmp_path / "rules.py").write_text(f"REWARD = {reward}")
        # From standard input, as a notebook's code has no file either.
        source = FACTORIES.format(
            **{"rate": 1, "bonus": 0, "tile": "LAND", "factory": factory} | fields
        )
        options = {"env": ENVIRON, "cwd": tmp_path, "capture_output": True, "text": True}
        return subprocess.run([sys.executable, "-B", "-"], input=source, **options)

    assert run().returncode == 0
    ran = run(**edit)
    assert ("Unavailable: the env's code was" in ran.stderr, ran.returncode) == (is_new, is_new)
