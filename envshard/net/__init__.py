"""Sockets: the thin shell that moves the bytes of `envshard.core` and of a shard's worker."""
