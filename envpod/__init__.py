"""What runs in a shard: a supervisor that owns the port, and a worker that owns the envs."""

import envshard  # noqa: F401 (it chooses whether the data plane here is the compiled one)
