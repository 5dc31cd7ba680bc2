"""With no settings, a copy of an env is exact, or the user is told why there is none."""

import asyncio
import copy
import pickle
import sys

import msgspec
import numpy as np
import pytest
from gymnasium.vector import SyncVectorEnv

import envshard
from envpod.worker.lasting.notes import Note
from envshard import aio
from envshard.formats import checkpoints, values
from tests.support import lasting
from tests.support.compare import assert_same
from tests.support.envs import Puppet
from tests.support.faults import OTHER_KEY, Site
from tests.support.shards import kill_worker, local_shard

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

ENVS = f"{lasting.__name__}:make", "--client-kwargs", "*"
NUMBERS = "Curriculum", "Levels", "Visits", "Lazy", "Omitting", "Rebuilding", "Crowded"


@pytest.fixture(scope="module")
def home(module_shards):
    return module_shards.start(*ENVS).ready()


@pytest.fixture(scope="module")
def abroad(module_shards):
    return module_shards.start(*ENVS, variables=OTHER_KEY).ready()


def begin(pool, count=2, steps=57, **kwargs):
    envs, plain = pool.vector(count, kwargs=kwargs), twin(count, kwargs)
    assert_same(envs.reset(seed=1), plain.reset(seed=1))
    play([envs], plain, steps)
    return envs, plain


def twin(count, kwargs):
    plain = SyncVectorEnv([lambda: lasting.make(**kwargs)] * count)
    plain.action_space.seed(0)
    return plain


def play(vectors, plain, steps=120):
    for _ in range(steps):
        want = plain.step(actions := plain.action_space.sample())
        for envs in vectors:
            assert_same(envs.step(actions), want)


def all_kinds(*names):
    return [{"name": name, "is_locked": each} for name in names for each in (False, True)]


def test_each_kind_of_state_goes_through_a_kill_a_new_shard_a_drain_and_a_restore(shards):
    site = Site(shards, *ENVS)
    with envshard.connect(site.urls) as pool:
        pairs = [begin(pool, **kwargs) for kwargs in all_kinds(*NUMBERS, "Archive")]
        for fault in (site.kill, lambda: site.add_shard(pool), lambda: site.drain(pool)):
            fault()
            for envs, plain in pairs:
                play([envs], plain, 42)
        assert (pool.stats.replayed, pool.stats.moved, pool.stats.lost) == (32, 32, 0)
        for envs, plain in pairs:
            play([envs, pool.restore(envs.save())], plain)


@pytest.mark.parametrize("kwargs", all_kinds(*NUMBERS), ids=str)
def test_numbers_are_restored_under_another_key_also_from_a_copy(home, abroad, kwargs):
    with envshard.connect(home.url) as pool, envshard.connect(abroad.url) as other:
        envs, plain = begin(pool, **kwargs)
        play([envs := pool.restore(envs.save())], plain, 3000 if kwargs["name"] == "Visits" else 9)
        play([other.restore(envs.save())], plain)


def test_lasting_state_that_is_no_number_needs_the_key_and_is_named(home, abroad):
    with envshard.connect(home.url) as pool, envshard.connect(abroad.url) as other:
        env = pool.env(kwargs={"name": "Archive"})
        while not (env.reset() and has_late_note(env.save())):
            pass
        with pytest.raises(
            envshard.EpisodeLost, match=r"another key.*its (played|stage|word) is not as"
        ):
            other.restore(env.save())


def has_late_note(data):
    first = checkpoints.decode(data).slots[0].runs[0].entries[0]
    return len(msgspec.msgpack.decode(first.note[32:], type=Note).places) > 3


@pytest.mark.parametrize("name", ["OnABoard", "Streaming", "Closures"])
def test_what_no_pickle_holds_is_replayed(shards, name):
    site = Site(shards, *ENVS)
    with envshard.connect(site.urls) as pool:
        envs, plain = begin(pool, name=name)
        site.kill()
        play([envs, pool.restore(envs.save())], plain)


def test_each_env_draws_its_own_from_a_modules_generator_and_keeps_that(shards):
    def run(kills):
        site = Site(shards, *ENVS)
        with envshard.connect(site.urls) as pool:
            seen = [(envs := pool.vector(4, kwargs={"name": "Drawing"})).reset(seed=0)[0]]
            for step in range(40):
                if kills and step == 22:
                    site.kill()
                seen.append(envs.step([0] * 4)[0])
        return np.array(seen)

    calm = run(kills=False)
    assert len({*calm.flat}) == calm.size
    assert_same(calm[:, 0], np.random.default_rng(0).random(41))
    assert_same(run(kills=True), calm)


def test_a_log_has_each_line_once_after_a_kill(shards, tmp_path):
    site = Site(shards, *ENVS, "--kwargs", f'{{"name": "Logging", "path": "{tmp_path}/log"}}')
    with envshard.connect(site.urls) as pool:
        (envs := pool.vector(1)).reset()
        for step in range(50):
            if step == 33:
                site.kill()
            envs.step([0])
    assert (tmp_path / "log").read_text().split() == ["head", *map(str, range(1, 12))]


@pytest.mark.filterwarnings("ignore:.*is lost", "ignore:.*fresh env")
def test_a_loss_costs_an_episode_and_not_the_lasting_state():
    with envshard.local(Puppet, shards=1) as pool, pool.env() as env:
        for _ in range(5):
            env.reset()
        env.set_wrapper_attr("level", 7)
        with pytest.raises(envshard.EpisodeLost):
            env.step(("exit",))
        assert (env.reset()[1]["resets"], env.step(0)[1]) == (6, 8.0)


