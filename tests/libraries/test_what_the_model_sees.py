"""A model gets all that the library's own loop would show it, and nothing twice."""

import asyncio
import json
import os
import re
import subprocess
import sys
from collections import Counter

import pytest

import envshard
from envpod.worker.envs.libraries import reasoning_gym as envshard_reasoning_gym
from envshard.adapters.trl import environment_factory
from tests.libraries import own_loops
from tests.support.shards import ENVIRON

STRIDE = int(os.environ.get("STRIDE", "1"))  # All envs take ten minutes, so CI plays one in seven.
OFFLINE = {"PYTHONHASHSEED": "0", "HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1"}
# A program, since some questions depend on the hash seed.
QUESTIONS = """
import json, reasoning_gym
names = sorted(reasoning_gym.factory.DATASETS)[10:90:4]
make = lambda name: reasoning_gym.create_dataset(name, seed=0, size=1000)[777]["question"]
print(json.dumps({name: make(name) for name in names}))
"""


def lines(text):
    return Counter(line.strip() for line in text.splitlines() if line.strip())


def find_fault(seen, turns):
    """A line may come as often as the env has said it, or as any one whole text has it."""
    for at, (whole, _) in enumerate(turns):
        so_far = "\n".join(seen[: at + 1])
        if missing := [line for line in lines(whole) if line not in so_far]:
            return f"turn {at} lacks {missing[0]!r}"
    said = "\n".join(fresh for _, fresh in turns)
    for line, count in lines("\n".join(seen)).items():
        text = re.sub(r"^\[.*?\]\s(?=.)", "", line)
        if count > max(said.count(text), *(whole.count(line) for whole, _ in turns), 1):
            return f"{line!r} comes {count} times"
    return None


@pytest.mark.timeout(900)
@pytest.mark.parametrize(("library", "least"), [("gem", 100), ("textarena", 300)])
def test_every_env_that_runs_offline(library, least, monkeypatch):
    command = sys.executable, "-m", own_loops.__name__, library, str(STRIDE)
    played = json.loads(subprocess.check_output(command, env=ENVIRON | OFFLINE))
    for name, value in OFFLINE.items():
        monkeypatch.setenv(name, value)
    faults = {}
    with envshard.local(own_loops.make, shards=1, kwargs={"library": library}, reuse=False) as pool:
        for name, players, turns in played:
            env = environment_factory(pool, kwargs={"name": name, "players": players})()
            seen = [env.reset(seed=1) or ""]
            moves = own_loops.MOVES[library][: len(turns) - 1]
            seen += (asyncio.run(env.act(action=move)) for move in moves)
            if fault := find_fault(seen, turns):
                faults[name] = fault
    print(len(played), "envs")
    assert faults == {} and len(played) >= least // STRIDE


def make_questions(name="leg_counting"):
    return envshard_reasoning_gym.make(name)


def test_20_datasets_of_reasoning_gym():
    command = sys.executable, "-c", QUESTIONS
    questions = json.loads(subprocess.check_output(command, env=ENVIRON | OFFLINE))
    assert len(questions) == 20
    with envshard.local(make_questions, shards=1) as pool:
        for name, question in questions.items():
            env = environment_factory(pool, kwargs={"name": name})()
            assert env.reset(seed=777) == question, name
            assert env.reset(prompt=[{"role": "user", "content": question}], seed=777) is None
