import asyncio
import io
import json
import random
import re
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing, suppress

import httpx
import numpy as np
import pytest
from PIL import Image

import envshard
from tests.recording.commands import page_of, run_cli, viewing
from tests.recording.games import Blank, Calculator, Curriculum, Painter, Ranked, add
from tests.support.shards import ENVIRON, ROOT, release_0_4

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


def test_replay_finds_a_difference_in_one_pixel(paintings):
    same, other = (run_cli("replay", paintings, f"{GAMES}:{e}Painter") for e in ("", "Other"))
    assert (same.returncode, same.stdout) == (0, "6 played, 0 different\n")
    assert other.returncode == 1 and "6 played, 4 different" in other.stdout
    assert other.stdout.count("differs at step 3, in the observation") == 4
    missing = run_cli("replay", paintings, f"{GAMES}:Painter", "--episode", "nothing")
    assert missing.returncode == 1 and "no episode nothing" in missing.stderr


def test_replay_checks_a_frame_beside_a_reward_that_is_no_number(tmp_path):
    with envshard.local(Ranked, shards=1, record=tmp_path) as pool:
        (env := pool.env()).reset()
        for _ in range(5):
            env.step(0)
    assert [each.total_reward for each in envshard.recording.open(tmp_path)] == [5]
    assert [
        run_cli("replay", tmp_path, f"{GAMES}:{e}Ranked").returncode for e in ("", "Other")
    ] == [0, 1]


def test_every_earlier_call_is_replayed_and_a_stopped_rollout_has_its_score(tmp_path):
    with envshard.local(Curriculum, shards=1, record=tmp_path) as pool:
        env = pool.env(reuse=True)
        for action in (1, 0, 1, 0):
            env.call("harder", 2)
            env.reset()
            env.step(action)
        env.mark_scored()
    assert run_cli("replay", tmp_path, f"{GAMES}:Curriculum").stdout == "4 played, 0 different\n"
    assert [each.total_reward for each in envshard.recording.open(tmp_path)] == [1, 0, 1, 0]


def test_a_call_within_the_first_episode_is_replayed_once_also_in_a_copy(tmp_path):
    with envshard.local(Curriculum, shards=1, record=tmp_path) as pool:
        env = pool.env()
        env.reset(seed=0)
        env.call("harder", 2)
        restored = pool.restore(env.save())
        env.step(1)
        restored.step(1)
    assert run_cli("replay", tmp_path, f"{GAMES}:Curriculum").stdout == "2 played, 0 different\n"


def test_replay_keeps_what_an_env_wrote_from_the_terminal(sums):
    first = next(iter(envshard.recording.open(sums)))
    ran = run_cli("replay", sums, f"{GAMES}:OtherCalculator", "--episode", first.id)
    assert f"{first.id} differs at step 0" in ran.stdout and "\x1b" not in ran.stdout
    assert "<script>" in ran.stdout and "1 played" in ran.stdout


def test_export_filters_and_refuses(paintings, sums, tmp_path):
    def export(folder, name, *flags):
        ran = run_cli("export", folder, tmp_path / name, *flags)
        assert ran.returncode == 0, ran.stderr
        return [*map(json.loads, (tmp_path / name).read_text().splitlines())]

    won = export(sums, "won", "--min-return=1")
    assert [each["actions"][:3] for each in won] == [[add(1)] * 3] * 12
    first, *rest = export(paintings, "whole", "--ending=terminated")
    assert len(rest) == 3 and first["observations"][0] == Painter().reset(seed=0)[0].tolist()
    for name, flag, said in (
        ("won", "--format=jsonl", "exists already"),
        ("new", "--format=csv", "must be one of"),
        ("new", "--min-return=9", "none of the 6"),
    ):
        assert said in run_cli("export", paintings, tmp_path / name, flag).stderr
    assert sorted(each.name for each in tmp_path.iterdir()) == ["whole", "won"]


def test_json_lines_keep_an_infinity_and_keys_that_look_alike_and_say_what_was_cut(tmp_path):
    with envshard.local(Blank, shards=1, record=tmp_path / "run") as pool:
        (envs := pool.vector(1)).reset()
        envs.step([0])
    run_cli("export", tmp_path / "run", tmp_path / "out")
    found = json.loads((tmp_path / "out").read_text(), parse_constant=pytest.fail)
    assert (found["ending"], found["total_reward"]) == ("abandoned", None)
    assert (found["rewards"], found["infos"][1]) == (["-Infinity"], [[1, "number"], ["1", "text"]])


def test_what_format_1_left_out_is_replayed_or_refused(tmp_path):
    (tmp_path / "release").mkdir()
    source = f"""import envshard
with envshard.local("{GAMES}:Painter", shards=1, record={str(tmp_path / "run")!r}) as pool:
    (env := pool.env()).reset(seed=0)
    [env.step(1) for _ in range(5)]"""
    shutil.copy(ROOT / "tests/recording/games.py", release_0_4(tmp_path / "release") / "games.py")
    variables = ENVIRON | {"PYTHONPATH": str(tmp_path / "release")}
    command = sys.executable, "-c", source.replace(GAMES, "games")
    subprocess.run(command, env=variables, cwd=tmp_path / "release", check=True)
    export = "export", tmp_path / "run", tmp_path / "out"
    for form in ("jsonl", "atif"):
        assert "pass --env" in run_cli(*export, "--format", form).stderr
    assert "does not repeat" in run_cli(*export, f"--env={GAMES}:OtherPainter").stderr
    run_cli(*export, f"--env={GAMES}:Painter")
    first = json.loads((tmp_path / "out").read_text())["observations"][0]
    assert first == Painter().reset(seed=0)[0].tolist()
    (episode,) = envshard.recording.open(tmp_path / "run")
    with viewing(tmp_path / "run", f"--env={GAMES}:OtherPainter") as url:
        frames = [
            httpx.get(f"{url}episodes/{episode.id}/frames/{n}", trust_env=False) for n in (2, 3)
        ]
    assert frames[0].content[1:4] == b"PNG" and "from step 3 on" in frames[1].text


