"""Envs and values as people have them. tests/trainers has those that need torch, pandas or gym."""

import asyncio
import copy
import dataclasses
import datetime
import decimal
import enum
import subprocess
import sys
import threading
import time
import uuid
from pathlib import Path, PurePosixPath

import gymnasium
import httpx
import numpy as np
import pydantic
import pytest
from gymnasium import spaces
from gymnasium.wrappers import TimeAwareObservation

import envshard
from envshard import aio
from envshard.core.history import journal
from envshard.formats import values
from tests.support.compare import assert_same
from tests.support.envs import Puppet
from tests.support.shards import ENVIRON, kill_worker, local_shard

PUPPET, NOTEBOOK = {"id": "Puppet"}, "tests.support.envs:Notebook"


@dataclasses.dataclass
class Point:
    x: int
    colour: enum.Enum


class Model(pydantic.BaseModel):
    text: str
    point: Point


def test_records_arrive_as_dicts_and_enums_as_their_values():
    model = Model(text="a", point=Point(1, enum.Enum("Colour", {"RED": "r"}).RED))
    assert values.decode(values.encode(model)) == {"text": "a", "point": {"x": 1, "colour": "r"}}


def test_dates_decimals_uuids_and_paths_keep_their_type(pool):
    now = datetime.datetime(2026, 1, 2, 3, 4, 5, 6, datetime.UTC)
    kinds = [now, now.date(), now.timetz(), datetime.timedelta(-1, 2, 3), decimal.Decimal("1.10")]
    info = {"all": [*kinds, uuid.UUID(int=7), Path("/a b"), PurePosixPath("c")]}
    with pool.env(kwargs=PUPPET) as env:
        env.reset()
        assert_same(env.step(("info", info))[4], info)


@pytest.mark.parametrize("rooms", [3, 60])
def test_an_info_that_refers_back_to_itself_arrives_as_text_at_once(rooms):
    hall = [{"name": name} for name in range(rooms)]
    for room in hall:
        room["doors"] = hall if rooms == 3 else [*hall]
    keys = []
    info = values.decode(values.encode_info({"hall": hall, "fine": [1]}), keys.append)
    assert info["fine"] == [1] and keys == ["info['hall']"]
    assert info["hall"] == repr(hall) if rooms == 3 else info["hall"].startswith("[{'doors'")


class Pays(Puppet):
    def step(self, action):
        return 0, action, False, False, {}


def test_a_reward_that_is_no_number_comes_as_it_is_and_a_vector_names_it():
    with envshard.local(Pays, shards=1) as pool:
        env, envs = pool.env(), pool.vector(2)
        env.reset(), envs.reset()
        for reward in (None, np.array([1.0, 2.0]), {"a": 1}):
            assert_same(env.step(reward)[1], reward)
        kill_worker(local_shard(pool))
        assert_same(env.step(decimal.Decimal(2))[1], 2.0)
        with pytest.raises(envshard.EnvError, match=r"env 1 gave the reward \{'a': 1\}"):
            envs.step([1, {"a": 1}])


TRAINER = """
import argparse, os, signal
from random import randrange
import ale_py, gymnasium, psutil, envshard
from numpy.random import rand

class Level(gymnasium.Env):
    observation_space = action_space = gymnasium.spaces.Discrete(2)
    def __init__(self):
        parser = argparse.ArgumentParser()
        parser.add_argument("--level", type=int, default=1)
        self.level = parser.parse_args().level
    def reset(self, seed=None, options=None):
        return 0, {"drawn": (randrange(10**9), rand())}

gymnasium.register("Level-v0", Level, disable_env_checker=True)
with envshard.local(lambda id="Level-v0": gymnasium.make(id), shards=1) as pool:
    assert pool.env(kwargs={"id": "ALE/Pong-v5"}).reset()[0].shape == (210, 160, 3)
    psutil.Process().children()[0].send_signal(signal.SIGINT)
    env = pool.env()
    drawn = [env.reset(seed=seed)[1]["drawn"] for seed in (1, 2, 1)]
    print(env.get_wrapper_attr("level"), drawn[0] == drawn[2], set(drawn[0]) & set(drawn[1]))
"""


def test_a_local_shard_has_the_trainers_registry_arguments_and_own_generators(tmp_path):
    (script := tmp_path / "train.py").write_text(TRAINER)
    printed = subprocess.check_output([sys.executable, script, "--level", "7"], env=ENVIRON)
    assert printed == b"7 True set()\n"


class Emulator(Puppet):
    alive = 0

    def __init__(self, rom):
        super().__init__()
        assert not Emulator.alive, "only one instance may live"
        Emulator.alive += 1

    def close(self):
        time.sleep(0.05)
        Emulator.alive -= 1


