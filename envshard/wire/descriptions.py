"""Which env a shard serves, and how. Recordings store it, so it only gains fields with defaults."""

from typing import Literal

import msgspec

from envshard.wire import Count, values

SnapshotMode = Literal["never", "periodic", "step"]


class ServedEnv(msgspec.Struct):
    """Fields of the type `bytes` hold encoded values."""

    id: str
    kwargs: bytes
    spaces: bytes
    client_kwargs: list[str]
    replayable: bool
    native_mode: Literal["NextStep", "SameStep"] | None = None  # If it is a native vector env.
    concurrency: Count = 1
    snapshots: SnapshotMode = "never"
    code: str = ""  # The text of a `Code`.
    about: bytes = values.EMPTY_DICT  # Its library, tools and agents.
