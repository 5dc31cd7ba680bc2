"""Reads a task's folder as Harbor 0.26 does, and turns it into the options of a `Terminal`."""

import hashlib
import json
import re
import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec

from envshard.sandbox import archives
from envshard.sandbox.images import names

Network = Literal["public", "no-network", "allowlist"]
_Megabytes = Annotated[int, msgspec.Meta(gt=0)]

_CANARIES = re.compile(r"\A(?:[ \t]*(?:<!--.*canary.*-->|#.*canary.*)[ \t]*\n)*(?:\s*\n)?", re.I)
_FROM_THE_HOST = re.compile(r"\$\{([^}:]+)(?::-(.*))?\}")
_ROOT = None, 0, "0", "root"
_UNITS = {"K": 2**-10, "M": 1, "G": 2**10}


class Unsupported(ValueError):
    """The task needs something that a sandbox lacks."""

    def __init__(self, task: str, need: str) -> None:
        super().__init__(f"the task {task!r} needs {need}, which a sandbox cannot give it")
        self.need = need


class _Environment(msgspec.Struct):
    docker_image: str | None = None
    workdir: str | None = None
    env: dict[str, str] = {}
    network_mode: Network | None = None
    memory_mb: _Megabytes | None = None
    storage_mb: _Megabytes | None = None
    os: str = "linux"
    gpus: int = 0
    tpu: Any = None
    mcp_servers: list[Any] = []
    healthcheck: Any = None
    # Older tasks have these.
    allow_internet: bool = True
    memory: str | None = None
    storage: str | None = None


class _Phase(msgspec.Struct):
    timeout_sec: Annotated[float, msgspec.Meta(gt=0)] = 600
    user: str | int | None = None
    network_mode: Network | None = None
    env: dict[str, str] = {}
    environment: Any = None
    environment_mode: str | None = None


class _Config(msgspec.Struct):
    environment: _Environment = msgspec.field(default_factory=_Environment)
    agent: _Phase = msgspec.field(default_factory=_Phase)
    verifier: _Phase = msgspec.field(default_factory=_Phase)
    steps: list[Any] = []


def find(folder: Path) -> list[Path]:
    """The folder itself if it is a task, or else the tasks at any depth in it."""
    if not (found := [*_find(folder.resolve())] if folder.is_dir() else []):
        raise ValueError(f"there is no task.toml in {folder}")
    return found


def _find(folder: Path) -> Iterator[Path]:
    if (folder / "task.toml").is_file():
        yield folder
        return
    for each in sorted(folder.iterdir()):
        if each.is_dir() and not each.name.startswith("."):
            yield from _find(each)


def built_image(context: Path, registry: str | None) -> str:
    """Named after the files that it is built from, so tasks with equal ones share it."""
    if not registry:
        raise ValueError(
            "it has a Dockerfile; run `envshard tasks build`, and pass the same registry here"
        )
    files = archives.read_folder(context)
    for each in files.values():
        each["mode"] = each.get("mode", 0) & 0o100  # The other bits depend on who checked it out.
    tag = hashlib.sha256(json.dumps(files, sort_keys=True).encode()).hexdigest()[:32]
    is_folder = registry.startswith(names.FOLDER)
    return f"{registry}:{tag}" if is_folder else f"{registry.rstrip('/')}/task:{tag}"


def has_compose(context: Path) -> bool:
    return any(context.glob("docker-compose.y*ml"))


