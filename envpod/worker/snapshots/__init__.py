"""Saves an instance so that another shard can go on with it."""
