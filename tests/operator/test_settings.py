"""What is not made from the declaration of a shard's settings agrees with it."""

import inspect

import pytest
from typer.testing import CliRunner

import envshard
from envpod import cli
from envshard.env_settings import SETTINGS, EnvSettings
from envshard_operator.objects.pods import shard_template
from tests.operator.sets import DEFAULTS, SCHEMA, SECRET, shard_set

UNUSUAL = {
    "kwargs": {"a": 1},
    "client_kwargs": ["a", "b"],
    "snapshots": "step",
    "isolation": "process",
    "instance_memory": "1Gi",
    "sandbox_images": ["ghcr.io/team/", "python"],
    "sandbox_hosts": ["*.pypi.org", "*"],
    "sandbox_memory": "3Gi",
    "sandbox_disk": "3Gi",
    "sandbox_runtime": "gvisor",
}


def unusual(setting):
    value = UNUSUAL.get(setting.name, not setting.default if setting.kind is bool else 7)
    needed = {"isolation": "process"} if setting.name == "instance_memory" else {}
    return EnvSettings(**needed, **{setting.name: value})


def given(fields):
    return {name: value for name, value in fields.items() if value is not None}


@pytest.mark.parametrize("setting", SETTINGS.values(), ids=lambda each: each.name)
def test_a_setting_goes_from_deploy_through_a_pod_to_its_shard(setting, monkeypatch):
    spec = given((settings := unusual(setting)).spec_fields())
    made = shard_set(**spec | {"env": {"id": "Pong-v0", **given(spec["env"])}})
    (container,) = shard_template(made, SECRET, DEFAULTS)["spec"]["containers"]
    variables = {each["name"]: each.get("value", "secret") for each in container["env"]}
    arrived = []

    async def run_shard(settings, *_):
        arrived.append(settings)

    monkeypatch.setattr(cli, "run_shard", run_shard)
    monkeypatch.setattr(cli, "_prepare", lambda *_: (None, []))
    variables["ENVSHARD_SNAPSHOT_KEY"] = "key"
    ran = CliRunner().invoke(cli.app, container["command"][1:], env=variables)
    assert ran.exit_code == 0, ran.output
    assert EnvSettings(**{name: getattr(arrived[0], name) for name in SETTINGS}) == settings


@pytest.mark.parametrize("setting", SETTINGS.values(), ids=lambda each: each.name)
def test_the_crd_and_local_have_its_default_and_its_choices(setting):
    field = SCHEMA["properties"]["spec"]
    for name in setting.about.field.split("."):
        field = field["properties"][name]
    assert field.get("default") == setting.in_spec(setting.default)
    assert field.get("enum", []) == [*(setting.about.choices or {}).values()]
    for local in (envshard.local, envshard.aio.local):
        argument = inspect.signature(local).parameters.get(setting.name)
        differs = setting.name in ("kwargs", "sandbox_images", "sandbox_hosts")
        assert not argument or argument.default == (None if differs else setting.default)