class Task:
    def __init__(self, folder: Path) -> None:
        self.name, self.context, self._folder = folder.name, folder / "environment", folder
        # Or a downloaded task could put any file of this machine into a prompt or a sandbox.
        for part in ("instruction.md", "tests", "environment"):
            if not (folder / part).resolve().is_relative_to(folder.resolve()):
                raise ValueError(
                    f"{part} of the task {self.name!r} is a link out of its folder; "
                    "if you trust it, copy the tasks with `cp -rL`"
                )
        try:
            fields = tomllib.loads(self._text("task.toml"))
            self._config = msgspec.convert(fields, _Config, strict=False)
        except (ValueError, msgspec.ValidationError) as error:
            raise ValueError(f"the task {self.name!r} has a broken task.toml: {error}") from None
        if need := next((need for need, is_needed in self._needs() if is_needed), None):
            raise Unsupported(self.name, need)

    @property
    def needs_a_build(self) -> bool:
        return not self._config.environment.docker_image

    def caution(self) -> str | None:
        """Git on Windows converts all text. Scripts of the tests are mended, but data cannot be,
        since nothing tells whether its line endings are meant."""
        tests = archives.read_folder(self._folder / "tests")
        if not _has_crlf(tests["test.sh"]):
            return None
        files = {f"tests/{name}": archives.runnable(name, given) for name, given in tests.items()}
        if self.context.is_dir():
            files |= {f"environment/{k}": v for k, v in archives.read_folder(self.context).items()}
        files.pop("environment/Dockerfile", None)
        if found := [name for name, given in files.items() if _has_crlf(given)]:
            return (
                f"the task {self.name!r} has Windows' line endings, as in {found[0]!r}, which can "
                "fail a right solution; check it out with core.autocrlf=false, or run dos2unix"
            )
        return None

    def options(self, registry: str | None) -> dict[str, Any]:
        try:
            return self._options(registry)
        except Unsupported:
            raise
        except (ValueError, OSError) as error:
            raise ValueError(f"the task {self.name!r} cannot be used: {error}") from None

    def _options(self, registry: str | None) -> dict[str, Any]:
        given, verifier = self._config.environment, self._config.verifier
        has_dockerfile = (self.context / "Dockerfile").is_file()
        if self.needs_a_build and not has_dockerfile:
            raise ValueError("it has neither a docker_image nor an environment/Dockerfile")
        if "test.sh" not in (tests := archives.read_folder(self._folder / "tests")):
            raise ValueError("it has no tests/test.sh")
        has_files = self.context.is_dir() and not has_dockerfile
        options = {
            "instruction": _CANARIES.sub("", self._text("instruction.md")),
            "image": given.docker_image or built_image(self.context, registry),
            "files": archives.read_folder(self.context) if has_files else None,
            "workdir": given.workdir,
            "env": self._variables(given.env),
            "network": self._networks() == {"public"},
            "memory": size(given.memory_mb or _megabytes(given.memory)),
            "disk": size(given.storage_mb or _megabytes(given.storage)),
            "tests": tests,
            "test_timeout": verifier.timeout_sec,
            "test_env": self._variables(verifier.env),
            "keep_processes": True,  # A task may ask for a server, and its tests call that.
        }
        return {name: value for name, value in options.items() if value is not None}

    def _needs(self) -> Iterator[tuple[str, Any]]:
        config, given = self._config, self._config.environment
        verifier = config.verifier
        yield "Docker Compose", has_compose(self.context)
        yield "a GPU or a TPU", given.gpus or given.tpu
        yield "another system than Linux", given.os.lower() != "linux"
        yield "an allow-list of hosts", "allowlist" in self._networks()
        yield "a network that changes between phases", len(self._networks()) > 1
        users = config.agent.user, verifier.user, self._last_user()
        yield "another user than root", not all(map(is_root, users))
        yield "an MCP server", given.mcp_servers
        yield "a service with a health check", given.healthcheck
        yield "several steps", config.steps
        is_apart = verifier.environment is not None or verifier.environment_mode == "separate"
        yield "a separate container for its tests", is_apart

    def _last_user(self) -> str | None:
        """The one that the last stage of its Dockerfile ends with."""
        if not (self.needs_a_build and (path := self.context / "Dockerfile").is_file()):
            return None
        stage = re.split(r"(?m)^\s*FROM\s", path.read_text(errors="replace"))[-1]
        users: list[str] = re.findall(r"(?m)^\s*USER\s+([^\s:]+)", stage)
        return users[-1] if users else None

    def _networks(self) -> set[Network]:
        config, given = self._config, self._config.environment
        usual: Network = given.network_mode or ("public" if given.allow_internet else "no-network")
        return {phase.network_mode or usual for phase in (config.agent, config.verifier)}

    def _variables(self, given: dict[str, str]) -> dict[str, str]:
        """A row is stored and shared, so it never takes a value from this machine."""
        found = dict(given)
        for name, value in given.items():
            if template := _FROM_THE_HOST.fullmatch(value):
                if template[2] is None:
                    raise Unsupported(self.name, f"the host's variable {template[1]}")
                found[name] = template[2]
        return found

    def _text(self, name: str) -> str:
        try:
            return (self._folder / name).read_text("utf-8-sig")
        except UnicodeDecodeError as error:
            raise ValueError(f"its {name} is not UTF-8: {error}") from None


def is_root(user: str | int | None) -> bool:
    return user in _ROOT


def size(megabytes: int | None) -> str | None:
    return f"{megabytes}Mi" if megabytes else None


def _has_crlf(file: dict[str, Any]) -> bool:
    return "\r\n" in file.get("text", "")


def _megabytes(text: str | None) -> int | None:
    if text is None:
        return None
    if not (found := re.fullmatch(r"\s*(\d*\.?\d+)\s*([KMG])\s*", text.upper())):
        raise ValueError(f"{text!r} is no size such as 2G or 512M")
    return int(float(found[1]) * _UNITS[found[2]])
