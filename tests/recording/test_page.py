"""The page's tables and curves, against what `recording.open` gives."""

import asyncio
import html
import math
import re
import tempfile
from collections import defaultdict
from pathlib import Path
from statistics import fmean
from urllib.parse import parse_qsl

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import envshard
from envshard.formats import recordings as stored
from envshard.formats import values
from envshard.recording.write.open_episodes import OpenEpisode
from envshard.recording.write.writer import Writer
from envshard.viewer import markup, shown, views
from tests.recording.commands import page_of
from tests.recording.games import Calculator, Curriculum, add
from tests.support.shards import ROOT

START = 1.8e9
HEADER = envshard.recording.open(ROOT / "tests/stored/0.4.0/recording").files()[0].header
TASKS = [None, *(values.encode({"name": name}) for name in ("a", "b <i>", "c"))]
SHARED = {stored.digest_of(each): each for each in TASKS[1:]}

episodes = st.fixed_dictionaries(
    {
        "ending": st.sampled_from([0, 1, 1, 1, 1, 2, 3, 4, 5]),
        "started": st.sampled_from([0, 0.001, 1, 2.5, 60, 61, 4000]),
        "length": st.integers(0, 3),
        "total": st.sampled_from([0.0, 0.0, 1.0, 1.0, 0.5, -2.0, math.nan, math.inf]),
        "code": st.sampled_from(["abc123+ff", "abd456+ee"]),
        "family": st.integers(0, 5),
        "has_steps": st.booleans(),
        "first_step": st.sampled_from([0, 0, 0, 2]),
        "was_stopped": st.booleans(),
    }
)
FILTERS = {
    "task": (["a", "b <i>", "none"], lambda each, given: each.task == given),
    "ending": (["lost", "abandoned"], lambda each, given: each.ending == given),
    "code": (["abc", "ab", "ee"], lambda each, given: f"+{given}" in f"+{each.version}"),
    "steps": (["yes", "no"], lambda each, given: each.has_steps == (given == "yes")),
    "min_return": ([0, 0.5], lambda each, given: score(each) >= given),
    "max_return": ([0, 1], lambda each, given: score(each) <= given),
    "since": ([START + 1, START + 61], lambda each, given: each.started >= given),
    "until": ([START + 2.5, START + 100], lambda each, given: each.started < given),
}
filters = st.lists(st.sampled_from([*FILTERS]), max_size=3).flatmap(
    lambda names: st.fixed_dictionaries({n: st.sampled_from(FILTERS[n][0]) for n in names})
)


def write(folder, pool, rows, is_last=True, env=HEADER.env):
    writer = Writer(Path(folder), stored.Header(pool, "test", START, env))
    writer.write([*map(as_episode, range(len(rows)), rows)], SHARED, START * 2, is_last)
    return writer


def as_episode(number, row):
    task = TASKS[row["family"] % len(TASKS)]
    details = stored.Details(None, task and stored.digest_of(task), None, row["first_step"])
    details.was_stopped = row["ending"] == stored.ABANDONED and row["was_stopped"]
    facts = (
        row["ending"],
        START + row["started"],
        1.0,
        row["length"],
        row["total"],
        "s",
        row["code"],
    )
    family = row["family"] and stored.key_of(row["family"], 1)
    return OpenEpisode(stored.key_of(number, 1), *facts, family, int(row["has_steps"]), details)


def plain(**changes):
    usual = dict.fromkeys(["started", "family", "has_steps", "first_step", "was_stopped"], 0)
    return usual | {"ending": 1, "length": 1, "total": 1.0, "code": "a"} | changes


def score(episode):
    return math.nan if episode.total_reward is None else episode.total_reward


def whole_returns(some):
    return [score(each) for each in some if each.first_step == 0 and math.isfinite(score(each))]


