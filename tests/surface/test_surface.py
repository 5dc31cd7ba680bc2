"""What has been released. Add lines to the files here, and change none: users depend on them."""

import dataclasses
import importlib
import inspect
import re
from pathlib import Path

import pytest
import typer
import yaml

import envpod.cli
import envshard.adapters.harbor
import envshard.cli.main
from envpod.api.app import create_app
from tests.support.shards import ROOT

RELEASED = ["surface.txt", *(f"surface-0.{minor}.txt" for minor in (2, 3, 4))]
# CHANGELOG.md has the upgrade step for each.
CHANGED = {"snapshots='never'": "snapshots='auto'", "default='never'": "default='auto'"}


def signature(function):
    parameters = inspect.signature(function).parameters.values()
    return str(inspect.Signature([each.replace(annotation=each.empty) for each in parameters]))


def describe(name, thing):
    if inspect.isfunction(thing):
        yield name + signature(thing)
    elif inspect.isclass(thing):
        yield name
        if dataclasses.is_dataclass(thing):
            yield from (f"{name}.{f.name}" for f in dataclasses.fields(thing) if f.name[0] != "_")
        for member, value in vars(thing).items():
            if member in INTERNAL:
                continue
            if isinstance(value, property) and member[0] != "_":
                yield f"{name}.{member}"
            elif member[0] != "_" or (member == "__init__" and name.endswith(MADE_BY_USERS)):
                yield from describe(f"{name}.{member}", value)


MADE_BY_USERS = "Collector", "Evaluator", "View", "ShardVectorEnv", "Sandbox", "Record"
# For the page and the commands. docs/reference.md does not list them.
INTERNAL = "at_step", "may_lack", "turns", "why_not_replayable", "files", "noting", "report"


def python_names():
    for path in (
        "envshard",
        *(f"envshard.{each}" for each in ("aio", "rollout", "sandbox", "recording")),
    ):
        module = importlib.import_module(path)
        for name in module.__all__:
            yield from describe(f"{path}.{name}", getattr(module, name))
    yield from describe("envshard.adapters.harbor.rows", envshard.adapters.harbor.rows)
    tianshou = importlib.import_module("envshard.adapters.tianshou")
    yield from describe("envshard.adapters.tianshou.ShardVectorEnv", tianshou.ShardVectorEnv)


def flags():
    for program, app in (("envshard", envshard.cli.main.app), ("envpod", envpod.cli.app)):
        group = typer.main.get_command(app)
        yield from (f"{program} {each.opts[0]}" for each in group.params)
        inner = {
            f"{name} {verb}": each
            for name, own in group.commands.items()
            for verb, each in getattr(own, "commands", {}).items()
        }
        for name, command in (group.commands | inner).items():
            for each in command.params:
                yield f"{program} {name} {each.opts[0]} default={each.default!r} env={each.envvar}"


def routes():
    spec = create_app(None).openapi()
    yield from (f"{verb.upper()} {path}" for path, verbs in spec["paths"].items() for verb in verbs)
    for name in ("NewEpisode", "Action", "Started", "Stepped"):
        yield from (
            f"{name}.{field}" for field in spec["components"]["schemas"][name]["properties"]
        )


def fields(path, schema):
    yield f"{path} {schema.get('type')} default={schema.get('default')!r}"
    for name, part in schema.get("properties", {}).items():
        yield from fields(f"{path}.{name}", part)


def surface():
    crd = yaml.safe_load((ROOT / "charts/envshard/files/crd.yaml").read_text())
    lines = [*python_names(), *flags(), *routes()]
    for version in crd["spec"]["versions"]:
        lines += fields(version["name"], version["schema"]["openAPIV3Schema"])
    return sorted(re.sub(r"<(\w+\.\w+): .*?>", r"\1", line) for line in lines)


def pinned(name):
    return Path(__file__).with_name(name).read_text().splitlines()


def only_gains_keywords(old, new):
    """The same parameters, and perhaps more that have defaults. Those after * have no order."""
    if not old.endswith(")") or old.partition("(")[0] != new.partition("(")[0]:
        return False
    (before, _, keywords), (now, _, more) = (each[:-1].partition("*, ") for each in (old, new))
    before, now, keywords, more = (
        [*filter(None, each.split(", "))] for each in (before, now, keywords, more)
    )
    gained = now[len(before) :] + [each for each in more if each not in keywords]
    is_kept = now[: len(before)] == before and {*keywords} <= {*more}
    return is_kept and all("=" in each for each in gained)


@pytest.mark.parametrize("release", RELEASED)
def test_nothing_of_an_earlier_release_has_changed(release):
    now = surface()
    for line in pinned(release):
        for old, new in CHANGED.items():
            line = line.replace(old, new)
        assert line in now or any(only_gains_keywords(line, each) for each in now), line


def test_what_was_added_since_is_pinned_too():
    earlier = {line for release in RELEASED for line in pinned(release)}
    assert sorted(set(surface()) - earlier) == pinned("surface-0.5.txt")
