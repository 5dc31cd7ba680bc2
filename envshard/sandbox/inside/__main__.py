"""Starts the warden without the `__init__` of the packages above it, which import much."""

import os
import sys
from types import ModuleType

if __name__ == "__main__":
    folder = os.path.dirname(__file__)
    for name in ("envshard.sandbox", "envshard"):
        sys.modules[name] = package = ModuleType(name)
        package.__path__ = [folder := os.path.dirname(folder)]

    from envshard.sandbox.inside import warden

    warden.main()
