"""The options of a `Terminal`'s episode, and the sandbox that they describe."""

import json
from collections.abc import Mapping
from typing import Annotated, Any

import msgspec

from envshard.sandbox import archives, box, site, spec
from envshard.sandbox.box import Sandbox
from envshard.sandbox.images import cache
from envshard.sandbox.images.config import Health
from envshard.sandbox.inside.messages import TESTS

_OF_THE_SANDBOX = "image", "workdir", "env", "network", "memory", "disk", "processes", "user"
_LOGS = {
    f"/logs/{name}": {"folder": True, "mode": 0o777} for name in ("agent", "artifacts", "verifier")
}


_Text = Annotated[str, msgspec.Meta(pattern=r"\A[^\0]+\Z")]


class Place(msgspec.Struct, forbid_unknown_fields=True, kw_only=True):
    image: str | None = None
    workdir: str | None = None
    env: dict[str, str] = {}
    network: spec.Network = False
    memory: str | None = None
    disk: str | None = None
    processes: int = 256
    user: str | int | None = None
    entrypoint: bool = False
    files: dict[str, Any] = {}


class Artifact(msgspec.Struct, forbid_unknown_fields=True):
    source: _Text
    exclude: list[str] = []


class Hook(msgspec.Struct, forbid_unknown_fields=True):
    command: _Text
    timeout: Annotated[float, msgspec.Meta(gt=0)] = 60
    user: str | int | None = None


class Task(Place, kw_only=True):
    name: Any = ""
    instruction: Any = ""
    command_timeout: float = 60
    agent_timeout: float | None = None
    agent_network: spec.Network | None = None
    healthcheck: Health | None = None
    tests: dict[str, Any] = {}
    test_timeout: float = 600
    test_env: dict[str, str] = {}
    test_user: str | int | None = None
    test_network: spec.Network | None = None
    keep_processes: bool = False
    verifier: Place | None = None
    artifacts: list[_Text | Artifact] = []
    collect: list[Hook] = []


def read_options(given: Any) -> dict[str, Any]:
    """Checks the options, and drops each None, which Arrow gives for keys of other rows."""
    if not isinstance(given, Mapping):
        raise TypeError(f"a terminal's options must be a dict, not {given!r:.80}")
    options = {name: value for name, value in given.items() if value is not None}
    if "task" in options:
        if not isinstance(options["task"], str):
            raise TypeError("the option `task` is JSON text; give a dict's options themselves")
        try:
            options = read_options(json.loads(options.pop("task"))) | options
        except json.JSONDecodeError as error:
            raise ValueError(f"the option `task` is not JSON: {error}") from None
    if unknown := options.keys() - {*Task.__struct_fields__}:
        known = ", ".join(["task", *Task.__struct_fields__])
        raise ValueError(f"a terminal has no option {sorted(unknown)}; it takes {known}")
    for name in ("files", "tests", "env", "test_env"):
        if not isinstance(options.setdefault(name, {}), Mapping):
            raise TypeError(f"{name} must map names to contents, not be {options[name]!r:.80}")
        if kept := {key: value for key, value in options.pop(name).items() if value is not None}:
            options[name] = kept
    if tests := options.get("tests"):
        archives.stream(tests, TESTS)  # So that a mistake shows now, and not after the episode.
        if "test.sh" not in tests:
            raise ValueError(f"tests must have a test.sh, and has only {sorted(tests)}")
        script = tests["test.sh"]
        if isinstance(script, Mapping) and script.get("link", "test.sh") not in tests:
            raise ValueError("test.sh is a link to no other file of the tests")
        options["tests"] = {name: archives.runnable(name, given) for name, given in tests.items()}
    for name in ("command_timeout", "test_timeout", "agent_timeout"):
        box.check_seconds(name, options.get(name))
    for name in options.keys() & {"agent_network", "test_network"}:
        spec.check_network(name, options[name])
    spec.check_variables("test_env", as_task(options).test_env)
    return options


def as_task(options: Mapping[str, Any]) -> Task:
    if "agent_timeout" in options:
        options = {"command_timeout": options["agent_timeout"], **options}
    try:
        return msgspec.convert(options, Task)
    except msgspec.ValidationError as error:
        raise TypeError(f"an option of the terminal is wrong: {error}") from None


def check_verifier(place: Place) -> None:
    """Checks the verifier's settings now, so that a mistake does not show after the episode."""
    limits = place.memory or site.current.memory, place.disk or site.current.disk, place.processes
    spec.checked(spec.Spec(place.image, None, "", place.env, place.network, *limits))
    archives.stream(place.files, "/")
    if place.image:
        cache.pin(place.image)


def start(place: Place, healthcheck: Health | None = None) -> Sandbox:
    arguments = {name: getattr(place, name) for name in _OF_THE_SANDBOX}
    sandbox = Sandbox(_LOGS | place.files, entrypoint=place.entrypoint, **arguments)
    try:
        if healthcheck:
            box.machine_of(sandbox).await_health(healthcheck)
    except BaseException:
        sandbox.close()
        raise
    return sandbox
