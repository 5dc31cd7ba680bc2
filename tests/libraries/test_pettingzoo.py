import json
import pkgutil
import random
import urllib.request

import pytest
from pettingzoo.test import parallel_api_test

import envshard
from envshard.adapters.pettingzoo import ShardParallelEnv

SPREAD = "mpe2.simple_spread_v4:parallel_env"


@pytest.mark.parametrize("name", [SPREAD, "mpe2.simple_tag_v4:parallel_env"])
def test_parallel_envs(compare, name):
    def direct(seed):
        env, rng = pkgutil.resolve_name(name)(max_cycles=6), random.Random(seed)
        yield None, env.reset(seed=seed)[0]
        while env.agents:
            actions = {agent: rng.randrange(5) for agent in env.agents}
            observations, rewards, *_ = env.step(actions)
            yield actions, observations, dict(rewards), not env.agents

    compare(name, direct, kwargs={"max_cycles": 6})


@pytest.mark.parametrize("game", ["tictactoe_v3", "connect_four_v3"])
def test_games_played_in_turns(compare, game):
    name = f"pettingzoo.classic.{game}:env"

    def direct(seed):
        env, rng, done = pkgutil.resolve_name(name)(), random.Random(seed), False
        env.reset(seed=seed)
        yield None, (seen := env.last()[0])
        while not done:
            env.step(move := rng.choice(seen["action_mask"].nonzero()[0].tolist()))
            seen, _, done, *_ = env.last()
            yield move, seen, dict(env.rewards), done

    compare(name, direct)


def test_the_parallel_api_test_passes():
    with envshard.local(SPREAD, shards=1) as pool:
        parallel_api_test(ShardParallelEnv(pool), num_cycles=60)
        assert len(ShardParallelEnv(pool, kwargs={"N": 2}).possible_agents) == 2


def test_several_agents_over_json(shards):
    url = shards.start(SPREAD, "--kwargs", '{"N": 1, "max_cycles": 2}').ready().url

    def post(path, body):
        headers = {"Content-Type": "application/json"}
        request = urllib.request.Request(url + path, json.dumps(body).encode(), headers)
        return json.load(urllib.request.urlopen(request))

    path = f"/v1/episodes/{post('/v1/episodes', {})['id']}/step"
    steps = [post(path, {"action": {"agent_0": 1}}) for _ in range(2)]
    assert [(s["done"], s["truncated"]) for s in steps] == [
        (d, {"agent_0": d}) for d in (False, True)
    ]
    assert steps[0]["reward"]["agent_0"] < 0
