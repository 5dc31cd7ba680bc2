"""A short name for the code of an env, which changes when that code does."""

import os
import sys
from functools import partial
from pathlib import Path
from typing import Any

from xxhash import xxh3_64


def module_of(factory: Any) -> str:
    while isinstance(factory, partial):
        factory = factory.func
    return getattr(factory, "__module__", None) or type(factory).__module__


def of_package(module_name: str) -> str | None:
    """A hash of the Python files of the module's top-level package, which must be imported.

    Where they lie does not count, so the same code in another image has the same fingerprint.
    """
    package = sys.modules.get(module_name.partition(".")[0])
    if folders := [*getattr(package, "__path__", ())]:
        files = [(path, folder) for folder in folders for path in _sources(folder)]
    elif file := getattr(package, "__file__", None):
        files = [(Path(file), os.path.dirname(file))]
    else:
        return None
    digest = xxh3_64(str(getattr(package, "__version__", "")).encode())
    for path, folder in files:
        try:
            digest.update(os.fsencode(os.path.relpath(path, folder or ".")) + path.read_bytes())
        except OSError:  # A script read from standard input, or a dangling link.
            continue
    return digest.hexdigest()[:12]


def _sources(folder: str) -> list[Path]:
    found: list[Path] = []
    for parent, folders, names in os.walk(folder):
        folders[:] = sorted(name for name in folders if name.isidentifier())
        found += (Path(parent, name) for name in sorted(names) if name.endswith(".py"))
    return found
