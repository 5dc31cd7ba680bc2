"""Finds runsc, and tells whether a sandbox's memory that was saved elsewhere fits this machine."""

import os
import re
import shutil
import subprocess
from collections.abc import Iterable
from functools import cache
from pathlib import Path

import msgspec
from xxhash import xxh3_64_digest

from envshard import procfs
from envshard.errors import SandboxError
from envshard.sandbox.runtimes import root

_OLDEST = "20240729"
_INSTALL = (
    f"install gVisor's runsc of {_OLDEST} or later, as with apt install runsc on Debian 13, or "
    "from https://gvisor.dev/docs/user_guide/install"
)


class Live(msgspec.Struct):
    """What gVisor's saved memory needs of a machine. Snapshots store it."""

    runsc: str
    cpu: list[str]
    code: bytes
    files: dict[bytes, bytes]  # The digests of the machine's files that its processes have mapped.
    fds: list[int]  # Descriptors in the relay, which a copy's holder goes on using.


def find_runsc() -> str:
    if not (program := shutil.which("runsc")):
        raise SandboxError(f'sandbox_runtime="gvisor" needs runsc on the PATH; {_INSTALL}')
    dated = re.search(r"20\d{6}", version := _version_of(program))
    if not dated or dated[0] < _OLDEST:
        raise SandboxError(f"{program} says {version!r}, which is too old; {_INSTALL}")
    return program


def describe(mapped: Iterable[bytes], fds: list[int]) -> Live:
    """The memory refers to the files that are `mapped`, and holds no copy of them."""
    tops = tuple(os.fsencode(each) + b"/" for each in root.shown())
    digests = {path: _digest_of(path) for path in sorted(mapped) if path.startswith(tops)}
    return Live(_version_of(find_runsc()), _cpu_features(), _own_code(), digests, fds)


def check(saved: Live) -> None:
    here = describe(saved.files, [])
    if saved.runsc != here.runsc:
        why = f"by {saved.runsc}, and this machine has {here.runsc}"
    elif lacking := sorted({*saved.cpu} - {*here.cpu}):
        why = f"on a CPU with {', '.join(lacking[:5])}, which this one lacks"
    elif saved.code != here.code:
        why = "by another release of EnvShard"
    elif changed := [path for path in saved.files if here.files.get(path) != saved.files[path]]:
        why = f"with another {os.fsdecode(changed[0])} than this machine has"
    else:
        return
    raise SandboxError(f"its sandbox's running processes were saved {why}")


@cache
def _version_of(program: str) -> str:
    try:
        said = subprocess.run([program, "--version"], capture_output=True, text=True).stdout
    except OSError as error:
        raise SandboxError(f"{program} does not run ({error.strerror}); {_INSTALL}") from None
    return said.partition("\n")[0]


@cache
def _cpu_features() -> list[str]:
    listed = re.search(rb"^(?:flags|Features)\s*:(.*)", procfs.read("cpuinfo"), re.MULTILINE)
    return listed[1].decode().split() if listed else []


@cache
def _own_code() -> bytes:
    """A hash of the guest's code. A holder can talk only to a guest of its own release."""
    top = Path(__file__).parents[1]
    paths = sorted(path for name in ("guest", "inside") for path in (top / name).glob("*.py"))
    return xxh3_64_digest(b"".join(map(Path.read_bytes, paths)))


def _digest_of(path: bytes) -> bytes:
    try:
        status = os.stat(path)
        return _digest_of_version(path, status.st_ino, status.st_ctime_ns)
    except OSError:  # The file is the image's or a command's, not this machine's.
        return b""


@cache
def _digest_of_version(path: bytes, inode: int, ctime_ns: int) -> bytes:
    with open(path, "rb") as file:
        return xxh3_64_digest(file.read())
