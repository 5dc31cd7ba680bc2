"""What a sandbox costs, beside plain bubblewrap, a subprocess and a container. It needs root."""

import asyncio
import itertools
import json
import shutil
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import psutil

import envshard
from benchmarks.measure import interleave, row
from envshard.sandbox import Sandbox

_TERMINAL = "envshard.sandbox:Terminal"
_COMMAND = "date >one"
_BWRAP = "bwrap", "--unshare-all", "--ro-bind", "/", "/", "--dev", "/dev", "--proc", "/proc"
_LIVE = 256


def _timed(work: Callable[[], object]) -> Callable[[], float]:
    def milliseconds() -> float:
        began = time.perf_counter()
        for _ in range(20):
            work()
        return 1000 * (time.perf_counter() - began) / 20

    return milliseconds


def _compare(work: str, contenders: dict[str, Callable[[], object]], target: str) -> None:
    (_, ours), *peers = interleave(
        {name: _timed(each) for name, each in contenders.items()}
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


def _bundle(folder: Path) -> None:
    """A container with no image to mount and no daemon, which is as quick as one can be."""
    (programs := folder / "rootfs/bin").mkdir(parents=True)
    shutil.copy("/bin/busybox", programs / "sh")
    subprocess.run(["runc", "spec"], cwd=folder, check=True)
    spec = json.loads((folder / "config.json").read_text())
    spec["process"] |= {"terminal": False, "args": ["/bin/sh", "-c", "true"]}
    spec["mounts"] = [each for each in spec["mounts"] if each["type"] != "cgroup"]
    (folder / "config.json").write_text(json.dumps(spec))


def sandbox() -> None:
    def start() -> None:
        with Sandbox() as box:
            box.run("true")

    with tempfile.TemporaryDirectory() as folder:
        _bundle(Path(folder))
        names = (f"envshard-bench-{number}" for number in itertools.count())
        contenders: dict[str, Callable[[], object]] = {
            "ours": start,
            "plain bubblewrap": lambda: subprocess.check_call([*_BWRAP, "bash", "-c", "true"]),
            "a container of runc": lambda: subprocess.check_call(
                ["runc", "run", next(names)], cwd=folder
            ),
        }
        _compare("a sandbox's start, one command and end", contenders, "at most 3x")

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
            _compare("the same after 100 MB and 5,000 files", contenders, "under 2x")


def sandboxes() -> None:
    def mib() -> float:
        children = psutil.Process().children(recursive=True)
        return sum(each.memory_full_info().pss for each in children) / 2**20

    async def play() -> tuple[float, float]:
        async with envshard.aio.local(_TERMINAL, shards=1) as pool:
            before, began = mib(), time.perf_counter()
            episodes = await asyncio.gather(*(pool.episode() for _ in range(_LIVE)))
            said = await asyncio.gather(*(each.call("bash", "echo on") for each in episodes))
            assert said == ["on\n"] * _LIVE
            return time.perf_counter() - began, (mib() - before) / _LIVE

    seconds, each_mib = asyncio.run(play())
    work = f"{_LIVE} live sandboxes on one shard"
    row(work, "time to open and step all", [seconds], "{:.1f} s")
    row(work, "memory for each, without the kernel's", [each_mib], "{:.1f} MiB")


SECTIONS = sandbox, sandboxes
