"""With no settings, an env on a shard does what it does in the trainer's own process."""

import asyncio
import importlib
import io
import os
import random
import tempfile
import time

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete
from gymnasium.vector import SyncVectorEnv

import envshard
from tests.support.shards import kill_worker, local_shard


class Blank(gymnasium.Env):
    observation_space, action_space = Discrete(10**9), Discrete(2)

    def reset(self, seed=None, options=None):
        return self.draw(), {}

    def step(self, action):
        return self.draw(), 0.0, False, False, {}


GAME = """
class Game:
    def reset(self, seed=None): return 0, {}
    def step(self, action): return 0, 1.0, False, False, {}
"""


@pytest.mark.parametrize("is_imported", [True, False])
def test_an_edit_never_reaches_a_restarted_worker(tmp_path, monkeypatch, is_imported):
    (file := tmp_path / f"{tmp_path.name}.py").write_text(GAME)
    monkeypatch.syspath_prepend(tmp_path)
    game = importlib.import_module(file.stem).Game if is_imported else f"{file.stem}:Game"
    with envshard.local(game, shards=1) as pool:
        (env := pool.env()).reset()
        file.write_text(GAME.replace("1.0", "-100.0"))
        kill_worker(local_shard(pool))
        assert env.step(0)[1] == 1


class Maze(Blank):
    def __init__(self):
        self.layout = np.random.randint(10**8) + random.randrange(10**8)

    def draw(self):
        return self.layout


def test_constructors_follow_the_trainers_generators_and_draw_the_same_after_a_kill():
    def mazes(seed):
        random.seed(seed), np.random.seed(seed)
        with envshard.local(Maze, shards=1) as pool, envshard.local(Maze, shards=1) as other:
            envs = pool.vector(4)
            found = [*envs.reset()[0], *pool.vector(2).reset()[0], *other.vector(2).reset()[0]]
            kill_worker(local_shard(pool))
            assert [*envs.step([0] * 4)[0]] == [*other.restore(envs.save()).step([0] * 4)[0]]
            assert [*envs.step([0] * 4)[0]] == found[:4] and not pool.stats.lost
        assert np.random.random() == np.random.RandomState(seed).random()  # None was drawn.
        return found

    first = mazes(1)
    assert first == mazes(1) and len({*first, *mazes(2)}) == 16


class Split(Blank):
    def __init__(self):
        random.seed(42)
        self.train = random.sample(range(10**6), 9000)

    def draw(self):
        return random.choice(self.train)


def test_rows_whose_constructors_seed_alike_share_that_and_play_other_tasks():
    local = Split()
    with envshard.local(Split, shards=1) as pool:
        tasks = (envs := pool.vector(8)).reset()[0]
        assert len({*tasks}) == 8 and envs.get_attr("train") == (local.train,) * 8
        assert pool.env().reset() == Split().reset()


class Buggy(Blank):
    def __init__(self):
        self.rows = self.load("data")

    def load(self, path, split): ...


def test_a_constructors_own_type_error_is_raised():
    with pytest.raises(envshard.EnvError, match=r"missing 1 required .* 'split'"):
        envshard.local(Buggy, shards=1)


class Mailer:
    def __init__(self, log):
        self.log = log

    def reset(self, **row):
        self.folder = tempfile.TemporaryDirectory(prefix="task")
        return self.folder.name if row.get("where") else ""

    def send(self, text: str) -> str:
        """Send a mail."""
        if text.startswith("hang"):
            raise envshard.LoseEpisode(f"could not send {text}", cause="timeout")
        with open(self.log, "a") as file:
            print(text, file=file)
        return str(time.time_ns()) if text == "now" else "sent"


@pytest.fixture
def mail(tmp_path):
    with envshard.local(Mailer, shards=1) as pool:
        yield pool, pool.env(kwargs={"log": str(tmp_path / "log")})


def test_a_class_that_needs_a_clients_kwargs_shows_its_tools(mail):
    assert [tool["function"]["name"] for tool in mail[0].tools] == ["send"]


def test_a_loss_runs_no_tool_again_and_its_message_stays_text(mail, tmp_path, caplog):
    _, env = mail
    for number in range(20):
        env.reset(), env.call("send", str(number))
    with pytest.raises(envshard.EpisodeLost, match=r"hang\\x1b\[2J\\nFORGED"):
        env.call("send", "hang\x1b[2J\nFORGED")
    with pytest.warns(RuntimeWarning):
        env.reset()
    assert (tmp_path / "log").read_text().split() == [*map(str, range(20))]
    assert "FORGED" in caplog.text and "\x1b" not in caplog.text and "\nFORGED" not in caplog.text


