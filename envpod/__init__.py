"""What runs in a shard: a supervisor that owns the port, and a worker that owns the envs."""