@pytest.mark.parametrize("concurrency", [1, 4])
@pytest.mark.parametrize("kwargs", [{"rom": "a"}, {}])
def test_the_instance_made_at_the_start_is_never_in_the_way(kwargs, concurrency):
    async def main():
        arguments = {"slots": 1, "kwargs": kwargs, "concurrency": concurrency}
        async with aio.local(Emulator, shards=1, **arguments) as pool:
            for rom in "abc":
                async with pool.episode(kwargs={"rom": rom}) as episode:
                    assert (await episode.step(0))[0] == 1

    asyncio.run(main())


class Recorder(Puppet):
    def close(self):
        time.sleep(0.1)
        super().close()


@pytest.mark.parametrize("concurrency", [1, 4])
def test_close_returns_when_every_env_has_closed(tmp_path, concurrency):
    with envshard.local(Recorder, shards=1, concurrency=concurrency) as pool:
        pool.vector(8, kwargs={"journal": str(tmp_path / "videos")}).close()
        assert (tmp_path / "videos").read_text().split() == ["closed"] * 8


def test_without_reuse_each_episode_has_a_fresh_instance():
    async def main():
        async with aio.local(Puppet, shards=1, reuse=False) as pool:
            for _ in range(2):
                async with pool.episode() as episode:
                    assert episode.info["resets"] == 1

    asyncio.run(main())


class Growing(Puppet):
    def reset(self, *, seed=None, options=None):
        self.action_space = spaces.Discrete(self.resets + 2)
        self.observation_space = spaces.Box(0, np.inf, (2,), np.int64)
        return super().reset()


def test_a_single_env_follows_spaces_that_a_reset_replaces():
    with envshard.local(Growing, shards=1) as pool, pool.env() as env:
        for size in (2, 3):
            env.reset()
            assert env.action_space == spaces.Discrete(size)
        own = spaces.Box(0, np.inf, (2,), np.int64, seed=0)
        env.observation_space.seed(0)
        assert env.observation_space == own
        assert_same(env.observation_space.sample(), own.sample())


def test_the_spec_and_the_time_limit_are_served_as_locally(pool):
    local = gymnasium.make("CartPole-v1", max_episode_steps=9)
    envs, env = (
        make(kwargs={"max_episode_steps": 9})
        for make in (lambda **k: pool.vector(1, **k), pool.env)
    )
    assert envs.get_attr("spec") == (env.spec,) == (local.spec,)
    assert envs.call("_max_episode_steps") == (9,)
    assert_same(*(TimeAwareObservation(each).reset(seed=0) for each in (env, local)))


class AnyText(spaces.Text):
    def contains(self, x):
        return isinstance(x, str) and x != "forbidden"


class Chat(Puppet):
    def __init__(self):
        super().__init__()
        self.action_space = AnyText(5)


def test_over_json_an_envs_own_text_space_decides(shards):
    url = shards.start("tests.client.test_awkward_envs:Chat").ready().url + "/v1/episodes"
    step = f"{url}/{httpx.post(url, timeout=60).json()['id']}/step"
    actions = "two words", "forbidden", 3, "more words"
    statuses = [httpx.post(step, json={"action": action}).status_code for action in actions]
    assert statuses == [200, 422, 422, 200]


class Goal(Puppet):
    def compute_reward(self, *_):
        return 1

    peek = compute_reward


def test_read_only_methods_do_not_fill_the_journal(monkeypatch):
    monkeypatch.setattr(journal, "MAX_ENTRIES", 5)
    with envshard.local(Goal, shards=1) as pool:
        vectors = {"compute_reward": pool.vector(1), "peek": pool.vector(1, read_only=["peek"])}
        for name, envs in vectors.items():
            envs.reset()
            assert [envs.call(name, 0) for _ in range(9)] == [(1,)] * 9
        kill_worker(local_shard(pool))
        assert [envs.step([0])[0].tolist() for envs in vectors.values()] == [[1], [1]]
        with pytest.raises(TypeError, match="list of methods"):
            pool.vector(1, read_only="peek")


def threaded_failure():
    threading.Thread(target=time.sleep, args=(3600,)).start()
    raise FileNotFoundError("no such level")


def shaped(**methods):
    return type("Odd", (), methods)


