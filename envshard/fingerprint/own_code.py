"""Finds the env's own code in a worker, as opposed to Python's, ours and that of its libraries."""

import sys
from pathlib import Path
from typing import Any

import gymnasium
from xxhash import xxh3_64_hexdigest

from envshard.fingerprint import sources
from envshard.formats.descriptions import Code


class OwnCode:
    def __init__(self, given: str | None, is_from_a_script: bool, is_a_fork: bool) -> None:
        """Call before the env is imported. `given` is the hash of the env's package, if known."""
        self._given, self._is_from_a_script = given, is_from_a_script
        # In a fork of the trainer, nothing tells the env's modules from the trainer's.
        self._loaded_before = set(() if is_a_fork else sys.modules)
        self._packages: set[str] = set()
        self._files: dict[str, str] = {}  # By module, for modules that are not installed.
        self._factory: str | None = None
        self._package: str | None = None

    def note_factory(self, module: str, digest: str | None) -> None:
        """`digest` is the hash of the objects that only the trainer's process has, if any."""
        self._package = self._given or sources.of_package(module)
        self._factory = digest
        self.add_package(module)

    def note_instance(self, core: Any) -> str | None:
        """Call before any reset, so that every worker has loaded the same modules.

        Returns the module of the env's class, unless that is the trainer's script.
        """
        is_wrapped = isinstance(core, gymnasium.Wrapper | gymnasium.vector.VectorWrapper)
        module: str = type(core.unwrapped if is_wrapped else core).__module__
        self.add_package(module)
        self._files = sources.not_installed(sys.modules.keys() - self._loaded_before)
        return None if module in sources.SCRIPT else module

    def modules(self) -> set[str]:
        packaged = (name for name in [*sys.modules] if name.partition(".")[0] in self._packages)
        return {
            name for name in (*self._files, *packaged) if hasattr(sys.modules[name], "__dict__")
        }

    def paths(self) -> list[Path]:
        """The folders and files of the env's packages."""
        found: list[str | None] = []
        for name in [*self._packages]:
            about = getattr(sys.modules.get(name), "__dict__", {})
            found += about.get("__path__") or [about.get("__file__"), about.get("__cached__")]
        return [Path(each) for each in found if each]

    def code(self) -> Code:
        if self._given and not self._is_from_a_script:
            return Code(self._package)  # The hash of a deployed folder covers it all.
        script = sys.argv[0] if self._is_from_a_script else None
        parts = {sources.of_package(name, script) for name in self._packages} | {self._factory}
        parts |= {
            xxh3_64_hexdigest(sources.read(Path(file)))
            for name, file in self._files.items()
            if name.partition(".")[0] not in self._packages
        }
        whole = xxh3_64_hexdigest(" ".join(sorted(filter(None, parts))).encode())[:12]
        return Code(self._package, whole)

    def add_package(self, module: str) -> None:
        if (package := module.partition(".")[0]) not in (*sources.OURS, *sys.stdlib_module_names):
            self._packages.add(package)
