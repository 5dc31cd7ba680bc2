"""Starts a warden or gVisor's guest, without the packages' own `__init__`, which import much."""

import os
import sys
from types import ModuleType

if __name__ == "__main__":
    folder = os.path.dirname(__file__)
    for name in ("envshard.sandbox", "envshard"):
        sys.modules[name] = package = ModuleType(name)
        package.__path__ = [folder := os.path.dirname(folder)]

    # A warden imports `relay` too, and so writes the bytecode that the read-only guest cannot.
    from envshard.sandbox.guest import relay
    from envshard.sandbox.inside import warden

    if sys.argv[1] == "guest":
        relay.main()
    else:
        warden.main(has_own_pids=sys.argv[1] == "native")
