import re

import yaml

from tests.operator.sets import ROOT, SCHEMA
from tests.surface.test_surface import RELEASED


def fields(schema, prefix=""):
    for name, field in schema.get("items", schema).get("properties", {}).items():
        yield prefix + name, field
        yield from fields(field, f"{prefix}{name}.")


def test_every_field_is_described_for_kubectl_explain():
    assert [path for path, field in fields(SCHEMA) if not field.get("description")] == []


def test_the_stored_sets_have_every_field_of_their_release_and_the_schema_still_has_each():
    def paths(value, prefix=""):
        for name, part in value.items() if isinstance(value, dict) else ():
            yield prefix + name
            yield from paths(part, f"{prefix}{name}.")

    stored = yaml.safe_load_all((ROOT / "tests/stored/0.4.0/sets.yaml").read_text())
    held = {path for each in stored for path in paths(each["spec"])}
    pinned = "\n".join((ROOT / "tests/surface" / name).read_text() for name in RELEASED)
    released = set(re.findall(r"^v1alpha1\.spec\.(\S+)", pinned, re.M))
    assert released <= held and released <= dict(fields(SCHEMA["properties"]["spec"])).keys()