@pytest.mark.parametrize(
    ("env", "words"),
    [
        (threaded_failure, "no such level"),
        (dict, "made a dict, which has no reset and step. EnvShard serves a gymnasium.Env"),
        (
            shaped(reset=lambda self: 0, step=lambda self, a, b: 0),
            r"step\(a, b\) does not take one",
        ),
        (shaped(reset=lambda self, players: 0, step=lambda self, a: 0), "needs 'players'"),
    ],
)
def test_an_env_that_cannot_be_served_is_refused_at_the_start(env, words):
    with pytest.raises(envshard.EnvError, match=words):
        envshard.local(env, shards=1)


class Compiled:
    """As a method from pybind11, it has no signature."""

    def __call__(self, seed):
        return seed, {}

    @property
    def __signature__(self):
        raise ValueError("no signature found")


@pytest.mark.parametrize("reset", [Compiled(), lambda self, seed, options: (seed, {})])
def test_a_reset_with_no_signature_or_no_defaults_is_served(reset):
    with envshard.local(shaped(reset=reset, step=lambda self, a: 0), shards=1) as pool:
        assert pool.env().reset(seed=3) == (3, {})


class Colour(enum.Enum):
    RED = "red"


def test_the_references_in_a_tools_schema_can_be_followed():
    def paint(self, colours: list[Colour]):
        """Paint the wall."""

    with envshard.local(shaped(reset=lambda self: None, paint=paint), shards=1) as pool:
        root = pool.tools[0]["function"]["parameters"]
    assert root["properties"]["colours"]["items"] == {"$ref": "#/$defs/Colour"}
    assert root["$defs"]["Colour"]["enum"] == ["red"]


def test_a_class_of_tools_is_served_to_both_clients_and_over_json(shards):
    shard = shards.start(NOTEBOOK).ready()
    write = {"tool": "write", "arguments": {"text": "jam", "times": 2}}

    async def main():
        async with aio.connect(shard.url) as pool, pool.episode(options={"word": "jam"}) as episode:
            assert episode.observation == "Write jam."
            text, reward, *_ = await episode.step(write)
            assert (text[:7], reward, episode.done) == ("2 notes", None, False)
            shard.kill_worker()
            empty = {"tool": "write", "arguments": {"text": ""}}
            assert (await episode.step(empty))[0] == {"error": "nothing to write"}
            assert "not found" in (await episode.step({"tool": "get_reward"}))[0]["error"]
            with pytest.raises(envshard.InvalidAction, match="write"):
                await episode.step("jam")
            assert await episode.call("get_reward") == 2
            return pool.tools

    (tool,) = tools = asyncio.run(main())
    assert tool["function"] == {
        "name": "write",
        "description": "Add a note.",
        "parameters": {
            "type": "object",
            "properties": {
                "text": {"type": "string", "description": "What to write, word for word."},
                "times": {"type": "integer", "description": "How often."},
            },
            "required": ["text"],
        },
    }
    with envshard.connect(shard.url) as pool, pool.env() as env:
        assert env.reset()[0] == "Write tea." and pool.tools == tools
        with pytest.raises(envshard.InvalidAction):
            env.step(3)
        assert env.step(write)[1] is None and env.call("get_reward") == 0
    assert httpx.get(shard.url + "/v1/env", timeout=60).json()["tools"] == tools
    step = f"{shard.url}/v1/episodes/{httpx.post(shard.url + '/v1/episodes').json()['id']}/step"
    assert httpx.post(step, json={"action": "jam"}).status_code == 422
    assert httpx.post(step, json={"action": write}).json()["reward"] is None


class Team:
    """Its actions are its flags."""

    def reset(self, seed=None):
        return 0, {}

    def step(self, flags):
        return 0, 1.0, *flags, {}


def test_flags_by_agent_end_an_episode_when_they_say_so():
    cases = [
        (({"a": True, "__all__": False}, {"__all__": False}), (False, False)),
        (({"a": False, "__all__": True}, {"__all__": False}), (True, False)),
        (({"__all__": False}, {"__all__": True}), (False, True)),
        (({"a": True, "b": False}, {"a": False, "b": False}), (False, False)),
        (({"a": True, "b": True}, {"a": False, "b": False}), (True, False)),
        (({"a": False}, True), (False, True)),
    ]
    with envshard.local(f"{__name__}:Team", shards=1) as pool, pool.env() as env:
        for flags, ends in cases:
            env.reset()
            _, reward, terminated, truncated, _ = env.step(flags)
            assert (reward, dict(terminated), bool(terminated), bool(truncated)) == (
                1,
                flags[0],
                *ends,
            )


def test_a_deep_copy_of_an_env_goes_its_own_way(pool):
    with pool.env(kwargs={"id": "Puppet"}) as env:
        env.reset(), env.step(0)
        with copy.deepcopy(env) as twin:
            assert [each.step(0)[0] for each in (twin, twin, env)] == [2, 3, 2]
