"""A researcher asks why, in a real browser."""

import asyncio
import random
import subprocess
import sys

from playwright.sync_api import expect

import envshard
from envshard.adapters.trl import environment_factory
from tests.libraries.browser import browsing, look
from tests.recording.games import Calculator, add, pole
from tests.support.shards import ENVIRON

# By name: the bug, a right and a wrong repair, a check, and how often the policy is right.
BUGS = {
    "median": (
        "sorted(x)[0]",
        "sorted(x)[len(x) // 2]",
        "x[len(x) // 2]",
        "f([9, 1, 5]) == 5",
        0.3,
    ),
    "leap-year": ("x % 4 == 0", "x % 4 == 0 and x != 1900", "x % 8 == 0", "f(2004) > f(1900)", 0.6),
    "mean": ("sum(x)", "sum(x) / len(x)", "sum(x) // len(x)", "f([1, 2]) == 1.5", 0.8),
    "reverse": ("x", "x[::-1]", "x", "f('ab') == 'ba'", 1),
}
TEST = """python -m pytest -q --color=yes -p no:cacheprovider /tests/test_f.py
echo $((! $?)) >/logs/verifier/reward.txt"""


def row_of(name):
    bug, _, _, check, _ = BUGS[name]
    tests = {
        "test.sh": TEST,
        "test_f.py": f"from task import f\n\n\ndef test_f():\n    assert {check}",
    }
    instruction = f"The function in task.py should give the {name} of x. Mend it."
    options = {"name": name, "instruction": instruction, "tests": tests}
    options |= {"files": {"task.py": f"def f(x):\n    return {bug}\n"}}
    options |= {"test_env": {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}}
    return {"prompt": [{"role": "user", "content": instruction}], "options": options}


def train(pool, rng):
    """As `GRPOTrainer` drives its envs."""
    factory = environment_factory(pool)
    envs = [factory() for _ in range(4)]

    async def roll_out(env, name):
        _, right, wrong, _, skill = BUGS[name]
        repair = right if rng.random() < skill else wrong
        await env.bash(command="cat task.py")
        await env.bash(command=f"sed -i 's|return .*|return {repair}|' task.py")
        await env.bash(command="python -m py_compile task.py && tail -1 task.py")

    for name in [*BUGS] * 2:
        for env in envs:
            env.reset(**row_of(name))
        for env in envs:
            asyncio.run(roll_out(env, name))
        [env.get_reward() for env in envs]


def test_from_the_worst_task_to_the_step_that_went_wrong_and_into_it(tmp_path):
    with envshard.local("envshard.sandbox:Terminal", shards=1, record=tmp_path / "bugs") as pool:
        train(pool, random.Random(3))
    with browsing(tmp_path / "bugs") as page:
        look(page, "coding-curves")
        page.get_by_role("link", name="Tasks").click()
        look(page, "coding-tasks")
        rows = [row.split("\t") for row in page.locator("tr").all_inner_texts()[1:]]
        assert rows[0][0] == "median" and [each.strip() for each in rows[-1][1:3]] == ["1", "100%"]
        page.locator("td a").first.click()
        look(page, "coding-groups")
        page.locator("td a").first.click()
        look(page, "coding-group")
        expect(page.locator("main")).to_contain_text("should give the median")
        page.get_by_role("link", name="step 2").first.click()
        expect(page.locator("#step-2.parting")).to_be_in_viewport()
        expect(page.locator(".parting .a mark")).to_have_text("sorted(x)")
        expect(page.locator("#outcomes .a")).to_contain_text("1 passed")
        expect(
            page.locator("#outcomes .b .ansi1").filter(has_text="assert 1 == 5").first
        ).to_be_attached()
        page.locator(".parting .b .open summary").click()
        look(page, "coding-parting")
        code = page.locator(".parting .b .open pre").inner_text()
        page.locator(".heads a").last.click()
        look(page, "coding-episode")
    code += "\nprint(env.call('bash', 'cat task.py'), env.call('get_reward'))"
    said = subprocess.check_output([sys.executable, "-c", code], env=ENVIRON, text=True)
    assert said.endswith("return x[len(x) // 2]\n 0.0\n")


def test_a_live_page_follows_and_keeps_what_the_reader_has_opened(tmp_path):
    with envshard.local(Calculator, shards=1, record=tmp_path) as pool, browsing(tmp_path) as page:
        page.get_by_role("link", name="Episodes").click()
        (env := pool.env()).reset(options={"name": "\u202elive", "target": "\n" * 9000})
        page.locator("td a").first.click()
        page.get_by_text("options").click()
        env.step(add(2))
        expect(page.locator("#step-1")).to_contain_text("The total is 2.", timeout=60_000)
        expect(page.locator("#options pre")).to_be_visible()
        page.reload()
        expect(page.locator("#options pre")).to_be_visible()
        assert page.evaluate("document.body.scrollHeight") < 2000
        assert "\u202e" not in page.locator("main").inner_text()


def test_a_factory_with_no_render_mode_gets_a_player(tmp_path):
    with envshard.local(pole, shards=1, record=tmp_path) as pool:
        (env := pool.env()).reset(seed=0)
        while not env.step(1)[2]:
            pass
    (episode,) = envshard.recording.open(tmp_path)
    with browsing(tmp_path, "--env=tests.recording.games:pole") as page:
        page.goto(f"{page.url}episodes/{episode.id}")
        page.get_by_role("button", name="Play").click()
        expect(page.locator("#player a")).to_have_text(f"step {episode.length}", timeout=60_000)
        expect(page.locator("#player img")).to_have_js_property("naturalWidth", 600)
        look(page, "player")
