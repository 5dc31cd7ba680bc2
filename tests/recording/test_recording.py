"""A recording holds what the trainer saw. The oracle is a local env."""

import asyncio
import copy
import json
import pickle
import subprocess
import sys
import time
from collections import defaultdict

import gymnasium
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode
from gymnasium.vector.utils import iterate

import envshard
from envshard.adapters.trl import environment_factory
from envshard.recording import Record
from tests.recording.commands import run_cli
from tests.recording.games import Blank, Calculator, Captioned, Noisy, add
from tests.support.compare import Twins, assert_same
from tests.support.shards import ENVIRON, kill_worker, local_shard, wait_until

GAMES = "tests.recording.games"


class Diary(gymnasium.Wrapper):
    """Writes down a local env's episodes, as lists of observations, actions and rewards."""

    def __init__(self, env):
        super().__init__(env)
        self.episodes = []

    def reset(self, **arguments):
        observation, info = self.env.reset(**arguments)
        self.episodes.append(([observation], [], []))
        return observation, info

    def step(self, action):
        observation, reward, *rest = self.env.step(action)
        for column, value in zip(self.episodes[-1], (observation, action, reward), strict=True):
            column.append(value)
        return observation, reward, *rest


def by_env(run):
    found = defaultdict(list)
    for each in run:
        found[int(each.id.split("-")[1])].append(each)
    return found


@pytest.mark.parametrize("mode", AutoresetMode)
def test_it_holds_exactly_the_steps_through_a_kill_a_move_and_a_checkpoint(shards, tmp_path, mode):
    servers = [shards.start("CartPole-v1") for _ in range(2)]
    with envshard.connect([each.url for each in servers], min_shards=2, record=tmp_path) as pool:
        twins = Twins(pool, 4, mode=mode, make=lambda: Diary(gymnasium.make("CartPole-v1")))
        twins.step(50)
        servers[0].kill_worker()
        twins.step(50)
        servers[0].ready()
        servers[1].process.terminate()
        while servers[1].process.poll() is None:
            twins.step()
        saved = twins.remote.save()
        twins.remote.close()
        twins.remote = pool.restore(saved)
        twins.step(50)
        assert pool.stats.replayed and pool.stats.moved and not pool.stats.lost
    recorded = by_env(envshard.recording.open(tmp_path))
    for index, diary in enumerate(twins.local.envs):
        before, after = recorded[index], recorded[index + 4]
        seen = [(each.observations, each.actions, each.rewards) for each in before + after]
        if before[-1].ending == "abandoned":  # The checkpoint cut it in two.
            rest, start = seen.pop(len(before)), seen[len(before) - 1]
            assert after[0].first_step == before[-1].length
            assert_same(rest[0].pop(0), start[0][-1])
            seen[len(before) - 1] = tuple(a + b for a, b in zip(start, rest, strict=True))
        assert_same(seen, diary.episodes)
        assert before[0].seed == index and {each.ending for each in before[:-1]} == {"terminated"}
        for each in before + after:
            assert each.length == len(each.actions)
            assert each.total_reward == (each.length if each.ending == "terminated" else None)


@pytest.mark.slow
def test_any_step_opens_as_an_episode_or_an_env(tmp_path):
    with envshard.local("Pendulum-v1", shards=1, record=tmp_path) as pool:
        envs = pool.vector(2, kwargs={"max_episode_steps": 9})
        envs.set_attr("g", 3.0)
        envs.reset()
        for _ in range(25):
            envs.step(envs.action_space.sample())
    episode = [*envshard.recording.open(tmp_path)][1]
    assert (episode.seed, episode.ending, episode.length) == (None, "truncated", 9)

    async def go_on():
        async with envshard.aio.local("Pendulum-v1", shards=1) as pool:
            live = await pool.restore(episode.checkpoint(step=7))
            assert_same(live.observation, episode.observations[7])
            return await (await live.fork()).step(episode.actions[7])

    assert_same(asyncio.run(go_on())[0], episode.observations[8])
    with envshard.local("Pendulum-v1", shards=1) as pool:
        env = pool.restore(episode.checkpoint(step=0))
        assert_same([env.step(each)[1] for each in episode.actions], episode.rewards)
    for step, said in ((9, "ended with step 9"), (10, "from 0 to 9"), (1.5, "from 0 to 9")):
        with pytest.raises(ValueError, match=said):
            episode.checkpoint(step)


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
@pytest.mark.parametrize("env", [Noisy, Captioned])
def test_frames_that_no_replay_gives_back_are_kept(tmp_path, env, mode):
    """Eight of them pass through shared memory."""
    with envshard.local(env, shards=2, record=tmp_path) as pool:
        envs = pool.vector(8, autoreset_mode=mode)
        seen = [copy.deepcopy(envs.reset(seed=0)[0])]
        for _ in range(4):
            seen.append(copy.deepcopy(envs.step(envs.action_space.sample())[0]))
    wanted = zip(*([*iterate(envs.observation_space, each)] for each in seen), strict=True)
    recorded = [each.observations for each in envshard.recording.open(tmp_path)]
    assert_same(recorded, [*map(list, wanted)])


