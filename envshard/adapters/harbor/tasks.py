"""Reads a task's folder as Harbor 0.26 does, and turns it into the options of a `Terminal`."""

import hashlib
import json
import re
import tomllib
from collections.abc import Iterator
from pathlib import Path, PurePath
from typing import Annotated, Any, Literal

import msgspec
from msgspec.structs import asdict, replace
from pathspec import GitIgnoreSpec

from envshard.sandbox import archives
from envshard.sandbox.images import names
from envshard.sandbox.spec import MAX_PROCESSES

Network = Literal["public", "no-network", "allowlist"]
_Megabytes = Annotated[int, msgspec.Meta(gt=0)]

_CANARIES = re.compile(r"\A(?:[ \t]*(?:<!--.*canary.*-->|#.*canary.*)[ \t]*\n)*(?:\s*\n)?", re.I)
_FROM_THE_HOST = re.compile(r"\$\{([^}:]+)(?::-(.*))?\}")
_UNTIMED_SECONDS = 3600  # For one command of an agent that has no timeout.
_BUILT_FROM = "Dockerfile", "docker-compose.yaml"
_IGNORE = ".harborignore"
_UNITS = {"K": 2**-10, "M": 1, "G": 2**10}


class Unsupported(ValueError):
    """The task needs something that a sandbox lacks."""

    def __init__(self, task: str, need: str) -> None:
        super().__init__(f"the task {task!r} needs {need}, which a sandbox cannot give it")
        self.need = need


class _Healthcheck(msgspec.Struct):
    command: str
    interval_sec: float = 5
    timeout_sec: float = 30
    start_period_sec: float = 0
    retries: int = 3


class Policy(msgspec.Struct):
    network_mode: Network | None = None
    allowed_hosts: list[str] | None = None

    def network(self) -> bool | list[str] | None:
        if self.network_mode == "allowlist":
            return [each.strip().rstrip(".") for each in self.allowed_hosts or []]
        if self.allowed_hosts:
            raise ValueError('allowed_hosts needs network_mode = "allowlist"')
        return None if self.network_mode is None else self.network_mode == "public"


class Environment(Policy):
    docker_image: str | None = None
    workdir: str | None = None
    env: dict[str, str] = {}
    memory_mb: _Megabytes | None = None
    storage_mb: _Megabytes | None = None
    os: str = "linux"
    gpus: int | None = None
    tpu: Any = None
    mcp_servers: list[Any] = []
    skills_dir: str | None = None
    healthcheck: _Healthcheck | None = None
    # Older tasks have these.
    allow_internet: bool | None = None
    memory: str | None = None
    storage: str | None = None


class _Hook(msgspec.Struct):
    command: str
    service: str = "main"
    timeout_sec: float = 60
    user: str | int | None = None


class _Artifact(msgspec.Struct):
    source: str
    exclude: list[str] = []
    service: str = "main"


class _Phase(Policy):
    timeout_sec: Annotated[float, msgspec.Meta(gt=0)] | None = None
    user: str | int | None = None
    env: dict[str, str] = {}
    environment: Environment | None = None
    environment_mode: Literal["shared", "separate"] | None = None
    collect: list[_Hook] = []


class _Config(msgspec.Struct):
    environment: Environment = msgspec.field(default_factory=Environment)
    agent: _Phase = msgspec.field(default_factory=_Phase)
    verifier: _Phase = msgspec.field(default_factory=_Phase)
    solution: _Phase = msgspec.field(default_factory=_Phase)
    artifacts: list[str | _Artifact] = []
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
    """The image's name. Its tag is a hash of the context, so equal contexts share an image."""
    if not registry:
        raise ValueError(
            "it has a Dockerfile; run `envshard tasks build`, and pass the same registry here"
        )
    files = archives.read_folder(context)
    for each in files.values():
        each["mode"] = each.get("mode", 0) & 0o100  # The other bits vary with the user's umask.
    tag = hashlib.sha256(json.dumps(files, sort_keys=True).encode()).hexdigest()[:32]
    is_folder = registry.startswith(names.FOLDER)
    return f"{registry}:{tag}" if is_folder else f"{registry.rstrip('/')}/task:{tag}"


def check(name: str, given: Environment, context: Path) -> None:
    """Raises Unsupported if the environment needs something that a sandbox lacks."""
    for need, is_needed in (
        ("Docker Compose", any(context.glob("docker-compose.y*ml"))),
        ("a GPU or a TPU", given.gpus or given.tpu),
        ("another system than Linux", given.os.lower() != "linux"),
    ):
        if is_needed:
            raise Unsupported(name, need)


def place(
    given: Environment, context: Path, registry: str | None, has_files: bool
) -> dict[str, Any]:
    """A `Terminal`'s options for a sandbox that is the `given` environment."""
    has_dockerfile = (context / "Dockerfile").is_file()
    if not (given.docker_image or has_dockerfile):
        raise ValueError(f"it has neither a docker_image nor a {context.name}/Dockerfile")
    has_files = has_files and context.is_dir() and not has_dockerfile
    network = given.network()
    return _given(
        image=given.docker_image or built_image(context, registry),
        files=archives.read_folder(context) if has_files else None,
        workdir=given.workdir,
        env=given.env,
        network=given.allow_internet is not False if network is None else network,
        memory=_size(given.memory_mb or _megabytes(given.memory)),
        disk=_size(given.storage_mb or _megabytes(given.storage)),
        processes=MAX_PROCESSES,
        entrypoint=True,
    )


