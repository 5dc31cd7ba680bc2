"""What an image says about how it is to be run."""

import platform
from typing import Annotated, Any

import msgspec

Seconds = Annotated[float, msgspec.Meta(ge=0)]

_GIVEN = msgspec.Meta(min_length=1)
_RUNS = {"x86_64": ["amd64", "386"], "aarch64": ["arm64"]}


class Health(msgspec.Struct, forbid_unknown_fields=True):
    command: Annotated[str, _GIVEN] | Annotated[list[str], _GIVEN]
    interval: Seconds = 5
    timeout: Annotated[float, msgspec.Meta(gt=0)] = 30
    start_period: Seconds = 0
    retries: int = 3


class Config(msgspec.Struct):
    variables: dict[str, str] = {}
    workdir: str = ""
    user: str = ""
    entrypoint: list[str] = []
    health: Health | None = None


def read(image: str, whole: dict[str, Any]) -> Config:
    ours = _RUNS.get(platform.machine(), [platform.machine()])
    system, machine = whole.get("os") or "linux", whole.get("architecture") or ours[0]
    if system != "linux" or machine not in ours:
        raise ValueError(
            f"the image {image!r} is for {system}/{machine}, and this machine is linux/{ours[0]}"
        )
    given = {name: value for name, value in (whole.get("config") or {}).items() if value}
    variables = {k: v for k, _, v in (each.partition("=") for each in given.get("Env", [])) if k}
    rest = given.get("WorkingDir", ""), given.get("User", ""), given.get("Entrypoint", [])
    return Config(variables, *rest, _health(given.get("Healthcheck", {})))


def _health(given: dict[str, Any]) -> Health | None:
    kind, *words = given.get("Test") or ["NONE"]
    if kind == "NONE" or not words:
        return None
    interval, timeout = (given.get(name, 0) / 1e9 or 30 for name in ("Interval", "Timeout"))
    rest = given.get("StartPeriod", 0) / 1e9, given.get("Retries") or 3
    return Health(words if kind == "CMD" else words[0], interval, timeout, *rest)