def rows_of(web, path, **query):
    """The cells of all its pages."""
    found, page = [], 1
    while True:
        text = web.get(path, params=query | {"page": page}).text
        for row in text.split("<tr>")[2:]:
            cells = row.partition("</tr>")[0].split("<td")[1:]
            cells = [html.unescape(re.sub(r"<.*?>", "", f"<{each}")).strip() for each in cells]
            found += [cells] if cells[1:] else []
        if ">Next</a>" not in text:
            return found
        page += 1


def dots_of(page):
    """Each point of the first chart: its episodes' query, and its value."""
    chart = page.partition("Mean return")[2].partition("</figure>")[0]
    found = re.findall(r'episodes\?([^"]*)"><circle.*?<title>(\S+)', chart)
    return [(dict(parse_qsl(html.unescape(query))), float(value)) for query, value in found]


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(
    st.lists(st.lists(episodes, min_size=1, max_size=25), min_size=1, max_size=3),
    filters,
    st.sampled_from(["started", "total_reward", "length"]),
    st.sampled_from(["asc", "desc"]),
)
def test_the_pages_the_curves_and_the_tasks_are_those_of_the_episodes(pools, wanted, sort, order):
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        patch.setattr(views, "ROWS", 7)
        for number, rows in enumerate(pools):
            write(folder, f"a{number}", rows).close()
        run, web = envshard.recording.open(folder), page_of(folder)
        matching = [e for e in run if all(FILTERS[n][1](e, each) for n, each in wanted.items())]

        listed = [run[row[0]] for row in rows_of(web, "episodes", sort=sort, order=order, **wanted)]
        assert sorted(each.id for each in listed) == sorted(each.id for each in matching)
        keys = [score(each) if sort == "total_reward" else getattr(each, sort) for each in listed]
        numbers = sorted((key for key in keys if not math.isnan(key)), reverse=order == "desc")
        assert keys[: len(numbers)] == numbers

        counted = 0
        for query, value in dots_of(web.get("", params=wanted).text):
            inside = (
                e for e in matching if float(query["since"]) <= e.started < float(query["until"])
            )
            own = [each for each in inside if each.version == query["code"]]
            assert {row[0] for row in rows_of(web, "episodes", **query)} == {e.id for e in own}
            assert value == pytest.approx(fmean(whole_returns(own)), rel=1e-3)
            counted += len(whole_returns(own))
        assert counted == len(whole_returns(matching))

        tasks = {row[0]: row[1:-1] for row in rows_of(web, "tasks", **wanted)}
        assert tasks == {
            name: figures_of(matching, name) for name in {e.task for e in matching} - {None}
        }
        groups = [row[0] for row in rows_of(web, "groups", **wanted)]
        assert sorted(groups) == sorted({each.group for each in matching} - {None})


def figures_of(matching, task):
    own, groups = [each for each in matching if each.task == task], defaultdict(list)
    for each in own:
        groups[each.group] += whole_returns([each]) if each.group else []
    equal = [len({*returns}) == 1 for returns in groups.values() if len(returns) > 1]
    scored = [each for each in own if whole_returns([each])]
    return [
        f"{fmean(map(score, scored)):.4g}" if scored else "",
        f"{fmean(equal):.0%}" if equal else "",
        str(len(equal)),
        str(len(own)),
        f"{fmean(each.length for each in scored):.4g}" if scored else "",
        str(sum(each.ending in ("lost", "error") for each in own)),
    ]


def test_a_reverted_edit_breaks_the_line_and_another_env_is_no_edit(tmp_path):
    write(tmp_path, "a", [plain(started=at, code=code) for at, code in enumerate("aabbaa")]).close()
    chart = page_of(tmp_path).get("").text.partition("</figure>")[0]
    assert (chart.count("<polyline"), chart.count('class="change"')) == (3, 2)
    with envshard.local(Curriculum, shards=1, record=tmp_path / "two") as pool:
        (env := pool.env()).reset()
        env.step(1)
    write(tmp_path / "two", "b", [plain(), plain(started=1)]).close()
    page = page_of(tmp_path / "two").get("").text
    assert page.count("<h2>") == 2 and 'class="change"' not in page


