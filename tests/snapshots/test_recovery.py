"""Envs that outlive their pod by snapshots."""

import asyncio
import random
import threading
from collections import Counter

import gymnasium
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode

import envshard
from envshard import aio
from envshard.core.history import journal
from tests.support.compare import Twins, assert_same
from tests.support.envs import Gate, Recorder
from tests.support.shards import free_port, kill_worker, local_shard, until, wait_until
from tests.support.stateful import stateful

pytestmark = pytest.mark.slow

STATEFUL, DUEL = "tests.support.stateful:stateful", "tests.support.stateful:Duel"
OPEN = "--client-kwargs", "*"
LASTING = [
    {"id": "sparse_rewards"},
    {"id": "Counter", "length": 5},
    {"id": "HalfCheetah-v5", "max_episode_steps": 12},
    {"id": "ale_py:ALE/Pong-v5", "max_episode_steps": 40},
    {"id": "minigrid:MiniGrid-Dynamic-Obstacles-6x6-v0", "max_episode_steps": 12},
]


def disturbances(shards, pool, first, ports, *arguments):
    """Yields after a kill, a scale-up, a drain and a second kill."""
    first.kill_worker()
    yield
    second = shards.start(*arguments, port=ports[1])
    wait_until(lambda: len(pool.shards) == 2)
    yield
    first.process.terminate()
    assert first.process.wait(60) == 0
    yield
    second.kill_worker()
    yield


@pytest.mark.parametrize("mode", ["periodic", "step"])
def test_state_that_outlives_resets_survives_kills_scaling_and_drains(shards, mode):
    ports, arguments = [free_port(), free_port()], (STATEFUL, *OPEN, "--snapshots", mode)
    first = shards.start(*arguments, port=ports[0])
    with envshard.connect([f"http://127.0.0.1:{port}" for port in ports]) as pool:
        vectors = [
            Twins(pool, 1, kwargs, autoreset, make=stateful)
            for kwargs, autoreset in zip(LASTING, list(AutoresetMode) * 2, strict=False)
        ]
        for twins in vectors:
            twins.play(episodes=6)
            twins.step(3)
        for _ in disturbances(shards, pool, first, ports, *arguments):
            for twins in vectors:
                twins.play(episodes=2)
                twins.step(3)
        assert pool.stats == envshard.Stats(replayed=10, moved=5, recreated_workers=2)


def test_a_native_vector_recovers_by_snapshots(shards, monkeypatch):
    arguments = ("CartPole-v1", "--vectorized", "--snapshots")
    for mode in ("periodic", "step"):
        monkeypatch.setattr(journal, "MAX_ENTRIES", 20 if mode == "step" else 100_000)
        first = shards.start(*arguments, mode, port=(ports := [free_port(), free_port()])[0])
        with envshard.connect([f"http://127.0.0.1:{port}" for port in ports]) as pool:
            envs = pool.vector(8)
            plain = [gymnasium.make_vec("CartPole-v1", 4) for _ in range(2)]
            envs.reset(seed=0), plain[0].reset(seed=0), plain[1].reset(seed=4)
            for _ in disturbances(shards, pool, first, ports, *arguments, mode):
                for _ in range(100):
                    actions = envs.action_space.sample()
                    halves = [
                        s.step(a)[0] for s, a in zip(plain, np.split(actions, 2), strict=True)
                    ]
                    assert_same(envs.step(actions)[0], np.concatenate(halves))
            assert (pool.stats.moved, pool.stats.lost) == (2, 0)


def test_any_number_of_calls_is_recovered_and_the_journal_stays_short(monkeypatch):
    monkeypatch.setattr(journal, "MAX_ENTRIES", 50)
    with envshard.local(STATEFUL, shards=1, snapshots="step") as pool:
        envs = pool.vector(1)
        envs.reset()
        for _ in range(200):
            envs.call("poke"), envs.step([0])
        envs.call("poke")
        kill_worker(local_shard(pool))
        assert envs.step([0])[0].tolist() == [201_202]
        with pytest.raises(envshard.EnvError) as caught:
            envs.step([("fail",)])
        assert caught.value.actions is None


