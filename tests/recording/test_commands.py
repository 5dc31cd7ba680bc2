import asyncio
import json
import random
import re
import shutil
import sqlite3
from contextlib import closing, suppress

import httpx
import pytest
from starlette.testclient import TestClient

import envshard
from envshard.viewer import search
from envshard.viewer.page import create_app
from tests.recording.commands import run_cli, viewing
from tests.recording.games import Calculator, Curriculum, Painter, Ranked, add
from tests.support.shards import ROOT

pytestmark = pytest.mark.slow

GAMES = "tests.recording.games"
STORED = ROOT / "tests/surface/recording-1"
HOSTILE = "<script>alert(1)</script>\x1b[2J\ud800"


@pytest.fixture(scope="module")
def paintings(tmp_path_factory):
    folder = tmp_path_factory.mktemp("paintings")
    with envshard.local(Painter, shards=1, record=folder) as pool:
        (envs := pool.vector(2)).reset(seed=0)
        for _ in range(12):
            envs.step(envs.action_space.sample())
    return folder


@pytest.fixture(scope="module")
def sums(tmp_path_factory):
    async def play(folder):
        async with envshard.aio.local(Calculator, shards=1, record=folder) as pool:
            for number in range(60):
                async with pool.episode(
                    options={"target": HOSTILE if number < 2 else 3}
                ) as episode:
                    for _ in range(number % 5):
                        await episode.step(add(1))
                    await episode.step({"tool": HOSTILE, "arguments": {HOSTILE: HOSTILE}})
                    await episode.call("get_reward")
        return folder

    return asyncio.run(play(tmp_path_factory.mktemp("sums")))


def test_replay_finds_a_difference_in_an_observation_that_was_left_out(paintings):
    same, other = (run_cli("replay", paintings, f"{GAMES}:{e}Painter") for e in ("", "Other"))
    assert (same.returncode, same.stdout) == (0, "6 played, 0 different\n")
    assert other.returncode == 1 and "6 played, 4 different" in other.stdout
    assert other.stdout.count("differs at step 3, in the observation") == 4
    missing = run_cli("replay", paintings, f"{GAMES}:Painter", "--episode", "nothing")
    assert missing.returncode == 1 and "no episode nothing" in missing.stderr


def test_replay_checks_such_an_observation_beside_a_reward_that_is_no_number(tmp_path):
    with envshard.local(Ranked, shards=1, record=tmp_path) as pool:
        (env := pool.env()).reset()
        for _ in range(5):
            env.step(0)
    assert [each.total_reward for each in envshard.recording.open(tmp_path)] == [5]
    assert [
        run_cli("replay", tmp_path, f"{GAMES}:{e}Ranked").returncode for e in ("", "Other")
    ] == [0, 1]


def test_every_earlier_call_is_replayed_and_a_stopped_rollout_counts_in_the_curves(tmp_path):
    with envshard.local(Curriculum, shards=1, record=tmp_path) as pool:
        env = pool.env(reuse=True)
        for action in (1, 0, 1, 0):
            env.call("harder", 2)
            env.reset()
            env.step(action)
        env.close()
    assert run_cli("replay", tmp_path, f"{GAMES}:Curriculum").stdout == "4 played, 0 different\n"
    (points,) = search.curves(envshard.recording.open(tmp_path), search.Query()).by_code.values()
    assert [sum(getattr(p, name) for p in points.values()) for name in ("scored", "returns")] == [
        4,
        2,
    ]


def test_replay_keeps_what_an_env_wrote_from_the_terminal(sums):
    first = next(iter(envshard.recording.open(sums)))
    ran = run_cli("replay", sums, f"{GAMES}:OtherCalculator", "--episode", first.id)
    assert f"{first.id} differs at step 0" in ran.stdout and "\x1b" not in ran.stdout
    assert "<script>" in ran.stdout and "1 played" in ran.stdout


def test_export_filters_and_gets_back_what_was_left_out(paintings, sums, tmp_path):
    def export(folder, name, *flags):
        ran = run_cli("export", folder, tmp_path / name, *flags)
        assert ran.returncode == 0, ran.stderr
        return [*map(json.loads, (tmp_path / name).read_text().splitlines())]

    won = export(sums, "won", "--min-return=1")
    assert [each["actions"][:3] for each in won] == [[add(1)] * 3] * 12
    first, *rest = export(paintings, "whole", "--ending=terminated", f"--env={GAMES}:Painter")
    assert len(rest) == 3 and first["observations"][0] == Painter().reset(seed=0)[0].tolist()
    for name, flag, said in (
        ("won", "--format=jsonl", "exists already"),
        ("new", "--format=csv", "must be one of"),
        ("new", "--min-return=9", "none of the 6"),
        ("new", f"--env={GAMES}:OtherPainter", "does not repeat"),
    ):
        assert said in run_cli("export", paintings, tmp_path / name, flag).stderr
    assert sorted(each.name for each in tmp_path.iterdir()) == ["whole", "won"]


