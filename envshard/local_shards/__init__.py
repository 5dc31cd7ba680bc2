"""Shards as child processes of the trainer."""