@pytest.mark.parametrize("source", ["own", "system"])
def test_every_copy_has_its_originals_secret(home, abroad, source):
    async def wins(episode, answer):
        return (await episode.step(answer))[1] == 1.0

    async def main():
        kwargs = {"name": "Secret", "source": source}
        async with aio.connect(home.url) as pool, aio.connect(abroad.url) as other:
            first, second = await pool.group(2, kwargs=kwargs)
            answer, data = await first.call("answer"), await first.save()
            copies = [second, await first.fork(), await pool.restore(data)]
            if source == "own":
                copies.append(await other.restore(data))
            else:
                with pytest.raises(envshard.EpisodeLost, match="its answer is not as it was"):
                    await other.restore(data)
            home.kill_worker()
            assert all([await wins(each, answer) for each in (first, *copies)])

    asyncio.run(main())


def test_a_tool_runs_once_through_a_kill_and_a_drain_and_restores_under_another_key(
    shards, tmp_path
):
    path = tmp_path / "sales"
    site = Site(shards, f"{lasting.__name__}:Shop", "--kwargs", f'{{"path": "{path}"}}')
    with envshard.connect(site.urls) as pool, pool.env() as env:
        for _ in range(3):
            env.reset(options={})
            assert env.call("sell") == 1
        site.kill()
        assert env.call("sell") == 2
        site.add_shard(pool)
        site.drain(pool)
        assert (env.call("sell"), path.read_text().split()) == (3, [*"11123"])
        with envshard.connect(site.elsewhere()) as other:
            assert other.restore(env.save()).call("sell") == 4


def test_a_fork_has_a_folder_of_its_own(home, tmp_path):
    async def main():
        async with aio.connect(home.url) as pool:
            episode = await pool.episode(kwargs={"name": "Scribe", "parent": str(tmp_path)})
            await episode.step("a")
            fork = await episode.fork()
            await episode.step("b")
            assert (await fork.step("c"))[0] == ["a", "c"]

    asyncio.run(main())


def test_a_slow_instance_is_put_back_for_each_episode():
    async def main():
        starts, infos = [], []
        async with aio.local(lasting.Workbench, shards=1) as pool:
            for tool in ("axe", "file", "awl"):
                async with pool.episode() as episode:
                    starts.append(episode.observation), infos.append(episode.info)
                    await episode.step(tool)
        assert starts == [lasting.Workbench().reset()[0]] * 3
        assert [len({info[name] for info in infos}) for name in ("name", "drawn")] == [1, 3]

    asyncio.run(main())


@pytest.mark.parametrize("env", [lasting.Tidy, lasting.Ledger])
def test_an_instance_that_cannot_be_put_back_whole_is_left_to_its_own_reset(env):
    async def main():
        async with aio.local(env, shards=1) as pool:
            for name in "abc":
                async with pool.episode() as episode:
                    assert episode.observation == []
                    await episode.step(name)

    asyncio.run(main())


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (self.path, "w")


def test_a_forged_note_runs_no_code_and_sets_no_text(home, tmp_path):
    with envshard.connect(home.url) as pool:
        env = pool.env(kwargs={"name": "Shop", "path": str(tmp_path / "sales")})
        env.reset(options={})
        checkpoint = checkpoints.decode(env.save())
        (slot,) = checkpoint.slots
        text = values.encode((False, "path", "plain", str(tmp_path / "forged")))
        note = Note([], pickle.dumps(Trap(str(tmp_path / "trap"))), [("env.inner", text)])
        reset, slot.marks = slot.runs[0].entries[0], []
        reset.note = reset.note[:32] + msgspec.msgpack.encode(note)
        assert pool.restore(checkpoints.encode(checkpoint)).call("sell") == 1
        reset.note = reset.note[:40]
        assert pool.restore(checkpoints.encode(checkpoint)).call("sell") == 1
    assert [each.name for each in tmp_path.iterdir()] == ["sales"]


GAME = """
import dataclasses, os, tempfile, threading
import its_settings

@dataclasses.dataclass
class Rules:
    lives: int = 1

RULES, NAMES, TABLE, PID = Rules(), [], {"a": 1, "b": [2]}, os.getpid()
ready, lock = False, None

def bonus():
    return 0

class Game:
    penalty = 0

    def __init__(self, table=TABLE):
        global ready, lock
        if not ready:
            lock, ready = threading.Lock(), True
        self.table = table

    def reset(self, seed=None):
        import its_plugin
        with lock:
            seen = RULES.lives, NAMES, self.table, self.penalty, its_settings.SIZE
            return (*seen, PID == os.getpid()), {}

    def step(self, action): ...
"""


def test_local_shards_have_the_variables_that_the_trainer_has_set(tmp_path, monkeypatch):
    files = {"its_game": GAME, "its_settings": "SIZE = 1"}
    files["its_plugin"] = "import its_game; its_game.NAMES.append('plugin')"
    for name, source in files.items():
        (tmp_path / f"{name}.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    game = __import__("its_game")
    try:
        game.RULES.lives, game.Game.penalty, game.its_settings.SIZE = 3, 4, 5
        game.TABLE["b"].append(6), game.NAMES.append("mine")
        want = copy.deepcopy(game.Game().reset())
        with envshard.local(game.Game, shards=1) as pool, pool.env() as env:
            game.Game.penalty = 9
            assert env.reset() == want
            kill_worker(local_shard(pool))
            assert env.reset() == want
    finally:
        for name in files:
            sys.modules.pop(name, None)