class Task:
    def __init__(self, folder: Path) -> None:
        self.name, self.context, self._folder = folder.name, folder / "environment", folder
        # By a link, a downloaded task could put any local file into a prompt or a sandbox.
        for part in ("instruction.md", "tests", "environment", "solution"):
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
        for given, context in self._environments():
            check(self.name, given, context)

    def to_build(self) -> list[Path]:
        """The folders whose Dockerfiles must be built for this task."""
        return [*dict.fromkeys(f for given, f in self._environments() if not given.docker_image)]

    def solution(self) -> tuple[dict[str, Any], dict[str, str]]:
        """The solution's files, and its environment variables."""
        if not (folder := self._folder / "solution").joinpath("solve.sh").is_file():
            raise ValueError("it has no solution/solve.sh")
        files = _read_unignored(folder)
        files["solve.sh"] = archives.describe((folder / "solve.sh").read_bytes(), 0o755)
        mended = {name: archives.runnable(name, given) for name, given in files.items()}
        return mended, self._variables(self._config.solution.env)

    def caution(self) -> str | None:
        """A warning, if git on Windows seems to have converted the task's line endings.

        Test scripts are converted back. Data is not, since its CRLF may be intended.
        """
        tests = self._tests()
        if not _has_crlf(tests.get("test.sh", {})):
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
        config, tests = self._config, self._tests()
        agent, verifier, health = config.agent, config.verifier, config.environment.healthcheck
        own, *apart = (
            place(replace(given, env=self._variables(given.env)), at, registry, at == self.context)
            for given, at in self._environments()
        )
        has_own_tests = self._environments()[-1][1] != self.context  # In the verifier's image.
        if "test.sh" not in tests and not has_own_tests:
            raise ValueError("it has no tests/test.sh")
        artifacts = [
            each if isinstance(each, str) else {"source": each.source, "exclude": each.exclude}
            for each in config.artifacts
        ]
        hooks = [
            _given(command=h.command, timeout=h.timeout_sec, user=h.user) for h in verifier.collect
        ]
        return own | _given(
            instruction=_CANARIES.sub("", self._text("instruction.md")),
            user=agent.user,
            agent_timeout=agent.timeout_sec,
            command_timeout=None if agent.timeout_sec else _UNTIMED_SECONDS,
            agent_network=agent.network(),
            healthcheck=health and {k.removesuffix("_sec"): v for k, v in asdict(health).items()},
            tests=None if has_own_tests else tests,
            test_timeout=verifier.timeout_sec,
            test_env=self._variables(verifier.env),
            test_user=verifier.user,
            test_network=verifier.network(),
            keep_processes=True,  # A task may ask for a server, which its tests then call.
            verifier=apart[0] if apart else None,
            artifacts=artifacts if apart else None,
            collect=hooks or None,
        )

    def _tests(self) -> dict[str, Any]:
        return _read_unignored(tests) if (tests := self._folder / "tests").is_dir() else {}

    def _environments(self) -> list[tuple[Environment, Path]]:
        """The agent's environment, and then a separate verifier's, each with its folder."""
        own, verifier = self._config.environment, self._config.verifier
        tests = self._folder / "tests"
        if not (verifier.environment or verifier.environment_mode == "separate"):
            return [(own, self.context)]
        apart = verifier.environment or replace(own, docker_image=None)
        if apart.docker_image or any((tests / name).is_file() for name in _BUILT_FROM):
            return [(own, self.context), (apart, tests)]
        return [(own, self.context), (replace(apart, docker_image=own.docker_image), self.context)]

    def _needs(self) -> Iterator[tuple[str, Any]]:
        config, given = self._config, self._config.environment
        parts = *config.verifier.collect, *config.artifacts
        yield "Docker Compose", any(getattr(each, "service", "main") != "main" for each in parts)
        yield "an MCP server", given.mcp_servers
        yield "an agent's skills", given.skills_dir
        yield "several steps", config.steps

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


def _read_unignored(folder: Path) -> dict[str, Any]:
    """Each .harborignore is read as git reads a .gitignore."""
    files = archives.read_folder(folder)
    rules = {
        PurePath(name).parent: GitIgnoreSpec.from_lines(
            (folder / name).read_text("utf-8-sig").splitlines()
        )
        for name in sorted(files, key=len)
        if PurePath(name).name == _IGNORE and "link" not in files[name]
    }

    def is_ignored(path: PurePath) -> bool:
        end = "/" if (folder / path).is_dir() else ""
        above = (top for top in rules if top in path.parents)
        said = [rules[top].check_file(f"{path.relative_to(top)}{end}").include for top in above]
        return next((each for each in reversed(said) if each is not None), path.name == _IGNORE)

    paths = {name: (PurePath(name), *PurePath(name).parents[:-1]) for name in files}
    return {name: files[name] for name in files if not any(map(is_ignored, paths[name]))}


def _given(**options: Any) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}


def _size(megabytes: int | None) -> str | None:
    return f"{megabytes}Mi" if megabytes else None


def _has_crlf(file: dict[str, Any]) -> bool:
    return "\r\n" in file.get("text", "")


def _megabytes(text: str | None) -> int | None:
    if text is None:
        return None
    if not (found := re.fullmatch(r"\s*(\d*\.?\d+)\s*([KMG])\s*", text.upper())):
        raise ValueError(f"{text!r} is no size such as 2G or 512M")
    return int(float(found[1]) * _UNITS[found[2]])
