"""The process that owns a shard's envs and answers the stream."""

# What a supervisor sends on the control socket, one byte each. A connection comes with its socket.
CONNECTION, DRAIN = b"c", b"d"