def test_the_page_needs_its_token_and_a_loopback_name_and_shows_frames(paintings):
    with viewing(paintings, f"--env={GAMES}:Painter") as url, httpx.Client(trust_env=False) as web:
        first = next(iter(envshard.recording.open(paintings)))
        assert web.get(f"{url}episodes/{first.id}").text.count('<img src="data:image/png') == 6
        assert web.get(url, headers={"Host": "localhost"}).status_code == 200
        assert web.get(url, headers={"Host": "rebound.test"}).status_code == 403
        bare = url.rsplit("/", 2)[0]
        for wrong in ("/", "/wrong/", f"/\u00e9/episodes/{first.id}"):
            assert web.get(bare + wrong).status_code == 403
        wrong = (
            "episodes/nothing",
            "groups/nothing",
            "episodes?page=0",
            "episodes?sort=key",
            "?since=nan",
        )
        assert [web.get(url + each).status_code for each in wrong] == [404, 404, 400, 400, 400]


def test_frames_end_where_the_env_goes_another_way(paintings):
    first = next(iter(envshard.recording.open(paintings)))
    with viewing(paintings, f"--env={GAMES}:OtherPainter") as url:
        page = httpx.get(f"{url}episodes/{first.id}", trust_env=False).text
    assert page.count('<img src="data:image/png') == 3 and "from step 3 on" in page


def test_replay_leaves_out_other_envs_and_says_when_a_targets_kwargs_differ(tmp_path, shards):
    for name, kwargs in (("FrozenLake-v1", {}), ("CartPole-v1", {"max_episode_steps": 1})):
        with envshard.local(name, shards=1, kwargs=kwargs, record=tmp_path) as pool:
            (env := pool.env()).reset(seed=0)
            env.step(0)
    here = run_cli("replay", tmp_path, "CartPole-v1")
    assert here.stdout == "1 left out; for each, it is of another env\n1 played, 0 different\n"
    there = run_cli("replay", tmp_path, shards.start("CartPole-v1").url)
    assert "1 different" in there.stdout and "{'max_episode_steps': 1}" in there.stderr


def page_of(folder):
    app = create_app(envshard.recording.open(folder), "t")
    return TestClient(app, base_url="http://localhost/t/")


def test_the_table_sorts_filters_and_pages_as_python_does(sums):
    run, web = envshard.recording.open(sums), page_of(sums)
    middle = sorted(each.started for each in run)[30]

    def listed(**query):
        pages = (web.get("episodes", params=query | {"page": page}).text for page in (1, 2))
        return [run[id] for page in pages for id in re.findall(r'episodes/([\w-]+)"', page)]

    lengths = [each.length for each in listed(sort="length", order="desc")]
    assert lengths == sorted((each.length for each in run), reverse=True)
    assert len({each.id for each in listed(sort="total_reward")}) == 60
    wanted = [each.id for each in run if each.started >= middle and each.total_reward >= 1]
    assert [each.id for each in listed(since=middle, min_return=1)] == wanted != []
    assert listed(ending="lost") == listed(code="' OR 1 --") == []
    transcript = web.get(f"episodes/{next(iter(run)).id}").text
    assert "<script" not in transcript and transcript.count("&lt;script&gt;") >= 4


def test_a_recording_of_format_1_opens_and_runs():
    run = envshard.recording.open(STORED)
    assert [*map(repr, run)] == (STORED / "episodes.txt").read_text().splitlines()
    assert all(len(each.observations) == each.length + 1 for each in run)
    for file in run.files():
        env = file.header.env.id
        assert run_cli("replay", file.path, env).stdout.endswith(" 0 different\n")


def test_a_file_that_cannot_be_read_is_named_with_its_trouble(tmp_path):
    original = sorted(STORED.glob("*.sqlite"))[0]
    path = tmp_path / original.name
    with pytest.raises(FileNotFoundError, match="no recording"):
        envshard.recording.open(tmp_path / "nothing")
    for data in (original.read_bytes()[:9000], b"", b"text" * 500):
        path.write_bytes(data)
        with pytest.raises(ValueError, match=f"{path.name} .*cut short"):
            envshard.recording.open(tmp_path)
    shutil.copy(original, path)
    with closing(sqlite3.connect(path)) as file:
        file.execute("PRAGMA user_version = 3")
    with pytest.raises(ValueError, match=r"has format 3.*upgrade"):
        envshard.recording.open(tmp_path)
    shutil.copy(original, tmp_path / "whole.sqlite")
    with pytest.warns(RuntimeWarning, match="has format 3"):
        assert len(envshard.recording.open(tmp_path)) > 0


def test_a_damaged_file_gives_its_own_steps_or_says_that_it_is_damaged(tmp_path):
    rng, refusals = random.Random(0), 0
    for original in sorted(STORED.glob("*.sqlite")):
        data = original.read_bytes()
        wanted = {each.id: repr(each.actions) for each in envshard.recording.open(original)}
        used = [at for at, byte in enumerate(data) if byte]
        for number in range(150):
            damaged = bytearray(data)
            for at in rng.sample(used, 3):
                damaged[at] = rng.randrange(256)
            (path := tmp_path / f"{number}.sqlite").write_bytes(damaged)
            try:
                for each in envshard.recording.open(path):
                    if each.actions and each.id in wanted:
                        assert wanted[each.id].startswith(repr(each.actions)[:-1])
                    with suppress(ValueError):
                        each.checkpoint(0)
            except ValueError as error:
                assert path.name in str(error)
                refusals += 1
    assert refusals > 50
