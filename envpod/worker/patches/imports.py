"""Hooks into imports: gives an edited module its frozen source, and runs actions afterwards."""

import sys
from collections.abc import Callable
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from envshard.fingerprint import sources

_after: dict[str, list[Callable[[], None]]] = {}


def after_import(module: str, action: Callable[[], None]) -> None:
    """Runs the action now, or else as soon as that module has been imported."""
    if module in sys.modules:
        action()
    else:
        _after.setdefault(module, []).append(action)


def install() -> None:
    get_code, exec_module = SourceFileLoader.get_code, SourceFileLoader.exec_module

    def get_frozen_code(loader: Any, name: str) -> CodeType | None:
        if (source := sources.frozen_if_edited(Path(loader.path))) is None:
            return get_code(loader, name)
        return compile(source, loader.path, "exec", dont_inherit=True)

    def exec_and_act(loader: Any, module: ModuleType) -> None:
        exec_module(loader, module)
        for action in _after.pop(module.__name__, ()):
            action()

    SourceFileLoader.get_code = get_frozen_code  # type: ignore[assignment]
    SourceFileLoader.exec_module = exec_and_act  # type: ignore[assignment]
