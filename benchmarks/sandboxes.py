"""What a sandbox costs, beside a subprocess and a container. It needs root."""

import asyncio
import itertools
import json
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import psutil

import envshard
from benchmarks.measure import interleave, row
from envshard.sandbox import Sandbox, site

_TERMINAL = "envshard.sandbox:Terminal"
_COMMAND = "date >one"
_RUNSC = "runsc", "--ignore-cgroups", "--network=none", "--overlay2=none"
_SERVER = "python -u -m http.server 80 >log 2>&1 & until grep -q Serving log; do sleep 0.1; done"
_PYTEST = "rm -rf __pycache__; PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 python -m pytest -q >/dev/null"
_TESTS = """import pytest
@pytest.mark.parametrize("n", range(500))
def test_it(n, tmp_path):
    (tmp_path / "a").write_text(str(sum(range(100 * n))))
"""


def _timed(work: Callable[[], object], times: int) -> Callable[[], float]:
    def milliseconds() -> float:
        began = time.perf_counter()
        for _ in range(times):
            work()
        return 1000 * (time.perf_counter() - began) / times

    return milliseconds


def _compare(
    work: str, contenders: dict[str, Callable[[], object]], target: str, times: int = 20
) -> None:
    (_, ours), *peers = interleave(
        {name: _timed(each, times) for name, each in contenders.items()}
    ).items()
    row(work, "time", ours, "{:.1f} ms")
    for name, theirs in peers:
        ratios = [a / b for a, b in zip(ours, theirs, strict=True)]
        row(
            work,
            f"time against {name} ({statistics.median(theirs):.1f} ms)",
            ratios,
            "{:.2f}x",
            target,
        )
        target = ""


def _container(
    folder: Path, command: str, runtime: Sequence[str] = ("runc",)
) -> Callable[[], object]:
    _bundle(folder, command)
    names = (f"envshard-bench-{number}" for number in itertools.count())
    return lambda: subprocess.check_call([*runtime, "run", next(names)], cwd=folder)


def _bundle(folder: Path, command: str) -> None:
    """With this machine's programs, no image to mount and no daemon: as quick as one can be."""
    (root := folder / "rootfs").mkdir(parents=True)
    subprocess.run(["runc", "spec"], cwd=folder, check=True)
    spec = json.loads((folder / "config.json").read_text())
    variables = [f"PATH={Path(sys.executable).parent}:/usr/bin", "LANG=C.UTF-8"]
    spec["process"] |= {"terminal": False, "args": ["bash", "-c", command], "env": variables}
    spec["process"]["cwd"], spec["root"]["readonly"] = "/workspace", False
    spec["mounts"] = [each for each in spec["mounts"] if each["type"] != "cgroup"]
    for path in ("/usr", sys.prefix, sys.base_prefix):
        spec["mounts"].append({"destination": path, "source": path, "options": ["bind", "ro"]})
    for name in ("bin", "lib", "lib64"):
        (root / name).symlink_to(f"usr/{name}")
    for name in ("workspace", "tmp"):
        (root / name).mkdir()
    (root / "workspace/test_it.py").write_text(_TESTS)
    (folder / "config.json").write_text(json.dumps(spec))


def _once(command: str, files: dict[str, str], runtime: str = "native") -> None:
    site.current.runtime = runtime
    with Sandbox(files) as box:
        assert box.run(command).exit_code == 0


def sandbox() -> None:
    with tempfile.TemporaryDirectory() as folder:
        contenders: dict[str, Callable[[], object]] = {
            "ours": lambda: _once("true", {}),
            "a container of runc": _container(Path(folder, "start"), "true"),
        }
        _compare("a sandbox's start, one command and end", contenders, "at most 0.5x")
        contenders = {
            "ours": lambda: _once(_PYTEST, {"test_it.py": _TESTS}),
            "a container of runc": _container(Path(folder, "tests"), _PYTEST),
        }
        _compare("pytest on 500 tests that write files", contenders, "at most 1.05x", 1)

        with envshard.local(_TERMINAL, shards=1) as pool:
            (empty := pool.env()).reset(), (full := pool.env()).reset()
            fill = "head -c 100M /dev/urandom >big; mkdir many; cd many; seq 5000 | xargs touch"
            full.call("bash", fill)
            action = {"tool": "bash", "arguments": {"command": _COMMAND}}
            contenders = {
                "ours": lambda: empty.step(action),
                "a subprocess": lambda: subprocess.check_call(["bash", "-c", _COMMAND], cwd=folder),
            }
            _compare("a step that writes a file, with its snapshot", contenders, "at most 5x")
            contenders = {"ours": lambda: full.step(action), "an empty tree": contenders["ours"]}
            _compare("the same after 100 MB and 5,000 files", contenders, "at most 3x")


