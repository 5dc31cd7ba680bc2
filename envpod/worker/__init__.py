"""The process that owns a shard's envs and answers the stream."""

import msgspec

from envshard.errors import StartFailure

# What a supervisor sends on the control socket, one byte each. A connection comes with its socket.
CONNECTION, RELAYED_CONNECTION, DRAIN, STOP = b"c", b"r", b"d", b"s"

SECRETS = "ENVSHARD_TOKEN", "ENVSHARD_SECOND_TOKEN", "ENVSHARD_SNAPSHOT_KEY"  # No env sees these.

OUT_OF_DESCRIPTORS = 124  # The exit code of a worker that can take no more streams.


class Report(msgspec.Struct):
    """The one line that a worker sends back, once it has made the env or has failed to."""

    failure: StartFailure | None
    code: str = ""  # The text of a `Code`.
