"""A reward falls overnight, and a researcher finds out why, in a real browser."""

import asyncio
import random
import sys

import envshard
from tests.libraries.browser import browsing, look
from tests.recording.commands import run_cli
from tests.support.shards import free_port

QUIZ = """
from grader import grade


class Quiz:
    def reset(self, seed=None):
        self.a, self.b = 2 + seed % 7, 3 + seed % 9
        return f"What is {self.a} times {self.b}? <b>Think first.</b>", {}

    def step(self, said):
        if not said.startswith("Answer"):
            return "Go on.", 0.0, False, False, {}
        return "Graded.", grade(said, self.a * self.b), True, False, {}
"""
RIGHT = "def grade(said, product): return float(said.split()[1].rstrip('.') == str(product))"
BROKEN = "def grade(said, product): return float(said.split()[1] == str(product))"


async def train(pool, rng, seconds):
    async def play(episode):
        a, b = 2 + episode.seed % 7, 3 + episode.seed % 9
        await episode.step(f"That is {a} added up {b} times.")
        await episode.step(f"Answer: {a * b + (rng.random() < 0.1)}{'.' * (rng.random() < 0.8)}")

    until = asyncio.get_running_loop().time() + seconds
    while asyncio.get_running_loop().time() < until:
        await asyncio.gather(*map(play, await pool.group(4, seed=rng.randrange(1000))))


def test_a_broken_grader_is_found_from_the_curve_and_its_step_is_forked(shards, tmp_path):
    (tmp_path / "quiz.py").write_text(QUIZ)
    ports, rng, folder = [free_port(), free_port()], random.Random(0), tmp_path / "overnight"

    def serve(grader, port):
        (tmp_path / "grader.py").write_text(grader)
        return shards.start("quiz:Quiz", port=port, release=(sys.executable, tmp_path)).ready()

    async def night(first):
        urls = [f"http://127.0.0.1:{port}" for port in ports]
        async with envshard.aio.connect(urls, record=folder) as pool:
            await train(pool, rng, 3)
            second = await asyncio.to_thread(serve, BROKEN, ports[1])
            first.kill()
            await train(pool, rng, 3)
            second.kill()

    asyncio.run(night(serve(RIGHT, ports[0])))
    run = envshard.recording.open(folder)
    before, after = dict.fromkeys(each.version for each in run)

    with browsing(folder) as page:
        look(page, "curves")
        rows = [row.split("\t") for row in page.locator("table tr").all_inner_texts()[1:]]
        assert before in rows[0][0] and after in rows[1][0]
        assert float(rows[0][3]) > 0.8 and float(rows[1][3]) < 0.3
        returns = page.locator("figure").first
        high, low = (returns.locator(f".code-{at}") for at in range(2))
        change, dots = returns.locator(".change").bounding_box()["x"], low.locator("circle")
        edge, dip = (each.bounding_box() for each in (high.locator("circle").last, dots.nth(1)))
        assert edge["x"] < change < dip["x"] + dip["width"] and dip["y"] > edge["y"]

        (dot := dots.nth(dots.count() // 2)).dispatch_event("pointerover")
        assert " over " in returns.locator("output").inner_text()
        dot.click(force=True)
        page.wait_for_url("**/episodes?*")
        look(page, "episodes")
        links = page.locator("td:first-child a")
        bad = next(
            each
            for each in map(run.__getitem__, links.all_inner_texts())
            if each.actions[1] == f"Answer: {(2 + each.seed % 7) * (3 + each.seed % 9)}."
        )
        page.get_by_role("link", name=bad.id, exact=True).click()
        look(page, "episode")
        transcript = page.locator(".transcript").inner_text()
        assert bad.actions[1] in transcript and "<b>Think first.</b>" in transcript
        assert page.locator("aside td a").all_inner_texts() == [e.id for e in run.group(bad.group)]
        page.get_by_role("link", name="side by side").click()
        look(page, "group")
        assert page.locator(".members tr").count() == 5

    (tmp_path / "grader.py").write_text(RIGHT)
    ran = run_cli("replay", folder, "quiz:Quiz", "--episode", bad.id, cwd=tmp_path)
    wanted = f"{bad.id} differs at step 2, in the reward\n  recorded: 0.0\n  now:      1.0\n"
    assert ran.returncode == 1 and ran.stdout.startswith(wanted)

    async def try_others(mended):
        async with envshard.aio.connect(mended.url) as pool:
            episode = await pool.restore(bad.checkpoint(step=1))
            fork = await episode.fork()
            return (await episode.step(bad.actions[1]))[1], (await fork.step("Answer: 0"))[1]

    assert asyncio.run(try_others(serve(RIGHT, 0))) == (1, 0)