def test_what_a_tool_returns_to_call_is_checked_in_a_replay(mail):
    pool, env = mail
    env.reset(), env.call("send", "hello")
    kill_worker(local_shard(pool))
    env.call("send", "now")
    kill_worker(local_shard(pool))
    with pytest.raises(envshard.EpisodeLost, match="its call of send gave another result"):
        env.step({"tool": "send", "arguments": {"text": "hello"}})


def test_a_killed_workers_temporary_directories_go(mail):
    pool, env = mail
    assert os.path.isdir(folder := env.reset(options={"where": True})[0])
    kill_worker(local_shard(pool))
    pool.close()
    assert not os.path.exists(folder)


class Points(Blank):
    score = paid = 0

    def draw(self):
        self.score += 1
        return 0

    def compute_reward(self):
        owed, self.paid = self.score - self.paid, self.score
        return owed


def test_a_compute_reward_that_changes_the_env_is_replayed():
    with envshard.local(Points, shards=1) as pool:
        (envs := pool.vector(1)).reset()
        envs.call("compute_reward"), envs.step([0])
        kill_worker(local_shard(pool))
        assert envs.call("compute_reward") == (1,)


class OldStyle:
    metadata = None

    def reset(self):
        return np.ones(2)

    def step(self, action):
        return np.zeros(2), 1.0, True, {}


def test_a_class_in_the_style_of_old_gym_is_served():
    with envshard.local(OldStyle, shards=1) as pool:
        observation, info = (env := pool.env()).reset(seed=1)
        assert (observation.tolist(), info) == ([1, 1], {})
        assert env.step(0)[1:] == (1.0, True, False, {})


def test_an_assignment_reaches_the_env_or_raises_and_a_vector_too_large_is_refused():
    def fall(env):
        env.unwrapped.gravity = 50.0
        env.unwrapped.np_random = np.random.default_rng(4)
        env.reset()
        return env.step(0)[0].tolist()

    with envshard.local("CartPole-v1", shards=1, timeout=600) as pool:
        env = pool.env()
        assert fall(env) == fall(gymnasium.make("CartPole-v1"))
        assert env.gravity == 50
        with pytest.raises(AttributeError, match="has no 'gravty'"):
            env.gravty = 1
        with pytest.raises(envshard.CapacityError, match=r"2048 cannot fit .* more `shards`"):
            pool.vector(2048)


class Reach(Blank):
    def __init__(self, reach=1.0, size=3):
        self.observation_space = Box(-reach, reach, (size,))

    def draw(self):
        return self.observation_space.high


def test_boxes_may_have_other_bounds_as_in_gymnasium():
    local = SyncVectorEnv([Reach, lambda: Reach(2.0)], observation_mode="different")
    with envshard.local(Reach, shards=1) as pool:
        envs = pool.vector(2, kwargs=[{}, {"reach": 2.0}], observation_mode="different")
        assert envs.reset()[0].tolist() == local.reset()[0].tolist()
        for each in (envs, pool.restore(envs.save())):
            assert each.observation_space == local.observation_space
        with pytest.raises(ValueError, match='pass observation_mode="different"'):
            pool.vector(2, kwargs=[{}, {"reach": 2.0}])
        with pytest.raises(ValueError, match=r"other spaces than env 0; check its kwargs$"):
            pool.vector(2, kwargs=[{}, {"size": 2}], observation_mode="different")


class Diary:
    """It is slow to make, and its pages lie where nothing can put them back."""

    def __init__(self):
        time.sleep(0.011)
        self.pages = io.StringIO()

    def reset(self, seed=None, options=None):
        self.pages.write(options["page"])
        return " ".join(self.pages.getvalue()), {}

    def step(self, action): ...


def test_an_instance_never_passes_to_another_client(shards):
    shard = shards.start(f"{__name__}:Diary")

    async def write(pool, page):
        async with pool.episode(options={"page": page}) as episode:
            return episode.observation

    async def main():
        async with envshard.aio.connect(shard.url) as one, envshard.aio.connect(shard.url) as other:
            return [await write(*each) for each in ((one, "a"), (one, "b"), (other, "c"))]

    assert asyncio.run(main()) == ["a", "a b", "c"]
