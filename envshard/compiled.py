"""Chooses between the data plane's Python sources and their binaries from Cython.

The binaries are in a folder that is named after a hash of their sources. So after an edit none is
found, and an editable install runs the edited source. The build uses this file too, so it imports
nothing from EnvShard.
"""

import hashlib
import os
import sys
from collections.abc import Sequence
from importlib.machinery import EXTENSION_SUFFIXES, ModuleSpec
from importlib.util import spec_from_file_location
from pathlib import Path

MODULES = (
    "envpod.worker.calls.budget",
    "envpod.worker.calls.counts",
    "envpod.worker.calls.host",
    "envpod.worker.calls.jobs",
    "envpod.worker.calls.runner",
    "envpod.worker.calls.start",
    "envpod.worker.calls.stepper",
    "envpod.worker.hosts.serial",
    "envpod.worker.lasting.attributes",
    "envpod.worker.protocol.scheduler",
    "envpod.worker.protocol.server",
    "envshard.client.driver",
    "envshard.client.signals",
    "envshard.core.steps.blocks",
    "envshard.core.steps.capture",
    "envshard.core.steps.flights",
    "envshard.core.steps.rounds",
    "envshard.formats.layouts",
    "envshard.formats.packing",
    "envshard.formats.plans",
    "envshard.net.calls",
    "envshard.net.stream",
    "envshard.protocol.frames",
    "envshard.protocol.request_frames",
    "envshard.protocol.websocket",
    "envshard.sync.infos",
    "envshard.sync.observations",
    "envshard.sync.results",
    "envshard.sync.session",
)
"""Each has its types in a `.pxd`. They call each other in C, so all are compiled or none is."""

VARIABLE = "ENVSHARD_NO_EXTENSIONS"
ROOT = Path(__file__).parents[1]
SUFFIX = EXTENSION_SUFFIXES[0]


def is_unwanted() -> bool:
    return os.environ.get(VARIABLE, "") not in ("", "0")


def sources(module: str) -> list[Path]:
    """The files that Cython reads: the module's `.pyx`, or else its `.py`, and its `.pxd`."""
    plain = ROOT.joinpath(*module.split(".")).with_suffix(".py")
    twin = plain.with_suffix(".pyx")
    return [twin if twin.exists() else plain, plain.with_suffix(".pxd")]


def folder() -> Path:
    """Where the binaries of these sources, for this Python, are if they have been built."""
    digest = hashlib.sha256()
    for module in MODULES:
        for path in sources(module):
            digest.update(path.read_bytes())
    return ROOT / "envshard" / "_binaries" / f"{digest.hexdigest()[:16]}{SUFFIX}.d"


class _Finder:
    def __init__(self, binaries: Path) -> None:
        self._binaries = binaries

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: object = None
    ) -> ModuleSpec | None:
        if name not in MODULES:
            return None
        return spec_from_file_location(name, self._binaries / f"{name}{SUFFIX}")


def _install() -> str:
    if is_unwanted():
        return f"uncompiled: {VARIABLE} is set"
    if not (ROOT / "envshard" / "_binaries").is_dir():
        return "uncompiled: it was installed without a C compiler"
    if not (binaries := folder()).is_dir():
        return "uncompiled: its source or its Python has changed since it was installed"
    sys.meta_path.insert(0, _Finder(binaries))
    return "compiled"


STATE = _install() if __package__ else ""
"""Whether the data plane is compiled, and if not, why."""
