"""The process that owns a shard's port. It runs no env code, so it answers while an env hangs."""