def test_frames_are_compressed_and_open_again(tmp_path):
    with envshard.local(Blank, shards=1, record=tmp_path) as pool:
        (env := pool.env()).reset(seed=1)
        seen = [env.step(step % 4)[0] for step in range(60)]
    (episode,), (file,) = envshard.recording.open(tmp_path), tmp_path.iterdir()
    assert file.stat().st_size < sum(each.nbytes for each in seen) / 10

    async def reopen():
        async with envshard.aio.local(Blank, shards=1) as pool:
            return (await pool.restore(episode.checkpoint(2))).observation

    assert_same(asyncio.run(reopen()), seen[1])


INTERRUPTED = """
import asyncio, os, signal, sys, envshard
async def play(pool, steps):
    async with pool.episode() as episode:
        for _ in range(2):
            await episode.step(0)
        if not steps:
            os.kill(os.getpid(), signal.SIGINT)
            await asyncio.Event().wait()
async def main():
    async with envshard.aio.connect(sys.argv[1], record=sys.argv[2]) as pool:
        await play(pool, True)
        await asyncio.gather(play(pool, False))
if sys.argv[3] == "aio":
    asyncio.run(main())
pool = envshard.connect(sys.argv[1], record=sys.argv[2])
for is_last in (False, True):
    env = pool.env()
    env.reset(), env.step(0), env.step(0)
    try:
        if is_last:
            os.kill(os.getpid(), signal.SIGINT)
            signal.pause()
        env.mark_scored()
    finally:
        if not is_last or sys.argv[3] == "finally":
            env.close()
"""


@pytest.mark.parametrize("how", ["aio", "finally", "exit"])
def test_a_rollout_that_its_trainer_stops_has_a_score_and_one_cut_by_ctrl_c_has_none(
    shards, tmp_path, how
):
    command = sys.executable, "-c", INTERRUPTED, shards.start("CartPole-v1").url, tmp_path, how
    assert (
        "KeyboardInterrupt"
        in subprocess.run(command, env=ENVIRON, capture_output=True, text=True).stderr
    )
    found = [(each.ending, each.total_reward) for each in envshard.recording.open(tmp_path)]
    assert found == [("abandoned", 2), ("abandoned", None)]


def test_under_trl_a_rollout_has_a_score_if_and_only_if_the_trainer_took_one(tmp_path):
    with envshard.local("CartPole-v1", shards=1, record=tmp_path) as pool:
        env = environment_factory(pool)()
        for steps, is_scored in ((0, True), (1, False), (2, True)):
            env.reset()
            for _ in range(steps):
                asyncio.run(env.act("0"))
            assert not is_scored or env.get_reward() == steps
    assert [each.total_reward for each in envshard.recording.open(tmp_path)] == [0, None, 2]


def test_a_score_and_its_tests_output_outlast_the_worker_and_an_error_has_its_traceback(tmp_path):
    with envshard.local(Calculator, shards=1, replayable=False, record=tmp_path) as pool:
        (env := pool.env()).reset(options={"name": "three"})
        env.step(add(3))
        assert env.call("get_reward") == 1
        kill_worker(local_shard(pool))
        with pytest.raises(envshard.EpisodeLost):
            env.call("total")
        env.reset(options={"target": 4})
        with pytest.raises(envshard.EnvError):
            env.call("add", "a")
        with pytest.raises(envshard.EpisodeLost):
            env.step(add(666))
    scored, lost = envshard.recording.open(tmp_path)
    assert (scored.ending, scored.total_reward, scored.task) == ("terminated", 1, "three")
    assert scored.test_output == "3 against 3"
    assert (lost.ending, lost.total_reward, lost.test_output) == ("lost", None, None)
    assert "int(amount)" in lost.turns[1].printed
    assert len(lost.task) == 12