def sandboxes() -> None:
    _many(256, "echo on", "native", "live sandboxes")


def _many(count: int, command: str, runtime: Any, what: str) -> None:
    def mib() -> float:
        children = psutil.Process().children(recursive=True)
        return sum(each.memory_full_info().pss for each in children) / 2**20

    async def play() -> tuple[float, float]:
        async with envshard.aio.local(_TERMINAL, shards=1, sandbox_runtime=runtime) as pool:
            before, began = mib(), time.perf_counter()
            episodes = await asyncio.gather(*(pool.episode() for _ in range(count)))
            said = await asyncio.gather(*(each.call("bash", command) for each in episodes))
            assert said == ["on\n"] * count
            return time.perf_counter() - began, (mib() - before) / count

    seconds, each_mib = asyncio.run(play())
    work = f"{count} {what} on one shard"
    row(work, "time to open and step all", [seconds], "{:.1f} s")
    row(work, "memory for each, without the kernel's", [each_mib], "{:.1f} MiB")


@contextmanager
def _plain_gvisor(folder: Path) -> Iterator[Callable[..., object]]:
    """Yields what gives runsc an order for a container that has a server."""
    _bundle(folder, f"{_SERVER}; echo; sleep infinity")
    runsc = [*_RUNSC, f"--root={folder}/state"]
    with subprocess.Popen([*runsc, "run", "a"], cwd=folder, stdout=subprocess.PIPE) as container:
        assert container.stdout and container.stdout.readline()
        try:
            yield lambda *words: subprocess.check_call([*runsc, *words])
        finally:
            subprocess.check_call([*runsc, "kill", "a", "KILL"])


def gvisor() -> None:
    with tempfile.TemporaryDirectory() as folder:
        contenders: dict[str, Callable[[], object]] = {
            "ours": lambda: _once("true", {}, "gvisor"),
            "plain runsc": _container(Path(folder, "start"), "true", _RUNSC),
            "the native runtime": lambda: _once("true", {}),
        }
        _compare("gVisor: a start, one command and end", contenders, "at most 1.5x", 4)
        files = {"test_it.py": _TESTS}
        contenders = {
            "ours": lambda: _once(_PYTEST, files, "gvisor"),
            "the native runtime": lambda: _once(_PYTEST, files),
        }
        _compare("gVisor: pytest on 500 tests that write files", contenders, "", 1)
        with _plain_gvisor(Path(folder, "live")) as runsc:
            _with_a_server(runsc, Path(folder, "saved"))
    _many(64, f"{_SERVER}; echo on", "gvisor", "sandboxes of gVisor, each with a server,")


def _with_a_server(runsc: Callable[..., object], saved: Path) -> None:
    def checkpoint() -> None:
        runsc("checkpoint", "--leave-running", "--compression=none", f"--image-path={saved}", "a")
        shutil.rmtree(saved)

    def execute() -> None:
        runsc("exec", "a", "bash", "-c", _COMMAND)

    site.current.runtime = "gvisor"
    with Sandbox() as box:
        box.run(_SERVER)
        contenders = {"ours": lambda: box.run(_COMMAND), "runsc exec": execute}
        _compare("gVisor: a command that writes a file", contenders, "at most 1.5x", 5)
    local = envshard.aio.local(_TERMINAL, shards=1, sandbox_runtime="gvisor")
    with asyncio.Runner() as loop:
        episode = loop.run(loop.run(local.__aenter__()).episode().__aenter__())
        loop.run(episode.call("bash", _SERVER))

        async def fork() -> None:
            await (await episode.fork()).close()

        contenders = {
            "ours": lambda: loop.run(episode.call("bash", _COMMAND)),
            "a plain checkpoint": checkpoint,
            "runsc exec and a checkpoint": lambda: (execute(), checkpoint()),
        }
        _compare("gVisor: a step beside a server, with its snapshot", contenders, "under 2x", 5)
        _compare("gVisor: a fork with that server", {"ours": lambda: loop.run(fork())}, "", 3)
        loop.run(local.__aexit__(None, None, None))


SECTIONS = sandbox, sandboxes, gvisor
