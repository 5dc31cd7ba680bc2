"""What a pool knows of each shard: its connection, and its version of the env."""
