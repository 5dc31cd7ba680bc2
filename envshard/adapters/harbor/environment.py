"""The backend for `harbor run`: each trial is an episode of shards that serve `Terminal`."""

import asyncio
import io
import math
import os
import secrets
import shlex
import tarfile
import time
from contextlib import AsyncExitStack, suppress
from pathlib import Path
from typing import Any

import msgspec
from harbor.environments.base import BaseEnvironment, ExecResult
from harbor.environments.capabilities import EnvironmentCapabilities

import envshard.aio
from envshard.adapters.harbor import tasks
from envshard.adapters.rules import target_or_default
from envshard.errors import UsageError
from envshard.sandbox import archives
from envshard.sandbox.inside.messages import REWARDS, SCRIPT, TESTS

# Harbor scores by running these commands in the sandbox, where the agent could tamper with them.
# So `exec` recognises them, and has `Terminal` score instead.
_PREPARING = f"rm -f -- {REWARDS}/reward.txt {REWARDS}/reward.json", f"chmod +x {SCRIPT}"
_TESTING = f"({SCRIPT}) > {REWARDS}/test-stdout.txt 2>&1"
_UNTIMED = 10**6  # Harbor times the tests itself.
_POLL_SECONDS, _LONGEST_POLL_SECONDS = 20, 600
# An episode makes one call at a time, but Harbor starts the tests while a command that it has given
# up on still runs. So a command runs in the background, and short calls poll for its end.
_START = """set -m 2>/dev/null
{{ (eval {command}) >{job}.out 2>{job}.err; echo $? >{job}.code; }} >/dev/null 2>&1 &
echo $! >{job}.pid; set +m
"""
_AWAIT = """read pid <{job}.pid; left={looks}
while [ ! -s {job}.code ] && kill -0 $pid 2>/dev/null; do
  [ $((left -= 1)) -gt 0 ] || {{ printf {job}; exit; }}
  sleep 0.05
done
cat {job}.out; cat {job}.err >&2; read code 2>/dev/null <{job}.code; rm {job}.*; exit ${{code:-137}}
"""


