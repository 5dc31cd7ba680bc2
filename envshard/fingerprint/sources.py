"""Finds and hashes the files of an env's code."""

import importlib.util
import os
import site
import sys
import sysconfig
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from xxhash import xxh3_64

SCRIPT = "__main__", "__mp_main__"
"""The module names of the trainer's script. The second is used in a spawned process."""

OURS = "envshard", "envpod", *SCRIPT
_frozen: dict[Path, bytes] = {}


def module_of(factory: Any) -> str:
    while isinstance(factory, partial):
        factory = factory.func
    return getattr(factory, "__module__", None) or type(factory).__module__


def of_package(module_name: str, without: str | None = None) -> str | None:
    """A hash of the Python files of the module's top-level package, which must be imported.

    The files' location does not count, so the same code in another image has the same fingerprint.
    Nor does the file `without`.
    """
    package = sys.modules.get(name := module_name.partition(".")[0])
    if not (files := files_of(name)) and not [*getattr(package, "__path__", ())]:
        return None
    digest = xxh3_64(str(getattr(package, "__version__", "")).encode())
    left_out = without and os.path.abspath(without)
    for path, folder in files:
        if len(files) > 1 and os.path.abspath(path) == left_out:
            continue
        try:
            digest.update(os.fsencode(os.path.relpath(path, folder or ".")) + read(path))
        except OSError:  # A script read from standard input, or a dangling link.
            continue
    return digest.hexdigest()[:12]


def files_of(package_name: str) -> list[tuple[Path, str]]:
    """The package's Python files, each with the folder to which its name is relative."""
    package = sys.modules.get(package_name)
    if folders := [*getattr(package, "__path__", ())]:
        return [(path, folder) for folder in folders for path in _sources(folder)]
    file = getattr(package, "__file__", None)
    return [(Path(file), os.path.dirname(file))] if file else []


def read(path: Path) -> bytes:
    return _frozen[path] if path in _frozen else path.read_bytes()


def freeze(contents: dict[Path, bytes]) -> None:
    """From now on, `read` returns these contents, whatever is on the disk."""
    _frozen.update(contents)


def frozen_if_edited(path: Path) -> bytes | None:
    if path not in _frozen:
        return None
    with suppress(OSError):
        if path.read_bytes() == _frozen[path]:
            return None
    return _frozen[path]


def read_own(modules: Iterable[str]) -> dict[Path, bytes]:
    """The source of those modules that are not installed, and of the rest of their packages."""
    files = not_installed(modules)
    packages = {name.partition(".")[0] for name in files}
    paths = [path for package in packages for path, _ in files_of(package)]
    return read_all([*paths, *map(Path, files.values())])


def read_all(paths: Iterable[Path]) -> dict[Path, bytes]:
    contents = {}
    for path in paths:
        with suppress(OSError):
            if path.suffix == ".py":
                contents[path] = path.read_bytes()
    return contents


def files_to_import(package: str) -> list[Path]:
    """The files of a package that this process has not imported. Empty if it is installed."""
    spec = importlib.util.find_spec(package) if package.isidentifier() else None
    places = [*(spec.submodule_search_locations or [spec.origin or ""])] if spec else []
    if not places or not os.path.exists(places[0]) or places[0].startswith(_installed_folders()):
        return []
    if os.path.isfile(places[0]):  # It is likely to import the modules beside it.
        return [*Path(places[0]).parent.glob("*.py")]
    return [path for folder in places for path in _sources(folder)]


def _sources(folder: str) -> list[Path]:
    found: list[Path] = []
    for parent, folders, names in os.walk(folder):
        folders[:] = sorted(name for name in folders if name.isidentifier())
        found += (Path(parent, name) for name in sorted(names) if name.endswith(".py"))
    return found


def freeze_files() -> None:
    """Forks of this process run the code that it has loaded, whatever becomes of the files."""
    freeze(read_own([*sys.modules]))


def not_installed(modules: Iterable[str]) -> dict[str, str]:
    """The files of the modules that are neither installed nor ours, by module."""
    installed, found = _installed_folders(), {}
    for name in modules:
        file: Any = getattr(sys.modules[name], "__dict__", {}).get("__file__")
        is_own = isinstance(file, str) and name.partition(".")[0] not in OURS
        if is_own and not file.startswith(installed) and os.path.isfile(file):
            found[name] = file
    return found


def _installed_folders() -> tuple[str, ...]:
    folders = [sysconfig.get_path(name) for name in ("stdlib", "platstdlib", "purelib", "platlib")]
    folders += *site.getsitepackages(), site.getusersitepackages()
    folders += (path for path in sys.path if path.endswith(("site-packages", "dist-packages")))
    return tuple(os.path.join(each, "") for each in {*folders, *map(os.path.realpath, folders)})
