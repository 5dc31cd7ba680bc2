import pytest
import yaml
from typer.testing import CliRunner

from envshard.cli.main import app
from envshard.deploy.manifests import DeployFlags, name_for, spec
from envshard.deploy.packing import Package
from tests.support.projects import write


@pytest.mark.parametrize(
    ("env", "name"),
    [
        ("my_env:make", "my-env"),
        ("games.board:Chess", "games-board-chess"),
        ("ale_py:ALE/Pong-v5", "ale-pong"),
        ("2048-v0", "env"),
    ],
)
def test_a_set_is_named_after_its_env(env, name):
    assert name_for(env) == name


@pytest.mark.parametrize(
    ("former", "flags", "size"),
    [
        ({}, {}, {"shards": 1}),
        ({"shards": 8}, {}, {"shards": 8}),
        ({"shards": 0}, {}, {"shards": 1}),
        ({"shards": 8}, {"max_shards": 4}, {"autoscale": {"maxShards": 4}}),
        ({}, {"shards": 1, "max_shards": 4}, {"autoscale": {"minShards": 1, "maxShards": 4}}),
        ({"autoscale": {"maxShards": 4}}, {}, {"autoscale": {"maxShards": 4}}),
        ({"autoscale": {"maxShards": 4}}, {"shards": 2}, {"shards": 2}),
    ],
)
def test_a_set_keeps_its_size_and_what_others_added_unless_told_otherwise(former, flags, size):
    others = {"podTemplate": {"spec": {}}, "image": "own:1", "slotsPerClient": 3}
    flags = DeployFlags({"env": {"id": "e"}, "slotsPerClient": None}, **flags)
    found = spec("n", Package(b"x", [], None), flags, former | others)
    assert found.pop("code")["configMaps"] == ["n-code-2d711642b726-0"]
    assert found == {"env": {"id": "e"}, "podTemplate": {"spec": {}}, "image": "own:1", **size}


def test_a_dry_run_lists_the_files_and_prints_the_set_with_no_cluster(tmp_path, monkeypatch):
    monkeypatch.setenv("KUBECONFIG", str(tmp_path / "absent"))
    write(tmp_path, {"game.py": "", "requirements.txt": "", "odd\x1b[2J": ""})
    flags = f"--from={tmp_path}", "--snapshots=step", "--cpu=2", '--kwargs={"n": "no"}', "--dry-run"
    ran = CliRunner().invoke(app, ["deploy", "game:make", *flags], catch_exceptions=False)
    assert "  game.py\n  odd\\x1b[2J\n" in ran.stderr
    made = yaml.safe_load(ran.stdout)["spec"]
    assert (made["env"]["snapshots"], made["env"]["kwargsJson"]) == ("EveryStep", '{"n": "no"}')
    assert made["resources"] == {"requests": {"cpu": "2"}}
    assert made["code"]["requirements"] == "requirements.txt"


@pytest.mark.parametrize(
    "flags",
    [
        "--name=a/../b",
        "--namespace=a?b",
        "--shards=0",
        "--shards=3 --max-shards=2",
        "--from=absent",
        "--cpu=-1",
        "--memory=512",
    ],
)
def test_a_bad_flag_is_named_before_anything_is_sent(flags):
    with pytest.raises(ValueError, match=r"^--(name|shards|cpu|memory)|absent is no folder"):
        CliRunner().invoke(app, ["deploy", "game:make", *flags.split()], catch_exceptions=False)
