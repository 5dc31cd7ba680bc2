"""Runs the manual's code blocks against a real shard. tests/cluster runs the Kubernetes steps."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.shards import ENVIRON, ROOT

PAGES = [
    ROOT / "README.md",
    ROOT / "CONTRIBUTING.md",
    ROOT / "CHANGELOG.md",
    *sorted((ROOT / "docs").glob("*.md")),
]


def blocks(page, language):
    return "\n".join(re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.M | re.S))


RUNNABLE = [(page, "python") for page in PAGES if blocks(page, "python")]
RUNNABLE += [(ROOT / "docs" / name, "sh") for name in ("json-api.md", "reference.md")]


@pytest.fixture(scope="module")
def shard(module_shards):
    return module_shards.start("CartPole-v1", token="t").ready()


@pytest.mark.slow
@pytest.mark.parametrize(("page", "language"), RUNNABLE, ids=lambda x: getattr(x, "name", x))
def test_a_pages_code_runs(shard, tmp_path, page, language):
    code = re.sub(
        r"k8s://default/cartpole|http://127.0.0.1:8000", shard.url, blocks(page, language)
    )
    (script := tmp_path / "page").write_text(code)
    environ = {**ENVIRON, "ENVSHARD_TOKEN": "t"}
    environ["PATH"] = f"{Path(sys.executable).parent}:{environ['PATH']}"
    command = [sys.executable, script] if language == "python" else ["sh", "-e", script]
    ran = subprocess.run(command, env=environ, cwd=tmp_path, capture_output=True, text=True)
    assert code and (ran.returncode, ran.stderr) == (0, "")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", t).lower().replace(" ", "-") for t in titles]
