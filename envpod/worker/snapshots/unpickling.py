"""Loads the pickles of any release, which name our classes and functions by their old modules."""

import io
import pickle
from typing import Any

# Each former module or package whose contents an env can hold, and where that is now.
_MOVED = {
    "envpod.worker.pickling": "envpod.worker.snapshots.pickling",
    "envpod.worker.keeping": "envpod.worker.snapshots.reducers",
    "envpod.worker.libraries": "envpod.worker.envs.libraries",
    "envpod.worker.native": "envpod.worker.envs.native_vectors",
    "envpod.worker.global_random": "envpod.worker.patches.global_random",
    "envshard.steps": "envshard.formats.rewards",
    "envshard.wire": "envshard.formats",
}


class _Unpickler(pickle.Unpickler):
    things: dict[str, Any]

    def persistent_load(self, path: str) -> Any:
        return self.things[path]

    def find_class(self, module: str, name: str) -> Any:
        for former, present in _MOVED.items():
            if f"{module}.".startswith(f"{former}."):
                return super().find_class(present + module.removeprefix(former), name)
        return super().find_class(module, name)


def load_all(data: bytes, things: dict[str, Any] | None = None) -> list[Any]:
    """Returns each value that was dumped. `things` has the objects that were pickled as paths."""
    unpickler, found = _Unpickler(file := io.BytesIO(data)), []
    unpickler.things = things or {}
    while file.tell() < len(data):
        found.append(unpickler.load())
    return found