def test_it_follows_an_episode_a_new_pool_and_a_deleted_file(tmp_path):
    web, writer = page_of(tmp_path), write(tmp_path, "a", [plain(), plain(ending=0)], False)

    def endings():
        return [(row[0], row[1], row[3]) for row in rows_of(web, "episodes")]

    assert endings() == [("a-0", "1", "terminated"), ("a-1", "no score", "running")]
    version = re.search(r'data-version="(\d+)', web.get("").text)[1]
    assert web.get("", headers={"If-None-Match": version}).status_code == 304
    writer.write([as_episode(1, plain(total=7.0))], {}, START, True)
    writer.close()
    write(tmp_path, "b", [plain(started=1, ending=0)]).close()
    assert web.get("", headers={"If-None-Match": version}).status_code == 200
    assert endings()[1:] == [("a-1", "7", "terminated"), ("b-0", "no score", "abandoned")]
    (tmp_path / "a.sqlite").unlink()
    assert len(endings()) == 1


def test_a_filter_is_understood_or_explained_beside_its_field(tmp_path):
    write(tmp_path, "a", [plain(total=0.25), plain(total=0.75)]).close()
    web = page_of(tmp_path)
    for text in (".5", "0,5", " 5e-1"):
        assert [row[1] for row in rows_of(web, "episodes", min_return=text)] == ["0.75"]
    for name, text in (("min_return", "half"), ("max_return", "1,000"), ("since", "nan")):
        answer = web.get("episodes", params={name: text})
        beside = rf'name="{name}"[^>]*value="{text}" aria-invalid="true">\s*<span class="problem">'
        assert answer.status_code == 400 and re.search(beside, answer.text)
    assert web.get("episodes?since=-inf&until=1e300&page=99&sort=name").status_code == 200


def test_a_fork_counts_on_and_a_late_parting_is_marked_and_linked(tmp_path):
    async def play():
        async with envshard.aio.local(Calculator, shards=1, record=tmp_path) as pool:
            episode = await pool.episode(options={"target": 151})
            for _ in range(150):
                await episode.step(add(1))
            fork = await episode.fork()
            for each, amount in ((episode, 1), (fork, 2)):
                await each.step(add(0))
                await each.step(add(amount))
                await each.call("get_reward")
            return fork.id

    id = asyncio.run(play())
    web, fork = page_of(tmp_path), envshard.recording.open(tmp_path)[id]
    own = web.get(f"episodes/{id}?step=152").text
    assert re.findall(r'id="step-(\d+)', own) == ["150", "151", "152"]
    assert 'chosen" id="step-152"' in own and "checkpoint(step=1)" in own
    assert "It has the steps 150 to 152." in web.get(f"episodes/{id}?step=7").text
    both = web.get(f"groups/{fork.group}").text
    assert 'parting" id="step-152"' in both and 'id="step-100"' in both
    assert "<mark>2</mark>" in both and "152 against 151" in both


def test_text_is_shown_as_a_terminal_would_show_it():
    text = "\x1b[1;31m<b>\x1b[0m 1%\r\n10%\r99%\n\u202eab\x07"
    assert markup.terminal(text).startswith(
        '<span class="bold ansi1">&lt;b&gt;</span> 1%\n10%\n99%\n\\u202eab'
    )
    picture = {"type": "image", "image": Calculator.draw(type("Own", (), {"total": 1}))}
    content = [{"type": "text", "text": "a"}, picture, {"type": "text", "text": "b"}]
    blocks = shown.show([{"role": "user", "content": content, "score": math.nan}])
    assert [each.text or each.kind for each in blocks] == [
        "user",
        "a",
        "picture",
        "b",
        "score",
        "NaN",
    ]
