"""What a snapshot says of a sandbox beside its files. It is stored, so it only gains fields."""

import re

import msgspec

from envshard.env_settings import count_bytes
from envshard.sandbox import site
from envshard.sandbox.images import names
from envshard.sandbox.network import hosts
from envshard.sandbox.runtimes.platform import Live

MAX_PROCESSES = 4096

Network = bool | list[str]


class Command(msgspec.Struct, omit_defaults=True):
    text: str | list[str]  # For a shell, or else a program and its arguments.
    user: str
    timeout: float | None
    most_bytes: int = 2**15
    is_merged: bool = False
    is_entrypoint: bool = False
    is_probe: bool = False  # A health check, which is run until it passes.


class Gap(msgspec.Struct):
    """How far the background processes had got since the last turn."""

    seconds: float
    names: list[str]
    sizes: dict[bytes, int]  # The sizes of the files that they wrote meanwhile.


class Turn(msgspec.Struct):
    """A command that started a background process, or during which one ran."""

    files: bytes  # The root blob of the files as they were before the command.
    gap: Gap
    command: Command
    network: Network
    pid: int
    outcome: bytes


class Processes(msgspec.Struct):
    """How to start a copy's background processes again."""

    turns: list[Turn]
    tops: dict[int, str]
    gap: Gap


class Spec(msgspec.Struct):
    image: str | None
    digest: str | None
    workdir: str
    env: dict[str, str]
    network: Network
    memory: str
    disk: str
    processes: int
    is_closed: bool = False
    user: str = ""
    has_owners: bool = False  # False in snapshots of 0.4.0, where root owns every file.
    background: Processes | None = None
    live: Live | None = None


def checked(asked: Spec) -> Spec:
    try:
        spec, allowed = msgspec.convert(msgspec.structs.asdict(asked), Spec), site.current
    except msgspec.ValidationError as error:
        raise TypeError(f"an argument of the sandbox is wrong: {error}") from None
    if spec.image is not None:
        names.check_allowed(spec.image, allowed.images, allowed.has_image_folders)
    for name, size in (("memory", spec.memory), ("disk", spec.disk)):
        most = getattr(allowed, name)
        if count_bytes(name, size) > count_bytes(name, most) and allowed.limits_are_ceilings:
            raise ValueError(
                f"{name} {size} is above the shard's limit of {most}; raise sandbox_{name} "
                f"(--sandbox-{name}, spec.sandbox.{name})"
            )
    if not 0 < spec.processes <= MAX_PROCESSES:
        raise ValueError(f"processes must be from 1 to {MAX_PROCESSES}, not {spec.processes}")
    check_variables("env", spec.env)
    check_network("network", spec.network)
    return spec


def check_variables(what: str, variables: dict[str, str]) -> None:
    for name, value in variables.items():
        if not re.fullmatch(r"[^=\s\0]+", name) or "\0" in value:
            raise ValueError(f"{name!r} in {what} is no name of a variable, or its value has a NUL")


def check_network(what: str, network: object) -> None:
    if not isinstance(network, bool | list):
        raise TypeError(f"{what} must be True, False or a list of hosts, not {network!r:.80}")
    for entry in network if isinstance(network, list) else ():
        if not (isinstance(entry, str) and hosts.is_entry(entry)):
            raise ValueError(f"{entry!r} in {what} is no HOST, *.DOMAIN, address or range of them")


def as_user(given: object) -> str:
    if isinstance(given, bool) or not isinstance(given, str | int) or "\0" in str(given):
        raise TypeError(f"a user must be a name or a number, not {given!r:.80}")
    return str(given)