@pytest.mark.parametrize(
    "flags", [[DUEL], [DUEL, "--concurrency", 64], ["tests.support.stateful:AsyncDuel"]], ids=str
)
def test_64_duels_survive_kills_and_no_answered_step_is_run_again(shards, tmp_path, flags):
    shard, calls = shards.start(*flags, *OPEN, "--snapshots", "step"), tmp_path / "calls"
    kills, rng = 20 if flags == [DUEL] else 3, random.Random(0)

    async def main():
        async with aio.connect(shard.url) as pool:
            kwargs = {"calls": str(calls)}
            episodes = await asyncio.gather(*(pool.episode(kwargs=kwargs) for _ in range(64)))
            in_flight = set()
            for turn in range(kills):
                moves = {each: f"{turn}-{number}" for number, each in enumerate(episodes)}
                before = [each.observation for each in episodes]
                late = rng.sample(episodes, 16)
                await asyncio.gather(*(e.step(moves[e]) for e in episodes if e not in late))
                steps = asyncio.gather(*(each.step(moves[each]) for each in late))
                in_flight |= {moves[each] for each in late}
                await asyncio.sleep(0), await asyncio.sleep(0)  # The steps leave.
                shard.kill_worker()
                await steps
                await until(lambda turn=turn: pool.stats.replayed == 64 * (turn + 1))
                assert [each.observation[:-2] for each in episodes] == before
            async with episodes[0].fork() as branch:
                lines = Counter(calls.read_text().split())
                assert (await branch.step("own"))[0][:-2] == episodes[0].observation
            assert (pool.stats.lost, lines["reset"]) == (0, 64)
            assert {line for line, count in lines.items() if count > 1 and "-" in line} <= {
                *in_flight,
                "closed-",
            }

    asyncio.run(main())


def test_a_group_is_one_reset_copied(tmp_path):
    async def main():
        kwargs = {"calls": str(tmp_path / "calls")}
        async with aio.local(DUEL, shards=2, kwargs=kwargs, snapshots="step") as pool:
            group = await pool.group(6)
            steps = await asyncio.gather(*(each.step("a") for each in group))
            assert len({step[0][0] for step in steps}) == 1 == len({step[1] for step in steps})
            assert len({step[0][2] for step in steps}) == 6
        assert (tmp_path / "calls").read_text().split().count("reset") == 1

    asyncio.run(main())


def test_a_periodic_snapshot_is_checked_by_the_steps_after_it(shards):
    shard = shards.start(STATEFUL, *OPEN, "--snapshots", "periodic")
    with envshard.connect(shard.url) as pool:
        envs = [pool.env(kwargs={"id": kind}) for kind in ("Duel", "Forgetful")]
        for env in envs:
            env.reset(), env.step("a")
        at_the_resets = shard.metric("snapshot_seconds_count")
        while shard.metric("snapshot_seconds_count") == at_the_resets:
            envs[1].step(("sleep", 0.1))  # Snapshots come by the env's own time.
        seen = envs[1].step("a")[0]
        shard.kill_worker()
        with pytest.raises(envshard.EpisodeLost, match=r"other results.*not deterministic"):
            envs[0].step("b")
        assert envs[1].step("b")[0] == seen + 1  # By a replay from its reset.