@pytest.mark.parametrize("snapshots", ["never", "step"])
def test_groups_forks_tools_and_losses_have_their_ids(tmp_path, capfd, snapshots):
    async def play():
        record = Record(tmp_path, every=2)
        async with envshard.aio.local(
            Calculator, shards=1, snapshots=snapshots, record=record
        ) as pool:
            kept, other = [await pool.group(3, options={"target": 5}) for _ in range(2)]
            await kept[0].step(add(2))
            fork = await kept[0].fork()
            await fork.call("add", 3)
            await kept[0].step({"tool": "nothing", "arguments": {}})
            scores = [await each.call("get_reward") for each in (kept[0], fork, other[0])]
            with pytest.raises(envshard.EpisodeLost) as lost:
                await kept[1].step(add(666))
            assert scores == [0, 1, 0] and lost.value.episode_id == kept[1].id
            assert (
                kept[1].id in str(lost.value) and pickle.loads(pickle.dumps(lost.value)).episode_id
            )
            return [each.id for each in (*kept, fork)], [each.id for each in other]

    kept, other = asyncio.run(play())
    run = envshard.recording.open(tmp_path)
    first, lost, idle, fork = (run[each] for each in kept)
    assert [each.id for each in run.group(first.group)] == kept and len(run) == 7
    assert [(each.id, each.actions) for each in run.group(run[other[0]].group)] == [
        (each, None) for each in other
    ]
    assert first.observations == [
        "Reach 5.",
        "The total is 2.",
        {"error": "Tool nothing not found."},
    ]
    assert (first.ending, first.total_reward, first.options) == ("terminated", 0, {"target": 5})
    assert (fork.parent, fork.first_step, fork.actions, fork.total_reward) == (
        first.id,
        1,
        [add(3)],
        1,
    )
    assert (lost.ending, lost.cause, idle.ending) == ("lost", "crash", "abandoned")
    assert "cursed" in lost.error and idle.observations == ["Reach 5."]
    assert f"[{fork.id}] adding 3" in capfd.readouterr().out
    with pytest.raises(ValueError, match="actions were not recorded"):
        run[other[0]].checkpoint()


def test_a_vectors_errors_and_output_name_the_episode_also_after_a_recovery(tmp_path, capfd):
    class Loud(gymnasium.Wrapper):
        def step(self, action):
            print("stepping")
            return self.env.step(action)

    def make():
        return Loud(gymnasium.make("CartPole-v1", max_episode_steps=2))

    with envshard.local(make, shards=1, record=tmp_path) as pool:
        (envs := pool.vector(1, autoreset_mode="SameStep")).reset(seed=0)
        for count in range(9):
            if count == 5:
                kill_worker(local_shard(pool))
            envs.step(np.array([0]))
        with pytest.raises(envshard.EnvError) as raised:
            envs.step(np.array([7]))
    *ended, failed = envshard.recording.open(tmp_path)
    assert (len(ended), failed.ending, failed.id) == (4, "error", raised.value.episode_id)
    assert failed.total_reward is None and "return self.env.step(action)" in failed.traceback
    lines = [each for each in capfd.readouterr().out.splitlines() if each.endswith("stepping")]
    assert [each.split()[3] for each in lines[-4:]] == [
        f"[{e.id}]" for e in (*ended[-1:] * 2, failed, failed)
    ]


def test_the_variable_alone_records_and_episodes_with_one_seed_are_a_group(tmp_path, monkeypatch):
    monkeypatch.setenv("ENVSHARD_RECORD", str(tmp_path))
    with (
        envshard.local("CartPole-v1", shards=1) as pool,
        pickle.loads(pickle.dumps(pool)) as second,
    ):
        envs = [each.env() for each in (pool, pool, pool, second)]
        for env, seed in zip(envs, (1, 1, 2, 3), strict=True):
            env.reset(seed=seed)
    run = envshard.recording.open(tmp_path)
    assert [(each.seed, bool(each.group)) for each in run] == [(1, 1), (1, 1), (2, 0), (3, 0)]
    assert len([*tmp_path.iterdir()]) == 2


def test_a_native_vectors_rows_have_the_returns_of_the_same_env_here(tmp_path):
    local, ended = gymnasium.make_vec("CartPole-v1", 8), defaultdict(list)
    local = gymnasium.wrappers.vector.RecordEpisodeStatistics(local)
    with envshard.local("CartPole-v1", shards=1, vectorized=True, record=tmp_path) as pool:
        (envs := pool.vector(8)).reset(seed=0)
        local.reset(seed=0)
        for _ in range(100):
            envs.step(actions := local.action_space.sample())
            info = local.step(actions)[4]
            for row in np.flatnonzero(info.get("_episode", ())):
                ended[row].append((info["episode"]["r"][row], info["episode"]["l"][row]))
    for row, own in by_env(envshard.recording.open(tmp_path)).items():
        assert [(e.total_reward, e.length) for e in own if e.ending == "terminated"] == ended.pop(
            row
        )
    assert not ended


