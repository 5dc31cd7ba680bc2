"""Holds the signatures, flags and fields of docs/reference.md to the code."""

import ast
import importlib
import importlib.util
import inspect
import pkgutil
import re
from pathlib import Path

import pytest
import typer
from gymnasium.vector import AutoresetMode

import envpod.cli
import envshard.cli.main
from envshard.env_settings import SETTINGS
from tests.operator.sets import SCHEMA
from tests.operator.test_schema import fields
from tests.support.shards import ROOT
from tests.surface.test_surface import signature

PAGE = (ROOT / "docs/reference.md").read_text()
BLOCKS = "".join(re.findall(r"^```text\n(.*?)^```", PAGE, re.M | re.S))
LINES = re.sub(r"\n +", " ", BLOCKS).splitlines()
CALLS = dict(line.split("(", 1) for line in LINES if line.startswith("envshard."))
ROWS = [line.strip("| ").split(" | ") for line in PAGE.splitlines() if line.startswith("| `")]
SHARD_FLAGS = {f"--{each.flag.replace('_', '-')}": each for each in SETTINGS.values()}


def function_of(parameters):
    names = {"NEXT_STEP": AutoresetMode.NEXT_STEP}
    exec(f"from __future__ import annotations\ndef function({parameters}): pass", names)
    return names["function"]


def read_from_source(name):
    """For an adapter whose library is not installed here."""
    module, _, member = name.rpartition(".")
    tree = ast.parse(Path(importlib.util.find_spec(module).origin).read_text())
    for each in member, "__init__":
        if not isinstance(tree, ast.FunctionDef):
            (tree,) = [node for node in tree.body if getattr(node, "name", None) == each]
    return function_of(ast.unparse(tree.args))


@pytest.mark.parametrize("name", CALLS)
def test_a_signature_is_the_codes(name):
    try:
        real = pkgutil.resolve_name(name)
    except AttributeError:
        real = read_from_source(name)
    assert signature(function_of(CALLS[name][:-1])) == re.sub(r"self(, )?", "", signature(real))


@pytest.mark.parametrize("module", ["", ".aio", ".rollout", ".sandbox", ".recording"])
def test_every_public_name_is_there(module):
    module = importlib.import_module(f"envshard{module}")
    names = [each for each in module.__all__ if not inspect.ismodule(getattr(module, each))]
    assert [each for each in names if not re.search(rf"[`.]{each}[`.(]", PAGE)] == []


def commands(name, command):
    if not hasattr(command, "commands"):
        yield name, {each.opts[0] for each in command.params if each.opts[0].startswith("--")}
    for verb, inner in getattr(command, "commands", {}).items():
        if not inner.hidden:
            yield from commands(f"{name} {verb}", inner)


def test_each_command_is_listed_with_its_flags():
    real = {}
    for name, app in ("envshard", envshard.cli.main.app), ("envpod", envpod.cli.app):
        real |= commands(name, typer.main.get_command(app))
    listed = {}
    for line in LINES:
        if name := re.match(r"env\w+( [a-z]+)+", line):
            shared = SHARD_FLAGS if " SETTINGS " in line else ()
            listed[name[0]] = {*re.findall(r"--\S+", line), *shared}
    assert listed == real


@pytest.mark.parametrize("flag", SHARD_FLAGS)
def test_a_setting_has_its_field_and_its_default(flag):
    setting = SHARD_FLAGS[flag]
    ((_, field, default, _),) = [row for row in ROWS if row[0] == f"`{flag}`"]
    assert field == f"`{setting.about.field}`"
    if setting.default or "`" in default:
        assert default == f"`{str(setting.default).replace('True', 'true')}`"


def test_each_field_of_the_spec_is_listed_with_its_default():
    listed = {}
    for row in ROWS:
        names, default = row[1:3] if row[0].startswith("`--") else row[:2]
        listed |= dict.fromkeys(re.findall(r"`(.*?)`", names), default)
    real = dict(fields(SCHEMA["properties"]["spec"]))
    assert listed.keys() <= real.keys()
    for path, field in real.items():
        if field["type"] != "object":
            assert str(field.get("default", "")).lower() in listed[path].lower(), path


def test_the_manual_stays_short():
    pages = [each for each in (ROOT / "docs").glob("*.md") if each.name != "internals.md"]
    assert len(pages) <= 16 and sum(len(each.read_text().split()) for each in pages) <= 20_000
