"""Declares each setting of a shard, once.

The flags, their variables and the fields that `deploy` writes are made from this. The arguments of
`local`, the CRD and the operator's pods are tested against it.
"""

import json
import math
import re
import sys
import typing
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any

import msgspec

_UNITS = {"Ki": 2**10, "Mi": 2**20, "Gi": 2**30, "Ti": 2**40, "M": 10**6, "G": 10**9, "T": 10**12}
_LONGEST_IN_A_SPEC = 7 * 24 * 3600


@dataclass(frozen=True, eq=False)
class About:
    field: str  # Its path in a set's spec.
    help: str
    metavar: str | None = None
    least: float | None = None
    choices: dict[str, str] | None = None  # Each choice, with its spelling in a spec.
    opposite: str | None = None  # The flag's name, if the flag turns the setting off.
    is_optional: bool = False  # The CRD has no default, so a spec omits the default value.


def _seconds(field: str, help: str, least: float = 0.001) -> About:
    return About(field, help, "SECONDS", least)


def _optional(field: str, help: str, **rest: Any) -> About:
    return About(field, help, is_optional=True, **rest)


class EnvSettings(msgspec.Struct, frozen=True, kw_only=True):
    kwargs: Annotated[
        dict[str, Any],
        _optional("env.kwargsJson", "The env's constructor arguments.", metavar="JSON"),
    ] = {}
    client_kwargs: Annotated[
        list[str], About("env.clientKwargs", "Those that clients may add.", "a,b")
    ] = []
    slots: Annotated[
        int, About("slotsPerShard", "How many envs a shard holds at most.", least=1)
    ] = 1024
    slots_per_client: Annotated[
        int | None, _optional("slotsPerClient", "How many of them one client may hold.", least=1)
    ] = None
    start_timeout: Annotated[float, _seconds("startTimeoutSeconds", "For making one env.")] = 600
    step_timeout: Annotated[float, _seconds("stepTimeoutSeconds", "For any other env call.")] = 60
    lease: Annotated[float, _seconds("leaseSeconds", "How long slots outlive a connection.", 0)] = (
        60
    )
    idle: Annotated[float, _seconds("idleSeconds", "How long a JSON episode may go unused.")] = 900
    drain: Annotated[
        float, _seconds("drainSeconds", "How long SIGTERM waits for slots to leave.", 0)
    ] = 120
    replayable: Annotated[
        bool,
        About(
            "env.replayable", "Never run an action twice; lose the episode.", opposite="no_replay"
        ),
    ] = True
    vectorized: Annotated[bool, _optional("env.vectorized", "The env is a native vector env.")] = (
        False
    )
    concurrency: Annotated[
        int | None,
        _optional("env.concurrency", "Env calls at once (default: 1; if async or Terminal, all)."),
    ] = None
    snapshots: Annotated[
        str,
        _optional(
            "env.snapshots",
            "When envs are saved for recovery.",
            choices={"auto": "Auto", "never": "Never", "periodic": "Periodic", "step": "EveryStep"},
        ),
    ] = "auto"
    reuse: Annotated[
        bool, _optional("env.reuse", "Make a fresh instance for each episode.", opposite="no_reuse")
    ] = True
    isolation: Annotated[
        str,
        _optional(
            "env.isolation",
            "Whether each instance has a process of its own.",
            choices={"none": "None", "process": "Process"},
        ),
    ] = "none"
    instance_memory: Annotated[
        str | None,
        _optional("env.instanceMemory", "The most for an isolated instance.", metavar="SIZE"),
    ] = None
    sandbox: Annotated[
        bool, _optional("sandbox.enabled", "Serve only where a sandbox can be made.")
    ] = False
    sandbox_images: Annotated[
        list[str],
        _optional(
            "sandbox.images", "Repositories, or prefixes with /, for sandboxes.", metavar="a,b"
        ),
    ] = []
    sandbox_hosts: Annotated[
        list[str],
        _optional(
            "sandbox.hosts", "Hosts that sandboxes may reach; * is public ones.", metavar="a,b"
        ),
    ] = []
    sandbox_memory: Annotated[
        str, _optional("sandbox.memory", "The most memory for a sandbox.", metavar="SIZE")
    ] = "2Gi"
    sandbox_disk: Annotated[
        str, _optional("sandbox.disk", "The most disk for a sandbox.", metavar="SIZE")
    ] = "1Gi"
    sandbox_runtime: Annotated[
        str,
        _optional(
            "sandbox.runtime",
            "gvisor gives each sandbox a kernel, and saves its processes.",
            choices={"native": "Native", "gvisor": "GVisor"},
        ),
    ] = "native"

    def __post_init__(self) -> None:
        for each in SETTINGS.values():
            each.check(getattr(self, each.name))
        if self.vectorized and (self.concurrency is not None or self.is_isolated):
            raise ValueError(
                f"{'isolation' if self.is_isolated else 'concurrency'} cannot go with vectorized: "
                "a native vector env steps all its rows in one call; drop one of them"
            )
        if self.instance_bytes and sys.platform != "linux":
            raise ValueError("instance_memory needs Linux, whose /proc tells what a process holds")
        if self.instance_bytes and not self.is_isolated:
            raise ValueError(
                'instance_memory needs isolation="process": the memory of instances that share a '
                "process cannot be told apart"
            )

    @classmethod
    def among(cls, arguments: Mapping[str, Any]) -> "EnvSettings":
        """From `local`'s arguments. Its `kwargs` may hold anything, so they travel separately."""
        given = {name: arguments[name] for name in (SETTINGS.keys() & arguments) - {"kwargs"}}
        for name in ("sandbox_images", "sandbox_hosts"):
            given[name] = ["*"] if given.get(name) is None else given[name]
        return cls(**given)

    @property
    def snapshot_mode(self) -> str:
        """The mode in effect. Only the user can know whether an env with external effects may be
        handed over, so "auto" takes no snapshots of an env that is not replayable."""
        return "never" if self.snapshots == "auto" and not self.replayable else self.snapshots

    @property
    def hands_over(self) -> bool:
        """Whether a moved env takes its resources along, because it must never be copied."""
        return self.snapshot_mode != "never" and not self.replayable

    @property
    def is_isolated(self) -> bool:
        return self.isolation == "process"

    @property
    def instance_bytes(self) -> int | None:
        size = self.instance_memory
        return None if size is None else count_bytes("instance_memory", size)

    def variables(self) -> dict[str, str]:
        """The settings as the environment variables that `envpod serve` reads."""
        found = {
            each.variable: each.as_flag(getattr(self, each.name)) for each in SETTINGS.values()
        }
        return {name: str(value) for name, value in found.items() if value is not None}

    def spec_fields(self) -> dict[str, Any]:
        """The settings as the fields of a set's spec. None stands for a field that is left out."""
        spec: dict[str, Any] = {"env": {}, "sandbox": {}}
        for each in SETTINGS.values():
            parent, _, name = each.about.field.rpartition(".")
            (spec[parent] if parent else spec)[name] = each.in_spec(getattr(self, each.name))
        spec["sandbox"] = {k: v for k, v in spec["sandbox"].items() if v is not None} or None
        return spec