TRAINER = """
import sys, time, envshard
env = envshard.connect(sys.argv[1], record=sys.argv[2]).env(kwargs={"max_episode_steps": 10**9})
env.reset()
while True:
    env.step([0.0])
    print(time.time(), flush=True)
"""


def test_it_can_be_read_while_it_is_written_and_after_a_sigkill(shards, tmp_path):
    server = shards.start("Pendulum-v1", "--client-kwargs=max_episode_steps")
    command, times = (
        [sys.executable, "-c", TRAINER, server.url, tmp_path / "run"],
        tmp_path / "times",
    )
    with times.open("w") as file, subprocess.Popen(command, stdout=file, env=ENVIRON) as trainer:
        try:
            wait_until((tmp_path / "run").exists)
            run = envshard.recording.open(tmp_path / "run")
            (early,) = wait_until(lambda: [each for each in run if each.length])
            wait_until(lambda: run[early.id].seconds > 2)
            assert early.ending is None and len(early.actions) == early.length
        finally:
            trainer.kill()
    (episode,) = envshard.recording.open(tmp_path / "run")
    steps = [*map(float, times.read_text().split())]
    assert sum(each < steps[-1] - 1 for each in steps) <= len(episode.rewards) <= len(steps) + 1


@pytest.mark.parametrize("trouble", ["max_size", "disk"])
def test_training_goes_on_when_there_is_no_room(tmp_path, trouble):
    record = Record(tmp_path / "run", max_size="1Mi")
    with envshard.local("CartPole-v1", shards=1, record=record) as pool:
        if trouble == "disk":  # Each write to it fails as on a full disk.
            (tmp_path / f"run/{pool._session.core.id}.tmp").symlink_to("/dev/full")
        said = "max_size of 1Mi" if trouble == "max_size" else "recording .* has stopped"
        with pytest.warns(RuntimeWarning, match=said) as warned:  # Even the first reset may warn.
            twins = Twins(pool, 64, make=lambda: gymnasium.make("CartPole-v1"))
            deadline = time.time() + 60
            while time.time() < deadline and not any("stopped" in str(w.message) for w in warned):
                twins.remote.step(twins.remote.action_space.sample())
        twins.both("reset", seed=1)
        twins.step(30)
    assert (len(envshard.recording.open(tmp_path / "run")) > 0) == (trouble == "max_size")


def test_a_wrong_record_is_refused_before_anything_starts(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(ValueError, match=r"cannot record in .*file"):
        envshard.connect("http://127.0.0.1:1", record=tmp_path / "file")
    with pytest.raises(TypeError, match="record must be"):
        envshard.local("CartPole-v1", record=True)
    for wrong in ({"every": 0}, {"every": 1.5}, {"max_size": "lots"}):
        with pytest.raises(ValueError, match=next(iter(wrong))):
            Record(tmp_path, **wrong)


@pytest.mark.slow
@pytest.mark.parametrize("flags", [(), ("--snapshots=step",), ("--isolation=process",)])
def test_a_shards_metrics_count_each_episode_once_and_losses_by_cause(shards, flags):
    server = shards.start(f"{GAMES}:Calculator", *flags)

    async def play():
        async with envshard.aio.connect(server.url) as pool:
            won, failed, cursed = await pool.group(3)
            await won.step(add(1))
            await failed.step(add("a"))
            await failed.call("get_reward")
            server.kill_worker()
            await won.call("add", 2)
            await won.call("get_reward")
            with pytest.raises(envshard.EpisodeLost):
                await cursed.step(add(666))

    asyncio.run(play())
    (row,) = json.loads(run_cli("status", server.url, "--json").stdout)
    lost = {"timeout": 0, "crash": 1, "memory": 0, "shard": 0}
    assert row["episodes"].pop("tool_errors") >= 1  # A replay repeats it.
    assert row["episodes"] == {"count": 2, "steps": 3, "returns": 1, "lost": lost}
    assert f'envshard_episodes_total{{code="{row["code"]}",' in server.get("/metrics")
    assert "1 by crash" in run_cli("status", server.url).stdout


def test_a_setting_from_before_a_restore_is_kept_for_the_later_episodes(tmp_path):
    with envshard.local("CartPole-v1", shards=1, record=tmp_path) as pool:
        (env := pool.env()).reset(seed=0)
        env.set_wrapper_attr("gravity", 50.0)
        (restored := pool.restore(env.save())).reset(seed=1)
        wanted = [restored.step(0)[0] for _ in range(3)]
    later = max(envshard.recording.open(tmp_path), key=lambda each: each.length)
    with envshard.local("CartPole-v1", shards=1) as pool:
        assert pool.restore(later.checkpoint(2)).step(0)[0].tolist() == wanted[2].tolist()
