"""What a deploy would change in a set, and whom that would harm. It does no I/O."""

import json
from collections.abc import Iterator
from typing import Any

from envshard.deploy.manifests import Object

DEPLOYED_BY = "envshard.dev/deployed-by"


def describe(former: Object, spec: Object) -> list[str]:
    """One line for each changed field. Both specs must be as the API server stores them."""
    old, new = (dict(_fields(_comparable(each))) for each in (former, spec))
    return [
        f"{path}: {old.get(path, 'unset'):.200} -> {new.get(path, 'unset'):.200}"
        for path in sorted(old.keys() | new.keys())
        if old.get(path) != new.get(path)
    ]


def why_trainers_fail(former: Object, spec: Object) -> str | None:
    """A pool keeps to the env that it first saw, and never goes back to plain text."""
    old, new = former["env"], spec["env"]
    for name in ("id", "vectorized"):
        if old.get(name) != new.get(name):
            return f"it changes env.{name}"
    if json.dumps(_kwargs(old), sort_keys=True) != json.dumps(_kwargs(new), sort_keys=True):
        return "it changes the kwargs" + ("" if _kwargs(new) else " (give --kwargs every time)")
    if not set(old["clientKwargs"]) <= set(new["clientKwargs"]):
        return "it drops some of --client-kwargs"
    was, now = (each.get("tls", {}).get("enabled") for each in (former, spec))
    if now is not None and was != now:
        return "it refuses plain text" if now else "it turns TLS off"
    if former["gateway"]["enabled"] and not spec["gateway"]["enabled"]:
        return "it removes the gateway"
    return None


def _kwargs(env: Object) -> Any:
    return json.loads(env["kwargsJson"]) if "kwargsJson" in env else env["kwargs"]


def _comparable(spec: Object) -> Object:
    env = {name: part for name, part in spec["env"].items() if name != "kwargsJson"}
    env["kwargs"] = _kwargs(spec["env"])
    code = spec.get("code", {})
    return spec | {
        "env": env,
        "code": code | {"digest": code.get("digest", "")[:12], "configMaps": 0},
    }


def _fields(value: Any, path: str = "") -> Iterator[tuple[str, str]]:
    if isinstance(value, dict) and path != "env.kwargs":
        for name, part in value.items():
            yield from _fields(part, f"{path}.{name}" if path else name)
    else:
        yield path, json.dumps(value)