@dataclass(frozen=True)
class Setting:
    name: str
    kind: Any
    default: Any
    about: About

    @property
    def flag(self) -> str:
        """The flag's name, with underscores and without leading dashes."""
        return self.about.opposite or self.name

    @property
    def variable(self) -> str:
        return f"ENVSHARD_{self.flag.upper()}"

    def check(self, value: Any) -> None:
        name, choices, least = self.name, self.about.choices, self.about.least
        if choices and value not in [*choices]:
            *others, last = choices
            raise ValueError(f"{name} must be {', '.join(others)} or {last}, not {value!r}")
        is_count = self.kind is int or (self.kind == int | None and value is not None)
        if is_count and (type(value) is not int or value < 1):
            raise ValueError(f"{name} must be an integer of 1 or more, not {value!r}")
        if self.kind is float and not (value > 0 or value == least):
            raise ValueError(f"{name} must be positive, not {value!r}")
        if self.about.metavar == "SIZE" and value is not None:
            count_bytes(name, value)
        if self.kind == list[str] and not (isinstance(value, list | tuple) and _are_names(value)):
            raise ValueError(f"{name} must be a list of names, not {value!r}")

    def as_flag(self, value: Any) -> Any:
        if isinstance(self.default, dict):
            return json.dumps(value)
        if isinstance(self.default, list):
            return ",".join(value)
        return bool(value) != bool(self.about.opposite) if self.kind is bool else value

    def from_flag(self, given: Any) -> Any:
        if isinstance(self.default, dict):
            return parse_object(given, f"--{self.flag}")
        if isinstance(self.default, list):
            return parse_names(given)
        return not given if self.about.opposite else given

    def in_spec(self, value: Any) -> Any:
        if self.about.is_optional and value == self.default:
            return None
        if isinstance(value, dict):  # As an object, Kubernetes would sort it and change 1.0 to 1.
            return json.dumps(value)
        if self.kind is float:
            return math.ceil(min(value, _LONGEST_IN_A_SPEC))
        return self.about.choices[value] if self.about.choices else value


def _declared(field: msgspec.structs.FieldInfo) -> Setting:
    kind, about = typing.get_args(field.type)
    is_made = field.default is msgspec.NODEFAULT
    return Setting(field.name, kind, field.default_factory() if is_made else field.default, about)


SETTINGS = {field.name: _declared(field) for field in msgspec.structs.fields(EnvSettings)}


def count_bytes(name: str, size: Any) -> int:
    """A size needs its unit, since Kubernetes would read 512 as that many bytes."""
    found = re.fullmatch(r"([0-9]*\.?[0-9]+)([KMGT]i|[MGT])", size) if type(size) is str else None
    if not (found and (count := int(float(found[1]) * _UNITS[found[2]]))):
        raise ValueError(f"{name} {size!r} is no size with a unit, such as 512Mi or 2Gi")
    return count


def _are_names(values: Any) -> bool:
    return all(isinstance(each, str) and "," not in each for each in values)


def parse_names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",") if name.strip()]


def parse_object(text: str, flag: str) -> dict[str, Any]:
    try:
        found = json.loads(text or "{}")
    except ValueError as error:
        raise ValueError(f"{flag} is not JSON: {error}") from None
    if not isinstance(found, dict):
        raise ValueError(f"{flag} must be a JSON object, not {text}")
    return found