@pytest.mark.parametrize("mode", ["periodic", "step"])
def test_an_env_that_is_not_replayable_is_handed_over_and_never_copied(shards, tmp_path, mode):
    flags, calls = (
        (DUEL, *OPEN, "--no-replay", "--no-reuse", "--snapshots", mode),
        tmp_path / "calls",
    )
    first, port = shards.start(*flags), free_port()

    async def main():
        async with aio.connect([first.url, f"http://127.0.0.1:{port}"]) as pool:
            one, other = await pool.group(2, kwargs={"calls": str(calls)}, check=False)
            assert one.observation != other.observation
            with pytest.raises(envshard.EpisodeLost, match="not replayable"):
                await one.fork()
            with pytest.warns(RuntimeWarning, match="will refuse"):
                data = await one.save()
            with pytest.raises(envshard.EpisodeLost, match="not replayable"):
                await pool.restore(data)
            before = (await one.step("a"))[0]
            shards.start(*flags, port=port)
            await until(lambda: len(pool.shards) == 2)
            first.process.terminate()
            await until(lambda: first.process.poll() == 0)
            assert (await one.step("b"))[0][:-2] == before
            assert calls.read_text().split() == ["reset", "reset", "a", "b"]
            await one.close()
            await until(lambda: f"closed-{before[0]}" in calls.read_text())

    asyncio.run(main())


def test_without_replay_a_death_loses_only_the_episodes_whose_step_was_in_flight():
    with envshard.local(STATEFUL, shards=1, replayable=False, snapshots="step") as pool:
        envs, gate = pool.vector(2, kwargs={"id": "Swelling"}), Gate()
        envs.reset(), envs.step([0, 0])
        envs.send([gate.action], env_id=[1])
        gate.wait_for(1)
        kill_worker(local_shard(pool))
        wait_until(lambda: pool.stats.replayed)
        envs.send([0], env_id=[0])
        with pytest.warns(RuntimeWarning, match="env 1 is lost"):
            observations, _, _, truncated, _ = envs.recv()
        assert (observations.tolist(), truncated.tolist()) == ([2, 1], [False, True])


@pytest.mark.parametrize(
    ("action", "words"),
    [
        ("grab", r"Swelling.kept\['guard'\] cannot be pickled"),
        ("hoard", r"33 MiB.*kept\['noise'\]"),
    ],
)
def test_an_env_whose_snapshot_fails_goes_on_and_is_never_restored_stale(action, words):
    with envshard.local(STATEFUL, shards=1, snapshots="step") as pool:
        failing, healed = envs = [pool.env(kwargs={"id": "Swelling"}) for _ in range(2)]
        for env in envs:
            env.reset()
            with pytest.warns(RuntimeWarning, match=words):
                assert env.step((action,))[0] == 1
        with pytest.raises(envshard.EpisodeLost, match="cannot be saved"):
            failing.save()
        healed.step(("drop",))
        kill_worker(local_shard(pool))
        assert healed.step(0)[0] == 3
        with pytest.raises(envshard.EpisodeLost, match=words):
            failing.step(0)


def test_an_env_that_cannot_be_pickled_is_refused_at_start_by_the_attributes_name():
    with pytest.raises(envshard.EnvError, match=r"Puppet\.lock cannot be pickled"):
        envshard.local("tests.support.envs:Puppet", shards=1, snapshots="periodic")


def test_the_key_is_kept_for_the_user_alone_and_hidden_from_the_env(monkeypatch, tmp_path):
    monkeypatch.delenv("ENVSHARD_SNAPSHOT_KEY")
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    with envshard.local(STATEFUL, shards=1, snapshots="step") as pool:
        (variables,) = pool.vector(1).call("variables")
    path = tmp_path / "envshard/snapshot-key"
    assert path.stat().st_mode & 0o777 == 0o600
    assert "PATH" in variables and path.read_text().strip() not in str(variables)


class Spoilable(Recorder):
    def step(self, action):
        self.lock = threading.Lock() if action == 1 else None  # A lock does not pickle.
        return len(self.actions), *super().step(action)[1:]


def test_a_snapshot_that_fails_costs_its_neighbour_nothing(shards):
    shard = shards.start(f"{__name__}:Spoilable", "--snapshots", "step", "--no-replay")
    with envshard.connect(shard.url) as pool, pytest.warns(RuntimeWarning):
        envs = pool.vector(2)
        envs.reset()
        envs.step([1, 0])
        shard.kill_worker()
        wait_until(lambda: pool.shards is not None and pool.stats.lost)
        observations, _, _, truncated, _ = envs.step([0, 0])
    assert truncated.tolist() == [True, False] and observations[1] == 1
