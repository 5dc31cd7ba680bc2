"""Harbor's tasks as rows. That needs neither Harbor nor a sandbox."""

import json
import shutil

import pytest

from envshard.adapters.harbor import Unsupported, rows
from tests.support.shards import ROOT

CONFIG = """# Café
[environment]
memory = "1.5G"
storage_mb = 100
allow_internet = false
env = { CITY = "Zürich", MODE = "${MODE:-quick}" }
[verifier]
timeout_sec = 12
"""


@pytest.fixture
def task(tmp_path):
    folder = shutil.copytree(ROOT / "examples/bugs/median", tmp_path / "set/tâche 1")
    (folder / "environment/Dockerfile").write_text("FROM scratch")
    (folder / "task.toml").write_text(CONFIG)
    (folder / "instruction.md").write_text("<!-- a canary -->\n\nRépare.\nMerci.\n")
    return folder


def options_of(folder):
    (row,) = rows(folder, "registry.test/team")
    assert row["options"]["name"] == row["name"]
    return json.loads(row["options"]["task"])


def test_a_task_reads_the_same_however_it_was_saved(task, monkeypatch):
    monkeypatch.setenv("MODE", "of this machine")
    clean = options_of(task.parent)
    assert clean["instruction"] == "Répare.\nMerci.\n"
    assert clean["env"] == {"CITY": "Zürich", "MODE": "quick"}
    limits = [clean[name] for name in ("memory", "disk", "network", "test_timeout")]
    assert limits == ["1536Mi", "100Mi", False, 12]
    for path in (task / "task.toml", task / "instruction.md"):
        path.write_text(path.read_text(), "utf-8-sig", newline="\r\n")
    (task / "environment/stats.py").chmod(0o664)
    assert options_of(task) == clean
    (task / "environment/stats.py").write_text("")
    assert options_of(task)["image"] != clean["image"]


def test_a_task_that_windows_has_converted_is_named_and_meant_endings_are_not(task, recwarn):
    (task / "tests/expected.txt").write_bytes(b"42\r\n")
    options_of(task)
    (task / "tests/test.sh").write_bytes(b"true\r\n")
    assert not recwarn.list
    with pytest.warns(UserWarning, match="'tâche 1' has Windows' .* 'tests/expected.txt'"):
        options_of(task)
    (task / "tests/expected.txt").unlink()
    options_of(task)
    assert not recwarn.list


@pytest.mark.parametrize(
    ("name", "contents", "said"),
    [
        ("task.toml", b"[environment", "broken task.toml"),
        ("task.toml", "# é".encode("utf-16"), "broken task.toml"),
        ("task.toml", b"[environment]\nmemory_mb = 'much'", "memory_mb"),
        ("task.toml", b"[environment]\nmemory = '2'", "no size"),
        ("instruction.md", None, "instruction.md"),
        ("tests/test.sh", None, "test.sh"),
        ("environment/Dockerfile", None, "Dockerfile"),
    ],
)
def test_a_broken_task_is_named(task, name, contents, said):
    (task / name).unlink() if contents is None else (task / name).write_bytes(contents)
    with pytest.raises(ValueError, match=f"'tâche 1'.*{said}"):
        rows(task.parent, "registry.test", skip_unsupported=True)


@pytest.mark.parametrize(
    ("name", "contents", "need"),
    [
        ("environment/docker-compose.yaml", "", "Docker Compose"),
        ("task.toml", "environment.gpus = 1", "a GPU"),
        ("task.toml", "verifier.environment.gpus = 1", "a GPU"),
        ("task.toml", "artifacts = [{source = '/a', service = 'db'}]", "Docker Compose"),
        ("task.toml", "environment.mcp_servers = [{name = 'a'}]", "an MCP server"),
        ("task.toml", "verifier.env.KEY = '${API_KEY}'", "the host's variable API_KEY"),
    ],
)
def test_a_task_that_needs_more_is_refused_or_counted(task, name, contents, need):
    shutil.copytree(task, task.with_name("plain"))
    (task / name).write_text(contents)
    with pytest.raises(Unsupported, match=f"'tâche 1' needs {need}"):
        rows(task.parent, "registry.test")
    with pytest.warns(UserWarning, match=f"left out 1 tasks: 1 for {need}"):
        found = rows(task.parent, "registry.test", skip_unsupported=True)
    assert [row["name"] for row in found] == ["plain"]


def test_each_phase_has_its_user_its_time_and_its_hosts(task):
    (task / "task.toml").write_text("""
        artifacts = ["/app/out"]
        environment = {network_mode = "no-network", healthcheck = {command = "ok", retries = 9}}
        verifier = {user = 7, environment_mode = "separate", network_mode = "public"}
        [agent]
        user = "ada"
        timeout_sec = 900
        network_mode = "allowlist"
        allowed_hosts = ["a.b"]""")
    found = options_of(task)
    wanted = {"user": "ada", "agent_timeout": 900, "agent_network": ["a.b"], "network": False}
    wanted |= {"test_user": 7, "test_network": True, "artifacts": ["/app/out"]}
    assert wanted.items() <= found.items() and found["healthcheck"]["retries"] == 9
    assert found["verifier"]["image"] == found["image"] and "test.sh" in found["tests"]
    (task / "tests/Dockerfile").write_text("FROM scratch")
    own = options_of(task)
    assert own["verifier"]["image"] != found["image"] and "tests" not in own


@pytest.mark.parametrize("part", ["instruction.md", "tests", "environment"])
def test_a_task_takes_nothing_through_a_link_out_of_its_folder(task, tmp_path, part):
    clean = options_of(task)
    (task / part).symlink_to((task / part).rename(task / "inside"))
    assert options_of(task) == clean
    (task / "inside").symlink_to((task / "inside").rename(tmp_path / "outside"))
    with pytest.raises(ValueError, match=f"{part} of the task 'tâche 1' is a link out"):
        options_of(task)


def test_what_harbor_ignores_of_the_tests_is_left_out(task):
    clean = options_of(task)["tests"]
    (task / "tests/old").mkdir(), (task / "tests/data").mkdir()
    rules = {".harborignore": "old/\r\n*.tmp\r\n", "data/.harborignore": "!kept.tmp"}
    for name, text in {
        "old/a": "",
        "a.tmp": "",
        "data/b.tmp": "",
        "data/kept.tmp": "",
        **rules,
    }.items():
        (task / "tests" / name).write_text(text, "utf-8-sig")
    assert options_of(task)["tests"].keys() == {*clean, "data/kept.tmp"}