def test_the_page_needs_its_token_and_a_loopback_name_and_its_links_outlive_it(paintings):
    with viewing(paintings) as url, httpx.Client(trust_env=False) as web:
        first = next(iter(envshard.recording.open(paintings)))
        frame = Image.open(io.BytesIO(web.get(f"{url}episodes/{first.id}/frames/5").content))
        assert np.array_equal(frame, first.observations[5])
        assert web.get(url, headers={"Host": "localhost"}).status_code == 200
        assert web.get(url, headers={"Host": "rebound.test"}).status_code == 403
        bare = url.rsplit("/", 2)[0]
        for wrong in ("/", "/wrong/", f"/\u00e9/episodes/{first.id}/frames/0"):
            assert web.get(bare + wrong).status_code == 403
        wrong = "episodes/nothing", "groups/nothing", f"episodes/{first.id}/frames/6"
        assert {web.get(url + each).status_code for each in wrong} == {404}
        with viewing(paintings) as beside:
            assert web.get(beside).status_code == 200 and beside != url
    with viewing(paintings) as again:
        assert again == url


def test_the_folder_above_the_runs_names_them(paintings, tmp_path):
    shutil.copytree(paintings, tmp_path / "monday")
    assert f"name one of {tmp_path / 'monday'}" in run_cli("view", tmp_path).stderr


def test_a_tool_class_is_never_run_for_the_page(sums):
    last = [*envshard.recording.open(sums)][-1]
    with viewing(sums, f"--env={GAMES}:Calculator") as url, httpx.Client(trust_env=False) as web:
        assert "The total is 4." in web.get(f"{url}episodes/{last.id}").text
        assert web.get(f"{url}episodes/{last.id}/frames/1").status_code == 404


def test_replay_leaves_out_other_envs_and_says_when_a_targets_kwargs_differ(tmp_path, shards):
    for name, kwargs in (("FrozenLake-v1", {}), ("CartPole-v1", {"max_episode_steps": 1})):
        with envshard.local(name, shards=1, kwargs=kwargs, record=tmp_path) as pool:
            (env := pool.env()).reset(seed=0)
            env.step(0)
    here = run_cli("replay", tmp_path, "CartPole-v1")
    assert here.stdout == "1 left out; for each, it is of another env\n1 played, 0 different\n"
    there = run_cli("replay", tmp_path, shards.start("CartPole-v1").url)
    assert "1 different" in there.stdout and "{'max_episode_steps': 1}" in there.stderr


def test_what_an_env_wrote_stays_text(sums):
    run = envshard.recording.open(sums)
    transcript = page_of(sums).get(f"episodes/{next(iter(run)).id}").text
    assert transcript.count("<script") == 1 and transcript.count("&lt;script&gt;") >= 4
    assert "\x1b" not in transcript


def test_a_recording_of_format_1_opens_and_runs():
    run = envshard.recording.open(STORED)
    lines = (STORED / "episodes.txt").read_text().splitlines()
    unscored = [re.sub(r"(: (?!t).*steps, ).*", r"\1no score>", each) for each in lines]
    assert [*map(repr, run)] == unscored
    web = page_of(STORED)
    paths = ["", "tasks", "groups", "episodes", *(f"episodes/{each.id}" for each in run)]
    paths += (f"groups/{each.group}" for each in run if each.group)
    assert {web.get(each).status_code for each in paths} == {200}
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


def test_a_damaged_page_hides_only_its_own_episodes(sums, tmp_path):
    (original,) = sums.iterdir()
    data, ids = bytearray(original.read_bytes()), [e.id for e in envshard.recording.open(sums)]
    with closing(sqlite3.connect(original)) as file:
        pages = file.execute(
            "SELECT pageno FROM dbstat WHERE name = 'episodes' AND pagetype = 'leaf'"
        )
        middle = (found := pages.fetchall())[len(found) // 2][0]
    data[(middle - 1) * 4096 : middle * 4096] = b"\xff" * 4096
    (tmp_path / "run").mkdir()
    (tmp_path / "run" / original.name).write_bytes(data)
    shutil.copy(good := sorted(STORED.glob("*.sqlite"))[0], tmp_path / "run")
    with pytest.warns(RuntimeWarning, match="only what is sound"):
        read = {each.id for each in envshard.recording.open(tmp_path / "run")}
        page = page_of(tmp_path / "run").get("episodes").text
    others = {each.id for each in envshard.recording.open(good)}
    assert others < read and len(ids) / 4 < len(read - others) < len(ids) and "is damaged" in page
    ran = run_cli("export", tmp_path / "run", tmp_path / "out")
    assert f"wrote {len(read)} " in ran.stdout and original.name in ran.stderr


@pytest.mark.filterwarnings("error:.*only what is sound")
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
            except (ValueError, RuntimeWarning) as error:
                assert path.name in str(error)
                refusals += 1
    assert refusals > 50
