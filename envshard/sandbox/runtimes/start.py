"""Starts a fork server or gVisor's guest, without the packages' slow `__init__` files."""

import os
import sys
from types import ModuleType

if __name__ == "__main__":
    folder = os.path.dirname(__file__)
    for name in ("envshard.sandbox", "envshard"):
        sys.modules[name] = package = ModuleType(name)
        package.__path__ = [folder := os.path.dirname(folder)]

    # A fork server imports `relay` too, and so writes the bytecode that the read-only guest cannot.
    from envshard.sandbox.guest import relay
    from envshard.sandbox.inside import fork_server

    if sys.argv[1] == "guest":
        relay.main()
    else:
        fork_server.main(has_own_pids=sys.argv[1] == "native")