class ShardEnvironment(BaseEnvironment):  # type: ignore[misc]
    def __init__(
        self, *args: Any, target: str | None = None, registry: str | None = None, **kwargs: Any
    ) -> None:
        """Harbor passes `--ek target=...` and `--ek registry=...` on."""
        self._target = target_or_default(target)
        self._registry = registry or os.environ.get("ENVSHARD_REGISTRY")
        self._opened, self._lock = AsyncExitStack(), asyncio.Lock()
        self._episode: envshard.aio.Episode | None = None
        self._tests: dict[str, Any] = {}
        self._verdict: dict[str, Any] | None = None
        super().__init__(*args, **kwargs)

    @staticmethod
    def type() -> str:
        return "envshard"

    @property
    def capabilities(self) -> EnvironmentCapabilities:
        kinds = "hostnames wildcard_hostnames ipv4_addresses ipv6_addresses ipv4_cidrs ipv6_cidrs"
        lists = {f"network_allowlist_{kind}": True for kind in kinds.split()}
        return EnvironmentCapabilities(
            disable_internet=True, network_allowlist=True, dynamic_network_policy=True, **lists
        )

    def _validate_definition(self) -> None:
        tasks.check(self.environment_name, self._as_ours({}), self.environment_dir)

    def _as_ours(self, changes: dict[str, Any]) -> tasks.Environment:
        return msgspec.convert(
            self.task_env_config.model_dump(mode="json") | changes, tasks.Environment
        )

    async def start(self, force_build: bool) -> None:
        limits = {"memory_mb": self._effective_memory_mb, "storage_mb": self._effective_storage_mb}
        policy = self._network_policy.model_dump(mode="json")
        given = self._as_ours({"env": self._startup_env(), **limits, **policy})
        has_files = self._enable_environment_dir_upload
        options = tasks.place(given, self.environment_dir, self._registry, has_files)
        options["name"] = self.environment_name
        pool = await self._opened.enter_async_context(envshard.aio.connect(self._target))
        self._episode = await self._opened.enter_async_context(pool.episode(options=options))

    async def _apply_network_policy(self, network_policy: Any) -> None:
        policy = msgspec.convert(network_policy.model_dump(mode="json"), tasks.Policy)
        await self._call("set_network", policy.network())

    async def stop(self, delete: bool) -> None:
        self._episode = None
        await self._opened.aclose()

    async def exec(
        self,
        command: str,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        timeout_sec: float | None = None,
        user: str | int | None = None,
    ) -> ExecResult:
        user, given = self._resolve_user(user), self._merge_env(env) or {}
        if command in _PREPARING:
            return ExecResult(return_code=0)
        if command == _TESTING:
            options = {"tests": self._tests, "test_env": given, "test_user": user}
            options |= {"test_timeout": _UNTIMED, "keep_processes": True}
            self._verdict, self._tests = await self._call("verify", options), {}
            await self._call("get_reward")  # So that recordings and metrics have that score.
            return ExecResult(return_code=0)
        lines = [f"export {shlex.quote(f'{name}={value}')}" for name, value in given.items()]
        if cwd:
            lines.append(f"cd -- {shlex.quote(cwd)} || exit")
        job = f"/dev/shm/.harbor-{secrets.token_hex(8)}"
        script = _START.format(job=job, command=shlex.quote("\n".join([*lines, command])))
        deadline = time.monotonic() + (timeout_sec or math.inf)
        while (left := deadline - time.monotonic()) > 0:
            script += _AWAIT.format(job=job, looks=math.ceil(20 * min(left, _POLL_SECONDS)))
            done, script = await self._call("execute", script, _LONGEST_POLL_SECONDS, user), ""
            if done["stdout"] != job:
                outputs = {name: done[name] for name in ("stdout", "stderr")}
                return ExecResult(return_code=done["exit_code"], **outputs)
        await self._call("execute", f"kill -9 -$(cat {job}.pid); rm {job}.*", _POLL_SECONDS, user)
        raise RuntimeError(f"the command timed out after {timeout_sec} seconds")

    async def upload_file(self, source_path: Path | str, target_path: str) -> None:
        source = Path(source_path)
        described = archives.describe(source.read_bytes(), source.stat().st_mode & 0o777)
        await self._call("upload", {str(target_path): described})

    async def upload_dir(self, source_dir: Path | str, target_dir: str) -> None:
        files = archives.read_folder(Path(source_dir))
        if str(target_dir) == TESTS:
            self._tests |= files
        else:
            await self._call("upload", files, str(target_dir))

    async def download_file(self, source_path: str, target_path: Path | str) -> None:
        contents = await self._call("download", str(source_path))
        Path(target_path).parent.mkdir(parents=True, exist_ok=True)
        Path(target_path).write_bytes(contents)

    async def download_dir(self, source_dir: str, target_dir: Path | str) -> None:
        (target := Path(target_dir)).mkdir(parents=True, exist_ok=True)
        if str(source_dir) != REWARDS or not (verdict := self._verdict):
            return _unpack(await self._call("download", str(source_dir), True), target)
        if verdict["logs"]:
            _unpack(verdict["logs"], target)
        else:  # The agent has kept its tests from giving a reward.
            (target / "reward.txt").write_text(str(verdict["reward"]))
        (target / "test-stdout.txt").write_text(verdict["output"], "utf-8")

    async def download_dir_filtered(self, *, source_dir: str, target_dir: Any, **rest: Any) -> None:
        if str(source_dir) == REWARDS:  # Harbor would filter with the sandbox's own programs.
            return await self.download_dir(source_dir, target_dir)
        await super().download_dir_filtered(source_dir=source_dir, target_dir=target_dir, **rest)

    async def _call(self, name: str, *arguments: Any) -> Any:
        async with self._lock:
            if self._episode is None:
                raise UsageError("the environment is not running")
            return await self._episode.call(name, *arguments)


def _unpack(packed: bytes, target: Path) -> None:
    with tarfile.open(fileobj=io.BytesIO(packed)) as archive:
        for member in archive:
            with suppress(tarfile.FilterError):  # A device, or a link that leads outside.
                archive.extract(member, target, filter="data")
